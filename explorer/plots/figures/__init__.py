"""One module a figure. Each gives a plotly specification, or None with nothing to draw."""
