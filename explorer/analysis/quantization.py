"""A quantised model's layers as ops, and whether its accuracy is enough."""

from dataclasses import dataclass

from explorer.analysis.index import Index, once_for_each_run
from explorer.record import units
from explorer.record.graph import Op, Site
from explorer.record.quantization import LOST_DB, Accuracy, Layer, Quantization


@dataclass(frozen=True)
class PlacedLayer:
    """A layer, with its position among the run's, its op's name and site, and its edge ops."""

    layer: Layer
    number: int
    op: str
    site: Site
    op_ids: tuple[int, ...]

    def __str__(self) -> str:
        name = units.short_op(self.op).rstrip("_")
        inside = f" in {self.site.module}" if self.site.module and self.site.file else ""
        return f"{name} at {self.site.describe()}{inside}"


@once_for_each_run
def placed_layers(index: Index) -> list[PlacedLayer]:
    record, found = index.record, []
    for number, layer in enumerate(record.quantization.layers if record.quantization else ()):
        call = record.aten[layer.aten_ids[0]]
        op_ids = tuple(op.id for each in layer.aten_ids for op in index.pieces_of[each])
        found.append(PlacedLayer(layer, number, call.op, call.site, op_ids))
    return found


@once_for_each_run
def precisions(index: Index) -> list[str | None]:
    """What each op computes in, such as `int8` or `int8 x int4`, for an input and a weight."""
    record = index.record
    if record.quantization is None and any(op.quantisation for op in record.ops):
        return [None] * len(record.ops)  # It was saved before layers were recorded.
    found = [_in_its_partition(index, op) for op in record.ops]
    for placed in placed_layers(index):
        layer, ops = placed.layer, [record.ops[op_id] for op_id in placed.op_ids]
        if layer.quantized and _fused(index, ops):
            dtypes = dict.fromkeys(filter(None, (layer.activation_dtype, layer.weight_dtype)))
            for op in (each for each in ops if not each.converts):
                found[op.id] = " x ".join(dtypes)
    return found


def _fused(index: Index, ops: list[Op]) -> bool:
    """Whether one delegate has these with their dequantise ops. Inductor only fuses the floats."""
    if not index.tagging_is_known:
        return True
    read = {source for op in ops for source in op.inputs}
    needed = (
        op for op in ops if not op.converts or (op.quantisation == "dequantize" and op.id in read)
    )
    holders = {index.partition_of.get(op.id) for op in needed}
    compiled = {codegen.partition for codegen in index.record.codegen}
    return len(holders) == 1 and all(each and each.id not in compiled for each in holders)


def _in_its_partition(index: Index, op: Op) -> str | None:
    ops, partition = index.record.ops, index.partition_of.get(op.id)
    sources = [ops[each] for each in op.inputs]
    # A view or a pool between two quantised layers passes their integers on.
    if op.id in _passing_on(index) and _fused(index, [op, *sources]):
        return ops[sources[0].inputs[0]].out_dtype
    if partition and partition.precision and "float" in (op.out_dtype or ""):
        return partition.precision
    return op.out_dtype


@once_for_each_run
def _passing_on(index: Index) -> set[int]:
    ops = index.record.ops
    in_layers = {op_id for each in placed_layers(index) for op_id in each.op_ids}
    rounded = {op.inputs[0] for op in ops if op.quantisation == "quantize" and op.inputs}
    return {
        op.id
        for op in map(ops.__getitem__, rounded - in_layers)
        if len(op.inputs) == 1
        and ops[op.inputs[0]].quantisation == "dequantize"
        and ops[op.inputs[0]].inputs
    }


def shortfall(found: Quantization, outputs: tuple[Accuracy, ...]) -> str | None:
    """In words, how these outputs miss what is asked of them; None if they do not."""
    known = [each for each in outputs if each.sqnr_db is not None]
    worst = min(known, key=lambda each: each.sqnr_db or 0, default=None)
    if worst and worst.sqnr_db is not None and worst.sqnr_db < found.min_sqnr_db:
        figure, least = units.decibels(worst.sqnr_db), units.decibels(found.min_sqnr_db)
        return f"{_name(worst, outputs)} has {figure} against float, where {least} is needed"
    for each in known:
        sqnr = each.worst_channel_sqnr_db
        if each.worst_channel and sqnr is not None and sqnr < min(LOST_DB, found.min_sqnr_db):
            axis, at = each.worst_channel
            channel = f"channel {at} on axis {axis} of {_name(each, outputs)}"
            return f"{channel} is lost, with {units.decibels(sqnr)} against float"
    return None


def _name(output: Accuracy, among: tuple[Accuracy, ...]) -> str:
    if len(among) == 1:
        return "the output"
    of_method = "" if output.method == "forward" else f" of {output.method}"
    return f"output {output.output}{of_method}"
