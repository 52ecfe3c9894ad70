"""Typed rows, which serve the DataFrames, the page and JSON alike.

A table is a frozen class of rows and a function that yields its rows. The fields are the public
columns, in order, so a new one goes last. After its first paragraph, a row class's docstring is for
users: `help()` and the docs site show it. Importing a module here puts its tables in `TABLES`.
"""

from explorer.analysis.tables import (
    compiling,
    graph,
    measurements,
    outcome,
    program,
    quantization,
    requirements,
    state,
)
from explorer.analysis.tables.rows import TABLES

__all__ = [
    "TABLES",
    "compiling",
    "graph",
    "measurements",
    "outcome",
    "program",
    "quantization",
    "requirements",
    "state",
]
