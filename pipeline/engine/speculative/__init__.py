"""Speculation: guess a reply's next tokens, and have the ring check them without waiting."""
