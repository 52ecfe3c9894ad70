"""AOTInductor on the CPU."""
