"""What to lower a model with: backends, their options and fixes, to run or to show as code."""
