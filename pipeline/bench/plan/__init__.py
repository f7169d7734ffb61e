"""pipeline-bench plan: the planner held against trying the splits."""
