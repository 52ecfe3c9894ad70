"""For building millions of small objects that hold no cycles."""

import contextlib
import gc
from collections.abc import Iterator

# Python 3.12 starts with a few hundred.
_FROZEN_BY_PYTHON = 1000
_MANY = 100_000


def may_freeze() -> bool:
    """Objects that someone else has frozen must stay so, and all are thawed together."""
    return gc.get_freeze_count() <= _FROZEN_BY_PYTHON


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Each full collection would walk all that has been built so far, and free nothing."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled and gc.get_count()[0] > _MANY and may_freeze():
            # This makes them old at once. Otherwise each younger generation would walk them.
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()
