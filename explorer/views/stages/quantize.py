"""The `quantize` panel: each layer's error, and the outputs against the float model's."""

from explorer.analysis.index import Index
from explorer.analysis.quantization import PlacedLayer, placed_layers, why_not_judged
from explorer.analysis.tables.quantization import AccuracyRow, LayerRow, accuracy_rows, layer_rows
from explorer.plots.figures.errors import layer_errors_figure, span_figure
from explorer.record.quantization import Span
from explorer.util import units
from explorer.views.blocks import Column, note, plot, present, tab, table
from explorer.views.schema import Block, FollowBlock, FollowItem, PanesBlock, Tab, TableBlock
from explorer.views.words import (
    has_several_methods,
    kl_legend,
    location,
    module_name,
    op_label,
    sqnr_legend,
    yes_no,
)

LAYER_KEYS = "layer"
_NO_FLOAT = (
    "The float model is not known, so only value ranges are measured. Pass the float model as "
    "reference= to measure the error."
)
_LAYER_LEGEND = (
    f"{sqnr_legend()} Here it is against the float model, in eager. Alone: the model's output when "
    "only this layer is quantised. Local: the layer's output, given the float model's input. "
    "Accumulated: the layer's output in the fully quantised model."
)


def tabs(index: Index) -> list[Tab | None]:
    """The tabs of the `quantize` stage. A model that is not quantised has none."""
    if index.record.quantization is None:
        return []
    rows = list(layer_rows(index))
    return [_errors(index, rows), _schemes(rows), accuracy_tab(index)]


def caveat(index: Index) -> Block | None:
    """A note that says why some figures are missing, if any are."""
    if (found := index.record.quantization) is None:
        return None
    if not found.has_float:
        return note(_NO_FLOAT)
    return note(found.caveat and f"Some figures are missing: {found.caveat}.", "warning")


def _layer_table(
    rows: list[LayerRow], columns: list[Column[LayerRow]], *, short: bool
) -> TableBlock | None:
    names: list[Column[LayerRow]] = [
        Column("#", "int", lambda row: row.placed.number),
        Column("module", "path", lambda row: module_name(row.module)),
        Column("op", "code", lambda row: op_label(row.op)),
    ]
    line: Column[LayerRow] = Column("line", "path", lambda row: location(row.placed.site))
    return table(
        rows,
        [*names, *columns, line],
        ops=lambda row: row.op_ids,
        keys=LAYER_KEYS,
        item=lambda row: row.placed.number,
        short=short,
    )


def _loss(placed: PlacedLayer) -> tuple[bool, float, float]:
    """A sort key that puts first the layer with the lowest SQNR alone, then the most clipping."""
    layer = placed.layer
    return layer.alone_sqnr_db is None, layer.alone_sqnr_db or 0, -(layer.clipped_share or 0)


def _errors(index: Index, rows: list[LayerRow]) -> Tab | None:
    columns: list[Column[LayerRow]] = [
        Column("alone (dB)", "number", lambda row: row.alone_sqnr_db, key=True),
        Column("local (dB)", "number", lambda row: row.local_sqnr_db),
        Column("accumulated (dB)", "number", lambda row: row.accumulated_sqnr_db),
        Column("weight (dB)", "number", lambda row: row.weight_sqnr_db),
        Column("clipped", "percent", lambda row: row.clipped_share, key=True),
    ]
    measured = [row for row in rows if row.placed.layer.spans or row.local_sqnr_db is not None]
    if not measured:
        return None
    figure = plot(layer_errors_figure(index))
    return tab(
        "Error by layer",
        note(_LAYER_LEGEND if figure else sqnr_legend()),
        figure,
        _layer_table(sorted(measured, key=lambda row: _loss(row.placed)), columns, short=True),
        _ranges(index),
    )


