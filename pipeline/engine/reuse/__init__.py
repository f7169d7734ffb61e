"""State that outlives a request: kept prefixes and saved sessions. See docs/reuse.md."""
