"""The protocols beside OpenAI's chat and completions. Each is a translation onto those."""
