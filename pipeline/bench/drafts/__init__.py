"""`pipeline-bench speed --measure copy,chat`: what drafts gain on one conversation."""
