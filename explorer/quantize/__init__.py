"""Quantises a float model, and measures a quantised one against it in eager mode."""
