"""Apple's Core ML, written with the names in `explorer.backends` alone."""
