"""Speculative decoding: propose a reply's next tokens, and have the ring verify them."""
