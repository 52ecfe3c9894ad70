"""Findings about a model with state, and about a language model's head."""

from collections.abc import Iterator

from explorer.analysis.findings.finding import Costs, Finding, Remedy, remedy
from explorer.analysis.index import Index
from explorer.analysis.state import Buffer, buffers
from explorer.record.graph import Suggestion
from explorer.util import units

_LARGE_COPY_BYTES, _LEAST_SHARE = 2**16, 0.01
MAKE_IT_A_BUFFER = Suggestion(
    "Keep it in a tensor, register that with `register_buffer`, and change it in place, as with "
    "`add_` or `copy_`."
)
_SHARE = "`MemoryPlanningPass(share_mutable_buffers=True)` and `emit_mutable_buffer_names=True`"
_LOAD_SHARED = "On the device, load the program with `share_memory_arenas`."
_LOAD_FIRST = (
    "Load every method before calling any, as with `Module::load_method`: each load writes the "
    "stored starting values over the shared state."
)
AGAINST_A_RESET = f"{_LOAD_FIRST} Or let the state start at zero, and store nothing."
_IN_PLACE = Suggestion(
    by_hand=(
        "Write it with `index_put_`, with one vector of indices and values of the full shape, and "
        "set `run_reinplace_pass=True`. No index may then be negative, no other kind of "
        "`index_put` may be left on the CPU, and nothing may return or view the old values."
    ),
    fix="write_in_place",
    advice="The fix writes only the new part, in place.",
)
_LAST_POSITION = "In a model from transformers, `logits_to_keep=1` does the same."


def to_share_state(index: Index) -> Suggestion:
    holders = [each for own in index.record.unshared_state() for each in own]
    by_hand = f"Lower with {_SHARE}. {_LOAD_SHARED}"
    if any(each.all_zero is False and not each.partition for each in index.record.constants):
        by_hand += (
            " Some state does not start at zero, so it needs `InitializedMutableBufferPass` too. "
            + _LOAD_FIRST
        )
    elif "init_buffers" in index.record.fixes:
        by_hand += f" {_LOAD_FIRST}"
    if taken := next((each for each in holders if each.partition), None):
        first = f"A delegate takes {taken.name} as its own in {taken.method}"
        by_hand = f"{first}: have that method write to it too, as with `add_(0)`. {by_hand}"
    elif len({each.name for each in holders}) > len({each.state for each in holders}):
        by_hand = f"Export the methods so that the buffer has one name in all. {by_hand}"
    return Suggestion(by_hand, "share_state", f"The fix gives them one copy. {_LOAD_SHARED}")


def unshared(index: Index) -> Iterator[Finding]:
    """State that the model's methods share, and the program's do not or only until a load."""
    yield from _kept_apart(index)
    yield from _reset_by_loading(index)


def _reset_by_loading(index: Index) -> Iterator[Finding]:
    """`Module` loads each method at its first call, which may come after another has written."""
    record = index.record
    stored = (
        {name for part in record.program.parts for name in part.names} if record.program else ()
    )
    reset = [
        each
        for each in buffers(index)
        for writer in each.writers[:1]
        if (writer.name in stored or writer.all_zero is False)
        and any(e.method != writer.method and record.shares(writer, e) for e in each.holders)
    ]
    if not reset or (record.failure and record.failure.cause == "state_reset"):
        return
    names, site = (
        units.listing([e.name for e in reset], 3),
        record.site_of_writers(reset[0].writers),
    )
    yield Finding(
        kind="state_reset",
        severity="warning",
        message=(
            f"The methods share {names}. With the starting value stored in the file, a method "
            "that is loaded at its first call undoes what the others have written."
        ),
        remedy=Remedy(AGAINST_A_RESET),
        file=site.file,
        line=site.line,
    )


def _kept_apart(index: Index) -> Iterator[Finding]:
    """A sequence that this made wrong is the run's failure, which has its own finding."""
    record = index.record
    is_failure = record.failure and record.failure.cause == "unshared_state"
    if is_failure or not record.program or not (apart := record.unshared_state()):
        return
    writer = next(each for each in apart[0] if each.kind == "mutated buffer")
    op_ids = () if writer.written_by is None else (writer.written_by,)
    site, methods = (
        record.site_of_writers(apart[0]),
        list(dict.fromkeys(e.method for e in apart[0])),
    )
    yield Finding(
        kind="unshared_state",
        severity="warning",
        message=(
            f"{units.listing(methods)} share {units.listing([own[0].name for own in apart], 3)} in "
            "the model. In the program each has its own copy, and misses what another writes."
        ),
        remedy=remedy(index, to_share_state(index)),
        op_ids=op_ids,
        file=site.file,
        line=site.line,
    )


def copied_caches(index: Index) -> list[Buffer]:
    """Large buffers that are copied whole to update a slice."""
    found = [e for e in buffers(index) if e.most_copied and any(w.updates for w in e.writers)]
    return found if sum(each.most_copied or 0 for each in found) >= _LARGE_COPY_BYTES else []


def cache_copies(index: Index) -> Iterator[Finding]:
    if not (caches := sorted(copied_caches(index), key=lambda each: -each.bytes)):
        return
    op_ids = tuple(op_id for each in caches for op_id in each.op_ids)
    op, cost = index.record.ops[op_ids[0]], Costs(index).of_ops(op_ids)
    copied = units.size(sum(each.most_copied or 0 for each in caches))
    others = f", and likewise {units.count(len(caches) - 1, 'other buffer')}" if caches[1:] else ""
    yield Finding(
        kind="cache_copied",
        severity="warning" if cost.share >= _LEAST_SHARE else "info",
        message=(
            f"{units.short_op(op.op)} at {op.site.describe()} copies all of {caches[0].name} to "
            f"write a part of it{others}. With the copy back, each call moves {copied}."
        ),
        remedy=remedy(index, _IN_PLACE),
        op_ids=op_ids,
        file=op.site.file,
        line=op.site.line,
        cost=cost,
        named_op_id=op.id,
    )


def all_logits(index: Index) -> Iterator[Finding]:
    """A model with no cache may be one that needs them all, as a masked language model does."""
    record = index.record
    if (cure := record.cures.get("last_logits")) is None:
        return
    op = record.ops[cure.op_ids[0]]
    # The step in which the head takes longest is the one with most positions.
    costs = Costs(index).in_each_step(cure.op_ids)
    cost = max(costs, key=lambda each: each.ms or 0)
    generates = record.writes_buffers and cost.share >= _LEAST_SHARE
    yield Finding(
        kind="all_logits",
        severity="warning" if generates else "info",
        message=(
            f"{units.short_op(op.op)} at {op.site.describe()} computes logits for every position, "
            f"{units.size(op.out_bytes)} at the example's length. Generating text needs only "
            "the last."
        ),
        remedy=Remedy(f"{cure.advice} {_LAST_POSITION}", "last_logits"),
        op_ids=cure.op_ids,
        file=op.site.file,
        line=op.site.line,
        cost=cost,
    )
