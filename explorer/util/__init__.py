"""Plumbing that both towers use. Nothing here imports torch or knows of a record."""
