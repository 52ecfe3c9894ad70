"""Finds which condition made a support check say no, for partitioners that give no reason.

The check runs under `sys.setprofile`, which shows each function that returned True or False, and on
which line. The source of that line gives the condition. Blame passes to a function that it called
only where that call's answer decided the one that was returned.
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

# Gives the value that an `if`'s test had in the traced call, or None where that is not known.
_Outcome = Callable[[ast.expr], bool | None]

_PLAIN = (bool, int, float, str, type(None))
_LONGEST_LIST = 8
# Calls whose result is only one step of the caller's own expression.
_NOT_CHECKS = ("<genexpr>", "__eq__", "__contains__")


@dataclass(frozen=True)
class Why:
    """The explanation of a check's False. Unless `established`, `text` only says where it was."""

    text: str = ""
    established: bool = False
    values: str = ""


@dataclass(frozen=True)
class _Answer:
    """A call that returned True or False.

    Attributes:
        line: The line on which it returned.
        values: Its local variables at that moment.
        callees: For each of its lines, the last call made there, if that returned a bool too.
    """

    answer: bool
    function: str
    file: str
    line: int
    values: dict[str, Any]
    callees: "dict[int, _Answer | None]"


@dataclass(frozen=True)
class _Reason:
    """The condition behind a returned bool: `expression` was true if `holds`, and else false."""

    expression: ast.expr
    holds: bool


@dataclass(frozen=True)
class _Return:
    """A `return` statement or a lambda. `parents` maps each AST node of the file to its parent."""

    statement: ast.Return | ast.Lambda
    parents: dict[ast.AST, ast.AST]

    def reason(self, answer: bool, outcome: _Outcome) -> _Reason | None:
        """Why the statement returned `answer`; None where the source does not settle that."""
        if isinstance(self.statement, ast.Lambda):
            return _Reason(self.statement.body, answer)
        value = self.statement.value
        if isinstance(value, ast.Tuple) and value.elts:
            value = value.elts[0]
        return self._why(value, answer, self.statement, outcome) if value else None

    def _why(self, value: ast.expr, holds: bool, at: ast.AST, outcome: _Outcome) -> _Reason | None:
        """Why `value`, in the statement `at`, was true or false."""
        if isinstance(value, ast.UnaryOp) and isinstance(value.op, ast.Not):
            return self._why(value.operand, not holds, at, outcome)
        if isinstance(value, ast.Constant):
            guard = self.parents.get(at)
            if isinstance(guard, ast.If) and at in guard.body:
                return self._why(guard.test, True, guard, outcome)
            return None
        if isinstance(value, ast.Name) and (stores := self._stores(value.id, at)):
            store = self._last_run(stores, at, outcome)
            return self._why(store.value, holds, store, outcome) if store else None
        return _Reason(value, holds)

    def _around(self, node: ast.AST) -> list[ast.AST]:
        """A node's ancestors, from its parent out to its function."""
        found = [self.parents[node]]
        while not isinstance(found[-1], ast.FunctionDef | ast.Module):
            found.append(self.parents[found[-1]])
        return found

    def _stores(self, name: str, before: ast.AST) -> list[ast.Name]:
        """The places that set this name, the last first."""
        names = (node for node in ast.walk(self._around(before)[-1]) if isinstance(node, ast.Name))
        stores = (each for each in names if each.id == name and isinstance(each.ctx, ast.Store))
        line = getattr(before, "lineno", 0)
        return sorted(
            (each for each in stores if each.lineno < line), key=lambda each: -each.lineno
        )

    def _last_run(
        self, stores: list[ast.Name], at: ast.AST, outcome: _Outcome
    ) -> ast.Assign | None:
        """The assignment among `stores` that ran last before `at`, if that is certain."""
        for store in stores:
            if (assignment := self._assignment(store)) is None:
                return None
            holder = self.parents[assignment]
            if len(stores) == 1 or self._precedes(assignment, at):
                return assignment
            if not isinstance(holder, ast.If) or not self._precedes(holder, at):
                return None
            if (was_true := outcome(holder.test)) is None:
                return None
            if was_true == (assignment in holder.body):
                return assignment
        return None

    def _assignment(self, store: ast.Name) -> ast.Assign | None:
        """The statement, if it has the form `ok = ...` or `ok, why = check()`."""
        holder = self.parents[store]
        if isinstance(holder, ast.Tuple) and holder.elts[0] is store:
            outer = self.parents[holder]
            is_call = isinstance(outer, ast.Assign) and isinstance(outer.value, ast.Call)
            holder = outer if is_call else holder
        return holder if isinstance(holder, ast.Assign) else None

    def _precedes(self, statement: ast.AST, at: ast.AST) -> bool:
        """Whether `statement` always runs before `at`, by being earlier in an enclosing block."""
        holder, path = self.parents[statement], {at, *self._around(at)}
        blocks = (getattr(holder, name, ()) for name in ("body", "orelse"))
        return any(statement in block and not path.isdisjoint(block) for block in blocks)


