"""Saved sessions: a conversation's state in a file."""
