"""Models from Hugging Face by name. Only this package imports `transformers`."""
