"""Metal."""