def _ranges(index: Index) -> FollowBlock:
    layers = placed_layers(index)
    is_ranked = any(each.layer.alone_sqnr_db is not None for each in layers)
    return FollowBlock(
        keys=LAYER_KEYS,
        items=[FollowItem(ops=each.op_ids, blocks=_range_plots(each)) for each in layers],
        first=min(layers, key=_loss).number,
        first_label=f"Value ranges of the layer that {'loses' if is_ranked else 'clips'} most",
        unrelated="The selected ops are not part of any layer.",
    )


def _range_plots(placed: PlacedLayer) -> list[Block]:
    plots: list[Block] = present(plot(span_figure(s), _title(s)) for s in placed.layer.spans)
    shaded = any(span.limits for span in placed.layer.spans)
    about = " The shaded band is the quantised range." if shaded else ""
    words = note(f"{placed}.{about if plots else ' Its activations are in float.'}")
    return present([words, PanesBlock(blocks=plots) if plots[1:] else next(iter(plots), None)])


def _title(span: Span) -> str:
    sqnr = "" if span.sqnr_db is None else f", SQNR {units.decibels(span.sqnr_db)}"
    clipped = (
        f"{units.percent(span.clipped_share)} clipped" if span.limits else "scaled on each call"
    )
    return f"{span.role.capitalize()}: {clipped}{sqnr}"


def _schemes(rows: list[LayerRow]) -> Tab | None:
    columns: list[Column[LayerRow]] = [
        Column("quantised", "status", lambda row: yes_no(row.quantized), key=True),
        Column("scheme, or why not", "text", lambda row: row.reason, key=True),
        Column("input", "status", lambda row: row.activation_dtype),
        Column("weight", "status", lambda row: row.weight_dtype),
        Column("weight size", "bytes", lambda row: row.weight_bytes or None),
    ]
    return tab("Layers", _layer_table(rows, columns, short=False))


def accuracy_tab(index: Index) -> Tab | None:
    """The tab that compares each output with the float model's. `verify` shows it too."""
    rows = list(accuracy_rows(index))
    was_run = any(row.source == "measured" for row in rows)
    columns: list[Column[AccuracyRow]] = [
        Column("method", "text", lambda row: row.method, shown=has_several_methods(index)),
        Column("output", "int", lambda row: row.output),
        Column("KL (nats)", "number", lambda row: row.kl, key=True),
        Column("KL in eager", "number", lambda row: row.eager_kl, shown=was_run),
        Column("perplexity", "number", lambda row: row.perplexity, key=True),
        Column("float's perplexity", "number", lambda row: row.float_perplexity),
        Column("SQNR (dB)", "number", lambda row: row.sqnr_db, key=True),
        Column("in eager (dB)", "number", lambda row: row.eager_sqnr_db, shown=was_run),
        Column("worst channel (dB)", "number", lambda row: row.worst_channel_sqnr_db),
        Column("top-1 agreement", "percent", lambda row: row.top1_agreement),
        Column("your metric", "number", lambda row: row.metric),
        Column("inputs", "int", lambda row: row.inputs),
        Column("tokens", "int", lambda row: row.tokens or None),
        Column("held out", "status", lambda row: yes_no(row.held_out)),
    ]
    basis = "Simulated in eager: the program was not run."
    if was_run:
        basis = "Measured on the program. Any drop from the SQNR in eager comes from the backend."
    if fewer := [row.eager_inputs for row in rows if 0 < (row.eager_inputs or 0) < row.inputs]:
        basis = (
            f"Measured on the program. The figures in eager are from the first {fewer[0]} inputs "
            "alone; `thorough` simulates them all."
        )
    if not rows or (found := index.record.quantization) is None:
        return None
    kl = f"{kl_legend(found.max_kl)} " if any(row.tokens for row in rows) else ""
    doubt = f"These figures cannot decide the accuracy claim: {why_not_judged(found)}."
    return tab(
        "Accuracy against float",
        note(f"{kl}{sqnr_legend(found.min_sqnr_db)} {basis}"),
        None if found.can_be_judged else note(doubt, "warning"),
        table(rows, columns),
    )
