"""What all backends built on `AotiBackend` share."""
