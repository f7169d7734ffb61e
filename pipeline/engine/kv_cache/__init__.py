"""The head's account of the ranks' KV cache: admission, prefix reuse and memory limits."""
