"""Sequences of calls on one loaded program: what is asked, whether it is right, and why not."""
