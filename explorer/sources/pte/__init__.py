"""Reads a `.pte` that came with no model."""
