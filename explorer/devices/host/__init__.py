"""The default device: ExecuTorch's Python runtime, in child processes of this machine."""
