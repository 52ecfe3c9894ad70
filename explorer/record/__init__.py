"""Plain data about one lowering. Nothing here imports torch or ExecuTorch.

These classes are also the `.etrun` schema: a field added later needs a default,
and renaming or removing one needs a migration in `migrations.py`.
"""
