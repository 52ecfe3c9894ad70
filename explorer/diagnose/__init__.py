"""Finds a failure's place and cause by experiment, and tries a fix for it."""
