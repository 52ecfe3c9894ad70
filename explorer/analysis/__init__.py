"""Pure functions of a record. Nothing here imports torch."""
