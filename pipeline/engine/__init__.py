"""The head: it schedules requests into batches, runs them round the ring, and samples."""
