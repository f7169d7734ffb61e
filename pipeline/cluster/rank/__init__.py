"""What the head and the workers all run: the layers, and the answers about them."""
