"""The ranks of a ring: how they meet, pass batches on, and notice each other's loss."""
