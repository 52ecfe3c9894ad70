"""Arm's Ethos-U NPUs, written with the names in `explorer.backends` alone."""
