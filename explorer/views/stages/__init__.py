"""Each stage's panel: one module a stage, and one function a tab."""

from collections.abc import Callable
from dataclasses import dataclass

from explorer.analysis.index import Index
from explorer.views.schema import Block, Tab
from explorer.views.stages import (
    benchmark,
    codegen,
    decompose,
    emit,
    export,
    preprocess,
    quantize,
    tag,
    verify,
)


@dataclass(frozen=True)
class Panel:
    """The functions that build a stage's panel. `lead` gives a block to show above its tabs."""

    tabs: Callable[[Index], list[Tab | None]]
    lead: Callable[[Index], Block | None] | None = None


PANELS = {
    "export": Panel(export.tabs),
    "quantize": Panel(quantize.tabs, lead=quantize.caveat),
    "decompose": Panel(decompose.tabs),
    "tag": Panel(tag.tabs, lead=tag.strip),
    "preprocess": Panel(preprocess.tabs),
    "codegen": Panel(codegen.tabs, lead=codegen.preview_note),
    "emit": Panel(emit.tabs),
    "verify": Panel(verify.tabs),
    "benchmark": Panel(benchmark.tabs),
}
