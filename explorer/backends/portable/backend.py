"""No delegate: every op runs on ExecuTorch's own kernels."""

from explorer.backends.base import Backend


class Portable(Backend):
    rank = 60
