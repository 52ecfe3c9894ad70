"""From a node's stack trace to the user's file and line, and the source text around it."""

import ast
import functools
import linecache
import os
import re
from collections.abc import Iterable

import torch
from torch.fx import Node

from explorer.record.graph import Frame, Site

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)(?:\n\s+(?!File ")(.*))?')
# A `.pt2` made elsewhere names another machine's torch. Generated code has no file to show.
_TORCH = re.compile(r"[/\\](?:site|dist)-packages[/\\]torch[/\\]|^<eval_with_key>")
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def in_torch(file: str) -> bool:
    return file.startswith(_TORCH_FOLDER) or bool(_TORCH.search(file))


@functools.lru_cache(maxsize=4096)
def _parse(trace: str) -> tuple[tuple[Frame, str], ...]:
    return tuple(
        (Frame(file, int(line), function), code)
        for file, line, function, code in _FRAME.findall(trace)
        if not in_torch(file)
    )


def site_of(node: Node) -> Site:
    stack = node.meta.get("nn_module_stack") or {}
    path, kind = next(reversed(stack.values()), ("", ""))
    name = kind if isinstance(kind, str) else kind.__name__
    frames = tuple(frame for frame, _ in _parse(node.meta.get("stack_trace") or ""))
    return Site(path, name.rpartition(".")[2], frames)


def keep_sources(sources: dict[str, dict[int, str]], nodes: Iterable[Node]) -> None:
    traces = {node.meta.get("stack_trace") or "" for node in nodes}
    keep_frames(sources, {entry for trace in traces for entry in _parse(trace)})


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
