"""What layers remember of the sequences that pass through them."""
