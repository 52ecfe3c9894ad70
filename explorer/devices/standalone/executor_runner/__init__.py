"""Drives the user's own build of upstream's `executor_runner`, through its flags."""
