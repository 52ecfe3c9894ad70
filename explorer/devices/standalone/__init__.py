"""Devices that run a program in a standalone runner: this machine, a board or a phone."""
