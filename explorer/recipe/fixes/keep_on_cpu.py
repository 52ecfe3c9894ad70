"""`keep_on_cpu:OP`: stops every call of an op from being delegated; `OP#3`, only the third.

Several ops are joined by commas.
"""

import dataclasses
from collections.abc import Iterator

from explorer.backends import registry
from explorer.backends.options import edge_op
from explorer.errors import WrongValue
from explorer.recipe.fixes.fix import Fix, undelegated_ops
from explorer.recipe.recipe import BackendChoice, Recipe
from explorer.record.delegates import KEEP
from explorer.record.graph import Refusal
from explorer.record.run import Record

_BLOCKED = "`operator_blocklist` excludes it"
_REASON = "the fix keep_on_cpu withholds it from the backend"


class KeepOnCpu(Fix):
    """Withholds ops from the partitioner of every backend that `can_keep_on_cpu`."""

    name, example = "keep_on_cpu", "aten.relu.default"
    exact = True
    changes = ("partitioning",)

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """A fix for the failing op, unless one was tried.

        The ops on which a delegate's runtime is known to fail get one fix between them.
        """
        faults = record.delegate_faults
        kinds = {(each.rule, each.call): each for each in faults}.values()
        advised = dict.fromkeys(each.suggestion_among(faults).fix or "" for each in kinds)
        if any(backend.can_keep_on_cpu for backend in recipe.backends):
            named = (fix.removeprefix(KEEP) for fix in advised if fix.startswith(KEEP))
            yield from (cls(ops) for ops in named if all(map(_is_edge_op, ops.split(","))))
        if not record.tried(cls.name) and (op := op_to_keep(recipe, record)):
            yield cls(op)

    def apply(self, recipe: Recipe) -> Recipe:
        for each in self.argument.split(","):
            recipe = _keeping(recipe, each.strip())
        return recipe


def op_to_keep(recipe: Recipe, record: Record) -> str | None:
    """The op at which the run failed, if `keep_on_cpu` can withhold it from its backend."""
    failure = record.failure
    if failure is None or failure.op_id is None or not _is_edge_op(op := failure.op or ""):
        return None
    if record.ops[failure.op_id].converts:
        return None
    able = {backend.name for backend in recipe.backends if backend.can_keep_on_cpu}
    holders = {p.backend for p in record.partitions if failure.op_id in p.op_ids}
    return op if holders & able or (able and failure.cause == "kept_not_delegated") else None


def _keeping(recipe: Recipe, spelling: str) -> Recipe:
    """The recipe with one `OP` or `OP#N` withheld from each backend that allows it."""

    def narrowed(choice: BackendChoice) -> BackendChoice:
        if not choice.backend.can_keep_on_cpu:
            return choice
        return dataclasses.replace(choice, kept_on_cpu=(*choice.kept_on_cpu, spelling))

    op, numbered, number = spelling.partition("#")
    edge_op(op)
    if numbered and not (number.isdecimal() and int(number)):
        raise WrongValue(f"to name a single call, write keep_on_cpu:{op}#3, counting from 1")
    if not any(backend.can_keep_on_cpu for backend in recipe.backends):
        able = (name for name, each in registry.installed().items() if each.can_keep_on_cpu)
        raise WrongValue(f"the fix keep_on_cpu needs one of the backends {', '.join(able)}")
    if numbered and not all(backend.can_keep_on_cpu for backend in recipe.backends):
        raise WrongValue(
            "keep_on_cpu can name a single call only if every backend in the list supports that fix"
        )
    return dataclasses.replace(recipe, choices=tuple(map(narrowed, recipe.choices)))


def explain_kept(record: Record, recipe: Recipe) -> None:
    """Name `keep_on_cpu` or a blocklist in the record as the reason that its ops are declined.

    A partitioner cannot say why it left an op that was hidden from it.
    """
    kept = {each.partition("#")[0] for choice in recipe.choices for each in choice.kept_on_cpu}
    undelegated = {op.id for op in undelegated_ops(record)} if kept else set()

    blocked = {
        (choice.backend.name, name)
        for choice in recipe.choices
        for name in choice.options.get("operator_blocklist") or ()
    }

    def explained(refusal: Refusal) -> Refusal:
        op = record.ops[refusal.op_id]
        names = {op.op, None if op.origin is None else record.aten[op.origin].op}
        if op.id in undelegated and not kept.isdisjoint(names):
            return Refusal(op.id, refusal.partitioner, "derived", "option", detail=_REASON)
        backend = refusal.partitioner.partition("#")[0]
        if refusal.obstacle == "no_support" and (backend, op.op) in blocked:
            return Refusal(op.id, refusal.partitioner, "derived", "option", detail=_BLOCKED)
        return refusal

    record.refusals = tuple(map(explained, record.refusals))


def _is_edge_op(name: str) -> bool:
    """Whether a blocklist can name this op. It cannot name control flow or size arithmetic."""
    try:
        edge_op(name)
    except WrongValue:
        return False
    return True
