"""Weight files, the tokenizer, and the layers that one rank runs."""
