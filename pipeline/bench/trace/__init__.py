"""`pipeline-bench trace`: reads a trace, says where the time went, and draws it."""
