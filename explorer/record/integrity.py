"""Checks that a loaded record's ids point at things that exist, so that views can trust them."""

import re
from collections.abc import Iterable, Iterator

from explorer.record.passes import PassHistory
from explorer.record.run import ALL_STAGES, Record

_COLOUR = re.compile(r"#[0-9a-fA-F]{6}")
# Upstream's longest pipelines change a graph a few dozen times.
_MOST_WALKS, _FREE_STEPS = 100, 2_000_000
# Between these, no ratio of two times overflows.
_SHORTEST_MS, _LONGEST_MS = 1e-9, 1e12


def broken_reference(record: Record) -> str | None:
    """The first inconsistency in a record, in words, or None."""
    if any(name not in ALL_STAGES or stage.stage != name for name, stage in record.stages.items()):
        return "it has a stage that is not known"
    if record.failure and record.failure.stage not in record.stages:
        return "it failed in a stage that is not known"
    if not all(_COLOUR.fullmatch(label.colour) for label in record.labels.values()):
        return "a backend's colour is not of the form #rrggbb"
    numbered = ([op.id for op in record.ops], [call.id for call in record.aten])
    if any(ids != list(range(len(ids))) for ids in numbered):
        return "its ops are not numbered in order"
    if _outside(_op_references(record), len(record.ops)):
        return "it refers to an op that it does not hold"
    if _outside(_aten_references(record), len(record.aten)):
        return "it refers to an ATen call that it does not hold"
    if any(source >= op.id for op in record.ops for source in op.inputs):
        return "an op reads one that comes after it"
    if not set(_partition_references(record)) <= {None, *(p.id for p in record.partitions)}:
        return "it refers to a partition that it does not hold"
    if any(not partition.op_ids for partition in record.partitions):
        return "a partition is empty"
    if not _is_quick_to_replay(record.histories):
        return "its passes change their graphs more often than any lowering does"
    if not all(map(_replays, record.histories)):
        return "a pass changes a node that is not in its graph"
    if any(len(row) != len(sheet.columns) for sheet in record.sheets for row in sheet.rows):
        return "a table's rows do not fit its columns"
    for timing in record.timings:
        sizes, samples = timing.round_sizes, timing.samples_ms
        if not samples or sum(sizes) != len(samples) or min(sizes) < 1:
            return "a timing's samples are missing"
        if min(samples) < _SHORTEST_MS or max(samples) > _LONGEST_MS:
            return "a timing's samples are not times that a call could take"
    for estimate in record.estimates:
        if not estimate.clock_hz >= 1 or any(layer.cycles < 0 for layer in estimate.layers):
            return "an estimate has no clock, or has negative cycles"
    if record.quantization and not all(layer.aten_ids for layer in record.quantization.layers):
        return "a quantised layer has no op"
    if (calls := record.calls) and any(
        check.step not in range(len(calls.steps)) for check in calls.checks
    ):
        return "a check is of a step that it does not hold"
    parts = record.program.parts if record.program else ()
    if _outside((p.same_as for p in parts), len(parts)) or not all(p.names for p in parts):
        return "a part of the file has no name, or repeats one that does not exist"
    if any(_outside((e.parent for e in p.events), len(p.events)) for p in record.profiles):
        return "a timed event is inside one that does not exist"
    return None


def _outside(ids: Iterable[int | None], count: int) -> bool:
    return not set(ids) <= {None, *range(count)}


def _history_ids(history: PassHistory) -> Iterator[int]:
    for line in history.start:
        yield from line.ids
    for run in history.passes:
        for line in (*run.changed, *(line for _, line in run.added)):
            yield from line.ids


def _aten_references(record: Record) -> Iterator[int | None]:
    yield from (op.origin for op in record.ops)
    for layer in record.quantization.layers if record.quantization else ():
        yield from layer.aten_ids
    if record.reduction:
        yield from record.reduction.aten_ids
    for history in record.histories:
        if history.stage == "decompose":
            yield from _history_ids(history)


def _op_references(record: Record) -> Iterator[int | None]:
    for op in record.ops:
        yield from (*op.inputs, op.parent)
    for effect in record.cures.values():
        yield from effect.op_ids
    for fault in record.delegate_faults:
        yield from fault.op_ids
    for constant in record.constants:
        yield from (constant.written_by, *constant.updates)
    for refusal in record.refusals:
        yield from (refusal.op_id, refusal.cause_op_id)
    for group in (record.partitions, record.constants, record.conversions, record.delegate_nodes):
        for item in group:
            yield from item.op_ids
    for history in record.histories:
        if history.stage != "decompose":
            yield from _history_ids(history)
    for sheet in record.sheets:
        yield from (op_id for row in sheet.op_ids for op_id in row)
    for codegen in record.codegen:
        for nodes in (codegen.kernels, codegen.post_grad, codegen.backend_graph):
            yield from (op_id for node in nodes for op_id in node.op_ids)
    for listing in record.listings:
        yield from (op_id for line in listing.lines for op_id in line.ids)
    for estimate in record.estimates:
        yield from (op_id for layer in estimate.layers for op_id in layer.op_ids)
    for profile in record.profiles:
        yield from (op_id for event in profile.events for op_id in event.op_ids)
    if program := record.program:
        yield from (tensor.op_id for tensor in program.tensors)
        for items in (program.parts, program.instructions):
            yield from (op_id for part in items for op_id in part.op_ids)
    if record.divergence:
        yield from (record.divergence.op_id, *(p.op_id for p in record.divergence.probes))
    if record.failure:
        yield record.failure.op_id
    if record.replay and record.replay.overflow:
        yield record.replay.overflow.op_id


def _partition_references(record: Record) -> Iterator[str | None]:
    compiled = (record.codegen, record.listings, record.estimates, record.delegate_needs)
    for group in (record.histories, record.sheets, record.conversions, *compiled):
        yield from (item.partition for item in group)
    yield from (event.partition for profile in record.profiles for event in profile.events)


def _is_quick_to_replay(histories: Iterable[PassHistory]) -> bool:
    """Whether the passes can be shown quickly, given that each change walks the whole graph."""
    walked = stored = 0
    for history in histories:
        lines = len(history.start) + sum(len(run.added) for run in history.passes)
        walked += lines * sum(run.changes_graph for run in history.passes)
        stored += lines
    return walked <= _MOST_WALKS * stored + _FREE_STEPS


def _replays(history: PassHistory) -> bool:
    keys = {line.key for line in history.start}
    for run in history.passes:
        removed = {removal.key for removal in run.removed}
        if not removed <= keys or len(removed) != len(run.removed):
            return False
        keys -= removed
        keys.update(line.key for _, line in run.added)
        if any(line.key not in keys for line in run.changed):
            return False
        if run.order is not None and set(run.order) != keys:
            return False
    return True
