"""What all backends built on ExecuTorch's `AotiBackend` share."""
