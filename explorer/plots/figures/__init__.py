"""Builders of plotly figures as plain dictionaries. One with nothing to draw returns None."""
