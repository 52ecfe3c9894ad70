"""The `xnnpack` backend."""
