"""Reads upstream's stack frames, where its calls and errors do not say what they are about."""

import sys
from collections.abc import Iterable
from types import FrameType

from torch.fx import Node


def module_of(frame: FrameType) -> str:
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
    """The node that upstream code is working on: the first local by one of these names."""
    for frame in frames:
        if not _is_ours(frame):
            for name in names:
                if isinstance(value := frame.f_locals.get(name), Node):
                    return value
    return None
