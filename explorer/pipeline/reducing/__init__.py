"""Cuts a graph down to the fewest ops that fail as it does, and writes them as a script."""
