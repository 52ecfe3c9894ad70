"""Reads a function's source for the condition behind each of its `return`s."""

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass

# Gives what an `if`'s test came to in the call at hand, or None where that is not known.
Outcome = Callable[[ast.expr], bool | None]


@dataclass(frozen=True)
class Reason:
    """An answer was given because `expression` is true, if it `holds`; or because it is false."""

    expression: ast.expr
    holds: bool


@dataclass(frozen=True)
class Return:
    """A `return`, or a lambda. `parents` leads from each node of the file to the one around it."""

    statement: ast.Return | ast.Lambda
    parents: dict[ast.AST, ast.AST]

    def reason(self, answer: bool, outcome: Outcome) -> Reason | None:
        """Why it gave this answer; None where the source does not settle that."""
        if isinstance(self.statement, ast.Lambda):
            return Reason(self.statement.body, answer)
        value = self.statement.value
        if isinstance(value, ast.Tuple) and value.elts:
            value = value.elts[0]
        return self._why(value, answer, self.statement, outcome) if value else None

    def _why(self, value: ast.expr, holds: bool, at: ast.AST, outcome: Outcome) -> Reason | None:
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
        return Reason(value, holds)

    def _around(self, node: ast.AST) -> list[ast.AST]:
        """What holds this node, from the innermost out to its function."""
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

    def _last_run(self, stores: list[ast.Name], at: ast.AST, outcome: Outcome) -> ast.Assign | None:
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
        """`ok = ...`, or `ok, why = check()`."""
        holder = self.parents[store]
        if isinstance(holder, ast.Tuple) and holder.elts[0] is store:
            outer = self.parents[holder]
            is_call = isinstance(outer, ast.Assign) and isinstance(outer.value, ast.Call)
            holder = outer if is_call else holder
        return holder if isinstance(holder, ast.Assign) else None

    def _precedes(self, statement: ast.AST, at: ast.AST) -> bool:
        """Whether it always runs on the way to `at`: it is earlier in a block around that."""
        holder, path = self.parents[statement], {at, *self._around(at)}
        blocks = (getattr(holder, name, ()) for name in ("body", "orelse"))
        return any(statement in block and not path.isdisjoint(block) for block in blocks)


@functools.lru_cache(maxsize=32)
def returns_in(source: str) -> dict[int, Return]:
    """By each line that it is on."""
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
                found[line] = Return(node, parents)
    return found