@functools.lru_cache(maxsize=32)
def _returns_in(source: str) -> dict[int, _Return]:
    """The `return` statement or lambda on each line of a file."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    found = {}
    # Outer ones come first, so a lambda has the last word on its own lines.
    for node in ast.walk(tree):
        if isinstance(node, ast.Return | ast.Lambda):
            for line in range(node.lineno, (node.end_lineno or node.lineno) + 1):
                found[line] = _Return(node, parents)
    return found


def traced(check: Callable[[], Any]) -> tuple[Any, Why]:
    """Run `check`. If it says no, also say which condition in which function decided that."""
    if sys.getprofile() is not None:  # A profiler owns the slot, and cannot be put back.
        return check(), Why()
    stack: list[dict[int, _Answer | None]] = [{}]
    last_returned: list[_Answer | None] = [None]

    def profile(frame: FrameType, event: str, result: Any) -> None:
        if event == "call":
            stack.append({})
        elif event == "return" and len(stack) > 1:
            callees = stack.pop()
            first = result[0] if type(result) is tuple and result else result
            answer = _answered(frame, first, callees) if type(first) is bool else None
            stack[-1][frame.f_back.f_lineno if frame.f_back else 0] = last_returned[0] = answer

    sys.setprofile(profile)
    try:
        result = check()
    finally:
        sys.setprofile(None)
    last = last_returned[0]
    return result, _explain(last) if last and not last.answer else Why()


def _answered(frame: FrameType, answer: bool, callees: dict[int, _Answer | None]) -> _Answer | None:
    # Our own wrappers stand around and inside a check, and only hand its answer on.
    if frame.f_globals.get("__name__", "").startswith("explorer."):
        return next(
            (each for each in reversed(callees.values()) if each and each.answer is answer), None
        )
    code = frame.f_code
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return _Answer(answer, name, code.co_filename, frame.f_lineno, dict(frame.f_locals), callees)


def _explain(call: _Answer) -> Why:
    said = f"{call.function} ({short_path(call.file)}:{call.line}) returned {call.answer}"
    statement = _returns_in("".join(linecache.getlines(call.file))).get(call.line)
    reason = statement and _reason(call, statement)
    if not reason:
        return Why(said)
    callee = _deciding_callee(call, reason)
    # With no cause from inside the callee, a condition that held is still worth quoting by name.
    # A False that was only passed on is not.
    if callee and ((inner := _explain(callee)).established or not reason.holds):
        return (
            Why(f"{said}: {inner.text}", True, inner.values)
            if call.answer and inner.established
            else inner
        )
    truth = "holds" if reason.holds else "does not hold"
    text = f"{said} because `{ast.unparse(reason.expression)}` {truth}"
    names = dict.fromkeys(n.id for n in ast.walk(reason.expression) if isinstance(n, ast.Name))
    plain = [name for name in names if name in call.values and _is_plain(call.values[name])]
    values = ", ".join(f"{name} = {call.values[name]!r}" for name in plain)
    return Why(f"{text}, with {values}" if values else text, established=True, values=values)


def _reason(call: _Answer, statement: _Return) -> _Reason | None:
    def outcome(test: ast.expr) -> bool | None:
        callee = _deciding_callee(call, _Reason(test, True)) or _deciding_callee(
            call, _Reason(test, False)
        )
        return callee.answer if callee and isinstance(test, ast.Call) else None

    return statement.reason(call.answer, outcome)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) <= _LONGEST_LIST and all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN)


def _deciding_callee(call: _Answer, reason: _Reason) -> _Answer | None:
    """The call whose answer made the expression hold, or not hold."""
    expression = reason.expression
    terms = expression.values if isinstance(expression, ast.BoolOp) else [expression]
    if not all(isinstance(term, ast.Call) for term in terms):
        return None
    lines = range(expression.lineno, (expression.end_lineno or expression.lineno) + 1)
    made = [callee for line, callee in call.callees.items() if line in lines]
    last = made[-1] if made else None
    if last is None or last.answer is not reason.holds or last.function.endswith(_NOT_CHECKS):
        return None
    # In `min(size, verbose())` the last Python call is an argument, and not the answer.
    arguments = (n for term in terms for n in ast.walk(term) if n is not term)
    called_inside = {ast.unparse(n.func) for n in arguments if isinstance(n, ast.Call)}
    own_name = last.function.rpartition(".")[2]
    return None if own_name in {name.rpartition(".")[2] for name in called_inside} else last
