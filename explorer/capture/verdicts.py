"""Finds which check made a support function say no, for partitioners that give no reason."""

import ast
import functools
import linecache
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from explorer.record.graph import short_path

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class _No:
    function: str
    file: str
    line: int
    values: dict[str, Any]
    called_from: int
    inner: "_No | None"


def traced(check: Callable[[], Any]) -> tuple[Any, str]:
    """Run `check`. If it says no, also say which condition in which function decided that."""
    if sys.getprofile() is not None:  # A profiler owns the slot, and cannot be put back.
        return check(), ""
    last_no: list[_No | None] = [None]

    def profile(frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            last_no.append(None)
        elif event == "return" and len(last_no) > 1:
            inner = last_no.pop()
            if result is False or (type(result) is tuple and result and result[0] is False):
                code = frame.f_code
                name = getattr(code, "co_qualname", code.co_name)
                caller = frame.f_back.f_lineno if frame.f_back else 0
                values = dict(frame.f_locals)
                last_no[-1] = _No(name, code.co_filename, frame.f_lineno, values, caller, inner)

    sys.setprofile(profile)
    try:
        result = check()
    finally:
        sys.setprofile(None)
    return result, _explain(last_no[0]) if last_no[0] else ""


def _explain(no: _No) -> str:
    condition, guarded = _condition(no.file, no.line)
    if no.inner and _passes_on(condition, guarded, no.inner):
        return _explain(no.inner)
    where = f"{no.function.rpartition('<locals>.')[2]} ({short_path(no.file)}:{no.line})"
    if condition is None:
        return f"{where} returned False"
    names = dict.fromkeys(n.id for n in ast.walk(condition) if isinstance(n, ast.Name))
    plain = [name for name in names if name in no.values and _is_plain(no.values[name])]
    values = ", ".join(f"{name} = {no.values[name]!r}" for name in plain)
    truth = "holds" if guarded else "does not hold"
    text = f"{where} returned False because `{ast.unparse(condition)}` {truth}"
    return f"{text}, with {values}" if values else text


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= 8 and all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN)


def _passes_on(condition: ast.expr | None, guarded: bool, inner: _No) -> bool:
    """Whether this function said no only because the one that it called did."""
    if condition is None or inner.function.endswith(("<genexpr>", "__eq__", "__contains__")):
        return False
    if guarded:
        if not (isinstance(condition, ast.UnaryOp) and isinstance(condition.op, ast.Not)):
            return False
        condition = condition.operand
    if isinstance(condition, ast.Name):
        return True
    within = condition.lineno <= inner.called_from <= (condition.end_lineno or condition.lineno)
    terms = condition.values if isinstance(condition, ast.BoolOp) else [condition]
    return within and all(isinstance(term, ast.Call) for term in terms)


def _condition(file: str, line: int) -> tuple[ast.expr | None, bool]:
    """The expression returned on this line, or else the `if` test that leads to `return False`."""
    return _returns("".join(linecache.getlines(file))).get(line, (None, False))


@functools.lru_cache(maxsize=32)
def _returns(text: str) -> dict[int, tuple[ast.expr | None, bool]]:
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    guards = {id(s): n.test for n in ast.walk(tree) if isinstance(n, ast.If) for s in n.body}
    found: dict[int, tuple[ast.expr | None, bool]] = {}
    for node in ast.walk(tree):
        value = node.body if isinstance(node, ast.Lambda) else None
        if isinstance(node, ast.Return) and node.value:
            value = node.value.elts[0] if getattr(node.value, "elts", None) else node.value  # type: ignore[attr-defined]
        if value is not None:
            entry = (
                (guards.get(id(node)), True) if isinstance(value, ast.Constant) else (value, False)
            )
            first, last = getattr(node, "lineno", value.lineno), value.end_lineno or value.lineno
            found.update(dict.fromkeys(range(first, last + 1), entry))
    return found
