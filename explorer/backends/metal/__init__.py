"""The `metal` backend."""
