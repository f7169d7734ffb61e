"""--trace: what each rank did and when, in one file. docs/formats.md gives the format."""
