"""Hooks that observe ExecuTorch's own pipeline and fill in a record, one file for each part."""
