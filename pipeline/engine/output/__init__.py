"""From logits to a reply: sampling, grammars and text."""
