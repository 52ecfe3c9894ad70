"""The one way to lower a recipe and measure the result. It holds no widget."""
