"""The `aoti` backend: AOTInductor on the CPU."""
