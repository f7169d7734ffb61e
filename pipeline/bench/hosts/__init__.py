"""pipeline-bench hosts: a sweep of settings on a ring of machines that ssh reaches."""
