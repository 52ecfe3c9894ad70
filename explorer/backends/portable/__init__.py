"""The `portable` backend, which delegates nothing."""
