"""Finds which condition made a support check say no, for partitioners that give no reason.

The check runs under `sys.setprofile`, which shows each function that returned False and on which
line. The source of that line gives the condition. Blame passes to a function that it called only
where that call's answer is the one that was returned.
"""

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
_LONGEST_LIST = 8
# Their False is one step of the caller's own expression.
_NOT_CHECKS = ("<genexpr>", "__eq__", "__contains__")


@dataclass(frozen=True)
class _No:
    """A call that returned False.

    Attributes:
        line: Where it returned.
        values: Its locals then.
        callees: For each of its lines, the last call made there, if that returned False too.
    """

    function: str
    file: str
    line: int
    values: dict[str, Any]
    callees: "dict[int, _No | None]"


@dataclass(frozen=True)
class _Reason:
    """Why a line returns False: `expression` is false, or if `holds`, is true."""

    expression: ast.expr
    holds: bool = False


def traced(check: Callable[[], Any]) -> tuple[Any, str]:
    """Run `check`. If it says no, also say which condition in which function decided that."""
    if sys.getprofile() is not None:  # A profiler owns the slot, and cannot be put back.
        return check(), ""
    stack: list[dict[int, _No | None]] = [{}]
    last_returned: list[_No | None] = [None]

    def profile(frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            stack.append({})
        elif event == "return" and len(stack) > 1:
            callees, no = stack.pop(), None
            if result is False or (type(result) is tuple and result and result[0] is False):
                no = _said_no(frame, callees)
            stack[-1][frame.f_back.f_lineno if frame.f_back else 0] = last_returned[0] = no

    sys.setprofile(profile)
    try:
        result = check()
    finally:
        sys.setprofile(None)
    return result, _explain(last_returned[0]) if last_returned[0] else ""


def _said_no(frame: FrameType, callees: dict[int, _No | None]) -> _No | None:
    # Our own wrappers stand around and inside a check, and only hand its answer on.
    if frame.f_globals.get("__name__", "").startswith("explorer."):
        return next(filter(None, reversed(callees.values())), None)
    code = frame.f_code
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return _No(name, code.co_filename, frame.f_lineno, dict(frame.f_locals), callees)


def _explain(no: _No) -> str:
    where = f"{no.function} ({short_path(no.file)}:{no.line})"
    reason = _reasons("".join(linecache.getlines(no.file))).get(no.line)
    if reason is None:
        return f"{where} returned False"
    if callee := _deciding_callee(no, reason):
        return _explain(callee)
    truth = "holds" if reason.holds else "does not hold"
    text = f"{where} returned False because `{ast.unparse(reason.expression)}` {truth}"
    names = dict.fromkeys(n.id for n in ast.walk(reason.expression) if isinstance(n, ast.Name))
    plain = [name for name in names if name in no.values and _is_plain(no.values[name])]
    values = ", ".join(f"{name} = {no.values[name]!r}" for name in plain)
    return f"{text}, with {values}" if values else text


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _LONGEST_LIST and all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN)


def _deciding_callee(no: _No, reason: _Reason) -> _No | None:
    """The call whose False this function only handed on."""
    expression = reason.expression
    terms = expression.values if isinstance(expression, ast.BoolOp) else [expression]
    if reason.holds or not all(isinstance(term, ast.Call) for term in terms):
        return None
    lines = range(expression.lineno, (expression.end_lineno or expression.lineno) + 1)
    made = [callee for line, callee in no.callees.items() if line in lines]
    last = made[-1] if made else None
    if last is None or last.function.endswith(_NOT_CHECKS):
        return None
    # In `min(size, verbose())` the last Python call is an argument, and not the answer.
    arguments = (n for term in terms for n in ast.walk(term) if n is not term)
    called_inside = {ast.unparse(n.func) for n in arguments if isinstance(n, ast.Call)}
    own_name = last.function.rpartition(".")[2]
    return None if own_name in {name.rpartition(".")[2] for name in called_inside} else last


@functools.lru_cache(maxsize=32)
def _reasons(source: str) -> dict[int, _Reason]:
    """For each line of a `return` or a lambda, what makes it give False."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    guards = {id(s): n.test for n in ast.walk(tree) if isinstance(n, ast.If) for s in n.body}
    found: dict[int, _Reason | None] = {}
    # Outer functions come first, so an inner one has the last word on its own lines.
    for function in ast.walk(tree):
        if isinstance(function, ast.Lambda):
            found.update(dict.fromkeys(_lines(function), _Reason(function.body)))
        elif isinstance(function, ast.FunctionDef):
            for node in ast.walk(function):
                if isinstance(node, ast.Return) and node.value:
                    reason = _reason(function, node.value, guards.get(id(node)))
                    found.update(dict.fromkeys(_lines(node), reason))
    return {line: reason for line, reason in found.items() if reason}


def _lines(node: ast.Lambda | ast.Return) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _reason(function: ast.FunctionDef, value: ast.expr, guard: ast.expr | None) -> _Reason | None:
    if isinstance(value, ast.Tuple) and value.elts:
        value = value.elts[0]
    if not isinstance(value, ast.Constant):
        return _Reason(_assigned(function, value))
    if guard is None:
        return None
    if isinstance(guard, ast.UnaryOp) and isinstance(guard.op, ast.Not):
        return _Reason(_assigned(function, guard.operand))
    return _Reason(guard, holds=True)


def _assigned(function: ast.FunctionDef, expression: ast.expr) -> ast.expr:
    """For a name that is set once before it is read, what it was set to."""
    if not isinstance(expression, ast.Name):
        return expression
    stores = [
        node
        for node in ast.walk(function)
        if isinstance(node, ast.Name)
        and isinstance(node.ctx, ast.Store)
        and node.id == expression.id
        and node.lineno <= expression.lineno
    ]
    for node in ast.walk(function):
        if len(stores) == 1 and isinstance(node, ast.Assign):
            target = node.targets[0]
            unpacked = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Call)
            first = target.elts[0] if isinstance(target, ast.Tuple) and unpacked else target
            if first is stores[0]:
                return node.value
    return expression
