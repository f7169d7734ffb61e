"""A worker process: it waits for a head, and runs the layers that the head assigns."""
