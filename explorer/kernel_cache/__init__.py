"""Inductor's cache of single-op kernels, behind `explorer.eager_cache`.

The package cannot have that name, since importing it would then hide the function.
"""
