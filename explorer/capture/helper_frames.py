"""Keeps the frames of helper functions, which `torch.export` drops from a node's stack trace.

Export records only functions called `forward`, so an op in a helper would be placed at the line
that calls the helper. Watches `TracerBase._filter_traceback_frames` and `create_node`.
"""

from typing import Any

from explorer.capture import targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.source import StackTrace, in_library
from explorer.record.graph import Frame


def install(hooks: Hooks) -> None:
    latest: list[tuple[Frame, str]] = []

    def filtering(call: UpstreamCall, stack: Any) -> Any:
        found: list[Any] = []
        for frame in reversed(stack):
            if in_library(frame.filename):
                continue
            if frame.name == "forward":
                latest[:] = [
                    (Frame(f.filename, f.lineno, f.name), f.line or "") for f in found[::-1]
                ]
                break
            found.append(frame)
        return call()

    def create(call: UpstreamCall) -> Any:
        latest.clear()
        node = call()
        if latest and node.stack_trace:
            node.meta["stack_trace"] = trace = StackTrace(node.stack_trace)
            trace.helpers = tuple(latest)
        return node

    hooks.wrap(targets.FILTER_FRAMES, filtering)
    hooks.wrap(targets.CREATE_NODE, create)
