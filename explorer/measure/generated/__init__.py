"""Inputs that verify makes up: their values, and the sizes of their dynamic axes."""
