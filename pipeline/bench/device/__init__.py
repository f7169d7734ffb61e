"""`pipeline-bench device`: whether a GPU gives the CPU's bits, and how fast it is."""
