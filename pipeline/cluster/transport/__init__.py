"""Connections between ranks: the endpoint, heartbeats, and the links that carry activations."""
