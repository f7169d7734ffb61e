"""Model files: their formats, and the folders and hub repositories that hold them."""
