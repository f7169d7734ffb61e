"""The head's control plane: which workers are members, and the epoch that links them."""
