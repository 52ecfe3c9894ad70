"""Findings about a model with state, and about a language model's head."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from explorer.analysis.findings.finding import (
    LAST_LOGITS,
    Advice,
    Costs,
    Finding,
    Severity,
    advice_for,
    at_op,
)
from explorer.analysis.index import Index, once_for_each_run
from explorer.analysis.state import Buffer, buffers
from explorer.record.graph import Op, Suggestion
from explorer.util import units

_LARGE_COPY_BYTES, _LEAST_SHARE, _COSTLY_SHARE = 2**16, 0.01, 0.05
_PRODUCTS = ("bmm", "mm", "matmul", "scaled_dot_product_attention")
MAKE_IT_A_BUFFER = Suggestion(
    "Keep the value in a tensor, register that with `register_buffer`, and change it in place, as "
    "with `add_` or `copy_`."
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
        "Update the buffer with `index_put_`, with one vector of indices and values of the full "
        "shape, and set `run_reinplace_pass=True`. No index may then be negative, every other kind "
        "of `index_put` must be delegated, and nothing may return or view the old values."
    ),
    fix="write_in_place",
    advice="The fix writes only the new part, in place.",
)
_LLM_ATTENTION = Suggestion(
    by_hand=(
        "Make the cache no longer than the app needs. On the CPU, `torch.ops.llama.update_cache` "
        "and `custom_sdpa` read only the filled part; they take causal float32 attention with no "
        "bias and no other mask."
    ),
    fix="llm_attention",
    advice=(
        "The fix uses ExecuTorch's `update_cache` and `custom_sdpa`, which write in place and read "
        "only the filled part."
    ),
)
_LAST_POSITION = "In a model from transformers, `logits_to_keep=1` does the same."


def to_share_state(index: Index) -> Suggestion:
    """Advice on how to make the methods share their buffers."""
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
        first = f"A delegate keeps its own copy of {taken.name} in {taken.method}"
        by_hand = f"{first}: have that method write to it too, as with `add_(0)`. {by_hand}"
    elif len({each.name for each in holders}) > len({each.state for each in holders}):
        by_hand = f"Export the methods so that the buffer has the same name in each. {by_hand}"
    return Suggestion(by_hand, "share_state", f"The fix gives the methods one copy. {_LOAD_SHARED}")


def unshared(index: Index) -> Iterator[Finding]:
    """Shared state of the model's methods that the program keeps apart or resets on a load."""
    yield from _kept_apart(index)
    yield from _reset_by_loading(index)


def _reset_by_loading(index: Index) -> Iterator[Finding]:
    """Shared state that is reset when `Module` loads a method, which it does at the first call."""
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
        advice=Advice(AGAINST_A_RESET),
        file=site.file,
        line=site.line,
    )


def _kept_apart(index: Index) -> Iterator[Finding]:
    """Buffers of which each method has its own copy, unless the run's failure already says so."""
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
            "the model. In the program each has its own copy, and misses the others' writes."
        ),
        advice=advice_for(index, to_share_state(index)),
        op_ids=op_ids,
        file=site.file,
        line=site.line,
        ranks_first=True,
    )


def copied_caches(index: Index) -> list[Buffer]:
    """Large buffers that are copied whole to update a slice."""
    found = [e for e in buffers(index) if e.most_copied and any(w.updates for w in e.writers)]
    return found if sum(each.most_copied or 0 for each in found) >= _LARGE_COPY_BYTES else []


def cache_copies(index: Index) -> Iterator[Finding]:
    """The cost of copying whole buffers, such as a KV cache, to update a slice."""
    if not (caches := sorted(copied_caches(index), key=lambda each: -each.bytes)):
        return
    op_ids = tuple(op_id for each in caches for op_id in each.op_ids)
    op, cost = index.record.ops[op_ids[0]], Costs(index).of_ops(op_ids)
    copied = units.size(sum(each.most_copied or 0 for each in caches))
    others = f", and likewise {units.count(len(caches) - 1, 'other buffer')}" if caches[1:] else ""
    message = (
        f"{op.describe()} copies all of {caches[0].name} to write a part of it{others}. With the "
        f"copy back to the buffer, each call moves {copied}."
    )
    severity: Severity = "warning" if cost.share >= _LEAST_SHARE else "info"
    yield at_op(op, "cache_copied", severity, message, advice_for(index, _IN_PLACE), op_ids, cost)


