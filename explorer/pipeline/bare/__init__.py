"""A run from a `.pte` that came with no model."""
