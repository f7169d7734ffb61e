"""The op interface, and its three backends: `native` for CPUs, `gpu`, and `torch`."""
