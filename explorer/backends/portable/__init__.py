"""No delegate."""
