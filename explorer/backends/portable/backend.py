"""The `Backend` for a program with no delegate."""

from explorer.backends.base import Backend


class Portable(Backend):
    """Delegates nothing: every op runs on ExecuTorch's own kernels."""

    rank = 60
