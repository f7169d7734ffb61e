"""--trace: what each rank did and when, in one file. docs/measuring.md gives the format."""