def _large_caches(index: Index) -> list[Buffer]:
    found = [each for each in buffers(index) if any(writer.updates for writer in each.writers)]
    return found if sum(each.bytes for each in found) >= _LARGE_COPY_BYTES else []


@once_for_each_run
def reads_of_whole_caches(index: Index) -> tuple[int, ...]:
    """The ops of each attention that reads all of a static cache, with its products first."""
    ops, readers = index.record.ops, defaultdict(list)
    for op in ops:
        for source in op.inputs:
            readers[source].append(op)
    found: dict[int, Op] = {}
    for cache in (w for each in _large_caches(index) for w in each.writers if w.updates):
        reads = _reads_of(ops[cache.updates[-1]], readers)
        found |= reads if any(map(_is_product, reads.values())) else {}
    return tuple(sorted(found, key=lambda op_id: (not _is_product(ops[op_id]), op_id)))


def _is_product(op: Op) -> bool:
    return units.short_op(op.op) in _PRODUCTS


def _reads_of(update: Op, readers: dict[int, list[Op]]) -> dict[int, Op]:
    """The copies of an updated cache, the products that read them, and the ops on their scores."""

    def width(op: Op) -> Any:
        return (op.out_shape or (0,))[-1]

    found: dict[int, Op] = {}
    # Each op comes with the number of positions in its scores, or with 0 while it is the cache.
    waiting = [(update, 0)]
    while waiting:
        last, positions = waiting.pop()
        for op in (each for each in readers[last.id] if each.id not in found):
            if _is_product(op):
                found[op.id] = op
                if not positions and width(op) != width(update):
                    waiting.append((op, width(op)))
            elif width(op) in (positions, 1) if positions else op.out_bytes >= update.out_bytes:
                found[op.id] = op
                waiting.append((op, positions))
    return found


def cache_capacity(index: Index) -> Iterator[Finding]:
    """Attention whose cost is set by the cache's capacity, however little of it is filled."""
    if not (op_ids := reads_of_whole_caches(index)):
        return
    op, cost = index.record.ops[op_ids[0]], Costs(index).of_ops(op_ids)
    size = units.size(sum(each.bytes for each in _large_caches(index)))
    message = (
        f"The attention at {op.site.describe()} reads the whole {size} cache on every call, "
        "however little is filled. So a step's cost grows with the cache's capacity."
    )
    severity: Severity = "warning" if cost.share >= _COSTLY_SHARE else "info"
    advice = advice_for(index, _LLM_ATTENTION)
    yield at_op(op, "cache_capacity", severity, message, advice, op_ids, cost)


def refused_by_the_runner(index: Index) -> Iterator[Finding]:
    """A language model from which ExecuTorch's LLM runner does not write the right text."""
    if (text := index.record.text) and text.ok is False:
        yield Finding(
            kind="llm_runner",
            severity="error",
            message=f"{text.detail[0].upper()}{text.detail[1:]}".rstrip(".") + ".",
            advice=Advice(
                "Called step by step, the program is right. Check any `constant_methods` that you "
                "gave. If the tokenizer is at fault, the app must tokenise the text itself."
            ),
        )


def all_logits(index: Index) -> Iterator[Finding]:
    """A language model's head that computes logits for every position.

    It is only a note for a model with no cache, which may need them all, as a masked language model
    does.
    """
    record = index.record
    if (head := record.cures.get(LAST_LOGITS)) is None:
        return
    op = record.ops[head.op_ids[0]]
    # The step in which the head takes longest is the one with most positions.
    costs = Costs(index).in_each_step(head.op_ids)
    cost = max(costs, key=lambda each: each.ms or 0)
    generates = record.writes_buffers and cost.share >= _LEAST_SHARE
    yield Finding(
        kind="all_logits",
        severity="warning" if generates else "info",
        message=(
            f"{op.describe()} computes logits for every position, "
            f"{units.size(op.out_bytes)} at the example's length. Generating text needs only "
            "the last."
        ),
        advice=Advice(f"{head.advice} {_LAST_POSITION}", LAST_LOGITS),
        op_ids=head.op_ids,
        file=op.site.file,
        line=op.site.line,
        cost=cost,
    )
