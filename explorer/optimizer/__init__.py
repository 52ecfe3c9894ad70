"""Runs one model many times: `optimize`'s search for a quicker program, and `sweep`."""
