"""The tables of a quantised model: its layers, and its outputs against float."""

from collections.abc import Iterator

from msgspec import Struct

from explorer.analysis.index import Index
from explorer.analysis.quantization import PlacedLayer, placed_layers
from explorer.analysis.tables.rows import Private, row_from, run_table


class LayerRow(Struct, frozen=True, kw_only=True):
    """A layer of a quantised model.

    `reason` says how the layer is quantised, or why it is not. `local_sqnr_db` is of its output,
    given the float model's input, and `accumulated_sqnr_db` of its output in the quantised model.
    `alone_sqnr_db` is of the model's worst output when no other layer is quantised.
    See docs/quantization.md.
    """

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
    """The rows of `run.quantization`."""
    for placed in placed_layers(index):
        layer = placed.layer
        yield row_from(
            LayerRow,
            layer,
            module=placed.site.module,
            op=placed.op,
            op_ids=list(placed.op_ids),
            file=placed.site.file,
            line=placed.site.line,
            reason=layer.reason or _how(placed),
            weight=layer.weight_name,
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


class AccuracyRow(Struct, frozen=True, kw_only=True):
    """One output against the float model's.

    `source` is `measured`, on the program; or `simulated`, where that could not be run. A column
    that starts with `eager_` is of the quantised model in eager. `held_out` says whether the inputs
    are real ones that did not calibrate the model. See docs/quantization.md.
    """

    method: str
    output: int
    sqnr_db: float | None
    worst_channel_sqnr_db: float | None
    top1_agreement: float | None
    metric: float | None
    source: str
    eager_sqnr_db: float | None
    inputs: int
    eager_inputs: int | None
    held_out: bool
    kl: float | None
    eager_kl: float | None
    tokens: int
    perplexity: float | None
    float_perplexity: float | None


@run_table("accuracy", AccuracyRow)
def accuracy_rows(index: Index) -> Iterator[AccuracyRow]:
    """The rows of `run.accuracy`."""
    if (found := index.record.quantization) is None:
        return
    in_eager = {(each.method, each.output): each for each in found.simulated}
    for each in found.accuracy:
        eagers = in_eager.get((each.method, each.output))
        # A language model's steps are run only on the program.
        eagers = eagers if eagers and eagers.tokens == each.tokens else None
        yield row_from(
            AccuracyRow,
            each,
            source="measured" if found.measured else "simulated",
            eager_sqnr_db=eagers.sqnr_db if eagers else None,
            eager_kl=eagers.kl if eagers else None,
            eager_inputs=eagers.inputs if eagers else None,
            held_out=found.is_held_out(each),
        )
