"""Reads upstream's stack frames, where a call or an error does not say which node it is about.

A function whose variables are read by name is listed as a `Target` with `locals`. A rename upstream
is then reported by `doctor`, and as a gap in the run.
"""

import sys
from collections.abc import Iterable
from types import FrameType

from torch.fx import Node


def module_of(frame: FrameType) -> str:
    """The name of the module whose code a frame runs."""
    return str(frame.f_globals.get("__name__", ""))


def _is_ours(frame: FrameType) -> bool:
    return module_of(frame).startswith("explorer.")


def upstream_frames(most: int) -> list[FrameType]:
    """The nearest callers that are not the explorer's own, innermost first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and len(frames) < most:
        if not _is_ours(frame):
            frames.append(frame)
        frame = frame.f_back
    return frames


def local_node(frames: Iterable[FrameType], names: tuple[str, ...]) -> Node | None:
    """The node that upstream is working on: the first `Node` in a variable of these names."""
    for frame in frames:
        if not _is_ours(frame):
            for name in names:
                if isinstance(value := frame.f_locals.get(name), Node):
                    return value
    return None
