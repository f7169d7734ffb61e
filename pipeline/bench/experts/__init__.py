"""`pipeline-bench experts`: what streaming experts from disk costs, under each setting."""
