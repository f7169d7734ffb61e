"""Experts on a peer. docs/expert-peers.md describes it for users."""
