"""Helpers for FX graphs and exported programs: reading, marking, copying, cutting, running."""
