"""--trace: what each rank did and when, in one file. docs/tracing.md gives the format."""
