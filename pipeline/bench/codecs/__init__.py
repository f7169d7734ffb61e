"""`pipeline-bench codecs`: what each wire datatype costs in quality, and saves in bytes."""
