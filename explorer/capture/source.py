"""From a node's stack trace to the user's file and line, and the source text around it."""

import ast
import functools
import linecache
import os
import re
import sysconfig
from collections.abc import Iterable

import torch
from torch.fx import Node

from explorer.record.graph import Frame, Site

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)(?:\n\s+(?!File ")(.*))?')
# A `.pt2` made elsewhere names another machine's torch. Generated code has no file to show.
# The nodes that export adds to read a size name a file of torch's, by a relative path.
_TORCH = re.compile(r"[/\\](?:site|dist)-packages[/\\]torch[/\\]|^<eval_with_key>|^torch/fx/")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_BENEATH = re.compile(r"-packages[/\\](?:torchao|sympy|executorch[/\\]exir)[/\\]")
# Arm's passes add their own frames to the trace of each node that they make.
_PASSES = re.compile(r"[/\\]executorch[/\\](?:backends|exir)[/\\]")
_CAPTURE_FOLDER = os.path.dirname(__file__) + os.sep
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class StackTrace(str):
    """Torch's own text, so that nothing upstream changes, with the frames that it left out."""

    helpers: tuple[tuple[Frame, str], ...] = ()

    def __deepcopy__(self, memo: object = None) -> "StackTrace":
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def in_torch(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER) or bool(_TORCH.search(file))


@functools.lru_cache(maxsize=1024)
def in_library(file: str) -> bool:
    """Whether this is machinery that runs beneath a model's code, and is not the model."""
    standard = (
        file.startswith((_STANDARD_LIBRARY, "<string", "<frozen")) and "-packages" not in file
    )
    return (
        standard
        or in_torch(file)
        or file.startswith(_CAPTURE_FOLDER)
        or bool(_BENEATH.search(file))
    )


def _frames(node: Node) -> tuple[tuple[Frame, str], ...]:
    trace = node.meta.get("stack_trace") or ""
    return _parse(trace) + getattr(trace, "helpers", ())


@functools.lru_cache(maxsize=4096)
def _parse(trace: str) -> tuple[tuple[Frame, str], ...]:
    return tuple(
        (Frame(file, int(line), function), code)
        for file, line, function, code in _FRAME.findall(trace)
        if not in_torch(file) and (function == "forward" or not _PASSES.search(file))
    )


def site_of(node: Node) -> Site:
    stack = node.meta.get("nn_module_stack") or {}
    path, kind = next(reversed(stack.values()), ("", ""))
    name = kind if isinstance(kind, str) else kind.__name__
    frames = tuple(frame for frame, _ in _frames(node))
    return Site(path, name.rpartition(".")[2], frames)


def keep_sources(sources: dict[str, dict[int, str]], nodes: Iterable[Node]) -> None:
    keep_frames(sources, dict.fromkeys(entry for node in nodes for entry in _frames(node)))


def keep_frames(sources: dict[str, dict[int, str]], frames: Iterable[tuple[Frame, str]]) -> None:
    """Keep the function around each frame; the rest of the user's file is not ours to share."""
    for frame, code in frames:
        kept = sources.setdefault(frame.file, {})
        if frame.line in kept:
            continue
        linecache.checkcache(frame.file)
        lines = linecache.getlines(frame.file)
        # The file may be gone or edited since export; then only the traced line is known.
        if frame.line > len(lines) or not lines[frame.line - 1].strip().startswith(code.strip()):
            kept[frame.line] = code
            continue
        around = [span for span in _functions("".join(lines)) if frame.line in span]
        for number in min(around, key=len, default=range(frame.line, frame.line + 1)):
            kept[number] = lines[number - 1].rstrip()


@functools.lru_cache(maxsize=32)
def _functions(text: str) -> tuple[range, ...]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return ()
    return tuple(
        range(item.lineno, (item.end_lineno or item.lineno) + 1)
        for item in ast.walk(tree)
        if isinstance(item, ast.FunctionDef)
    )
