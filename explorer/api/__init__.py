"""The public functions and their results. They check arguments, and leave the work to others."""
