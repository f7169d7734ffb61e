"""The op interface, and its two implementations: `torch` and `native`."""
