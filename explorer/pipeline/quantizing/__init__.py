"""The `quantize` stage: quantising a float model, and measuring any quantised one against it."""
