"""`pipeline-bench speed`: prefill, decode and memory, alone or against another side."""
