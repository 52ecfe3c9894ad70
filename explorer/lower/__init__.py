"""Lowers a model through ExecuTorch's own entry points."""
