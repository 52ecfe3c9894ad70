"""Pauses the garbage collector while many objects are built, and frees memory between stages."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

# Python 3.12 starts with a few hundred frozen objects.
_FROZEN_BY_PYTHON = 1000
_MANY = 100_000
# `release_memory` can take a second, which is not worth it for fewer bytes than this.
WORTH_RELEASING = 50e6


def may_freeze() -> bool:
    """Whether `gc.freeze` may be used: not if other code has, since `unfreeze` thaws everything."""
    return gc.get_freeze_count() <= _FROZEN_BY_PYTHON


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Turn the garbage collector off for a block, or for a decorated function.

    Each full collection would walk all that has been built so far, and free nothing.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled and gc.get_count()[0] > _MANY and may_freeze():
            # Move the new objects to the oldest generation, so that no younger one walks them.
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()


def release_memory() -> None:
    """Collect cycles, and give the free memory back to the system."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """Give the system the freed blocks that glibc keeps: up to 32 MB each, as most weights are."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
