"""The `vulkan` backend."""
