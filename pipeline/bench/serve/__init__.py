"""pipeline-bench serve: what HTTP costs, what a second turn saves, and a soak."""
