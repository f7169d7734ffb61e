"""The scheduler: which tokens go into each batch."""
