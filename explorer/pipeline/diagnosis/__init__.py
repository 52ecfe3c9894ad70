"""From a failure to its place, its cause and a cure."""
