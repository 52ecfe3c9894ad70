"""Small models that go wrong as users' models do. `build()` gives `(model, args, shapes)`."""
