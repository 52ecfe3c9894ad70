"""Plumbing for any package. Nothing here imports torch or knows of a record."""
