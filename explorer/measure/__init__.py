"""Verifies and times an emitted program, on any device."""
