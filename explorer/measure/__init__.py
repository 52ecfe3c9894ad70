"""Runs compiled code, always in child processes: a trial run, numerics and timing."""
