"""The tables of a quantised model: its layers, and its outputs against float."""

from collections.abc import Iterator
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.analysis.quantization import PlacedLayer, placed_layers
from explorer.analysis.tables.rows import Private, run_table


@dataclass(frozen=True, kw_only=True)
class LayerRow:
    module: str
    op: str
    op_ids: list[int]
    file: str | None
    line: int | None
    quantized: bool
    weight_dtype: str | None
    activation_dtype: str | None
    reason: str
    weight_sqnr_db: float | None
    local_sqnr_db: float | None
    accumulated_sqnr_db: float | None
    clipped_share: float | None
    alone_sqnr_db: float | None
    weight: str | None
    weight_bytes: int
    placed: Private[PlacedLayer]


@run_table("quantization", LayerRow)
def layer_rows(index: Index) -> Iterator[LayerRow]:
    for placed in placed_layers(index):
        layer = placed.layer
        yield LayerRow(
            module=placed.site.module,
            op=placed.op,
            op_ids=list(placed.op_ids),
            file=placed.site.file,
            line=placed.site.line,
            quantized=layer.quantized,
            weight_dtype=layer.weight_dtype,
            activation_dtype=layer.activation_dtype,
            reason=layer.reason or _how(placed),
            weight_sqnr_db=layer.weight_sqnr_db,
            local_sqnr_db=layer.local_sqnr_db,
            accumulated_sqnr_db=layer.accumulated_sqnr_db,
            clipped_share=layer.clipped_share,
            alone_sqnr_db=layer.alone_sqnr_db,
            weight=layer.weight_name,
            weight_bytes=layer.weight_bytes,
            placed=placed,
        )


def _how(placed: PlacedLayer) -> str:
    layer = placed.layer
    kind = "dynamic" if layer.dynamic else "weight only"
    parts = ["static" if layer.is_static else kind]
    if isinstance(layer.grouping, int):
        parts.append(f"in groups of {layer.grouping}")
    elif layer.grouping:
        parts.append(f"per {layer.grouping}")
    return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class AccuracyRow:
    """`source` is `measured`, on the program; or `simulated`, where that could not be run."""

    method: str
    output: int
    sqnr_db: float | None
    worst_channel_sqnr_db: float | None
    top1_agreement: float | None
    metric: float | None
    source: str
    eager_sqnr_db: float | None
    inputs: int
    held_out: bool


@run_table("accuracy", AccuracyRow)
def accuracy_rows(index: Index) -> Iterator[AccuracyRow]:
    if (found := index.record.quantization) is None:
        return
    in_eager = {(each.method, each.output): each.sqnr_db for each in found.simulated}
    for each in found.accuracy:
        yield AccuracyRow(
            method=each.method,
            output=each.output,
            sqnr_db=each.sqnr_db,
            worst_channel_sqnr_db=each.worst_channel_sqnr_db,
            top1_agreement=each.top1_agreement,
            metric=each.metric,
            source="measured" if found.measured else "simulated",
            eager_sqnr_db=in_eager.get((each.method, each.output)),
            inputs=each.inputs,
            held_out=found.is_held_out(each),
        )
