"""The `cuda` backend, and its preview on a machine with no GPU."""
