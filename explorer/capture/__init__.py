"""Hooks on ExecuTorch's own pipeline, one file for each thing observed."""
