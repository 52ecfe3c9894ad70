"""Measures a quantised graph against its float form, in eager mode."""
