"""The thin public layer."""
