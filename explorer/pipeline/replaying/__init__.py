"""Runs the delegates' graphs in eager, after each of their backends' passes."""
