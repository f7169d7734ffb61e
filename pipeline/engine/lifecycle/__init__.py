"""Building a ring, watching it, and rebuilding it after a failure."""
