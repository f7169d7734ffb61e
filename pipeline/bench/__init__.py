"""pipeline-bench. Each bench has its options in params.py, and returns an output.Report."""
