"""Gets Vela's estimates for a TOSA graph, by compiling it again with Vela's debug database on.

The flag for that cannot be given to the real compilation, whose flags are stored in the `.pte`.
"""

import contextlib
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from executorch.backends.arm.arm_vela import vela_compile

from explorer.backends import (
    DelegateNeed,
    Estimate,
    EstimatedLayer,
    Hooks,
    Preprocessing,
    SramShortage,
    Suggestion,
    UpstreamCall,
    units,
)
from explorer.backends.ethos_u import targets
from explorer.backends.ethos_u.tosa_graph import Graph

_LIMIT_FLAG = "--arena-cache-size"
# The scratch memory of ExecuTorch's example runner, in the modes that keep feature maps in SRAM.
_EXAMPLE_SRAM = 2 * 2**20
_AMPLE_SRAM = 2**31
_LEAST_LOSS = 0.03
_MOVES_DATA = ("Transpose", "MemoryCopy", "Reverse", "Tile", "Concat", "Slice", "Pad")
_SMALLER = "Give that layer a smaller input or fewer channels."
_Row = dict[str, str]


@dataclass(frozen=True)
class _Compiled:
    """Vela's own objects from one compilation."""

    system: Any
    report: Any
    database: Any

    def table(self, name: str) -> list[_Row]:
        found = self.database.tables[name]
        return [dict(zip(found.header, row, strict=False)) for row in found.data]

    def peak(self, memory: str) -> int:
        used = self.report.memories.get(memory)
        return int(used.peakUsage) if used else 0

    @property
    def has_weights_in_sram(self) -> bool:
        return bool(self.system.permanent_storage_mem_area.name == "OnChipFlash")

    @property
    def can_spill(self) -> bool:
        return bool(self.system.feature_map_storage_mem_area.name != "Sram")

    @property
    def in_sram(self) -> int:
        """The peak bytes of feature maps and buffers in SRAM."""
        return self.peak("Sram") - self.has_weights_in_sram * int(self.report.readOnlyPeakUsage)

    @property
    def scratch(self) -> int:
        """The bytes that the delegate takes from the temporary allocator."""
        if not self.can_spill:
            return self.in_sram
        return self.peak("Dram") - int(self.report.readOnlyPeakUsage)


def _compiled(flatbuffer: bytes, flags: list[str], limit: int | None = None) -> _Compiled:
    found: list[_Compiled] = []

    def report(
        call: UpstreamCall, system: Any, report: Any, _: Any, __: Any, database: Any
    ) -> None:
        found.append(_Compiled(system, report, database))

    more = ["--enable-debug-db", *([f"{_LIMIT_FLAG}={limit}"] if limit else [])]
    with Hooks() as hooks, contextlib.redirect_stdout(io.StringIO()):
        hooks.wrap(targets.REPORT, report)
        vela_compile(flatbuffer, [*flags, *more])
    return found[-1]


def add_estimate(work: Preprocessing, flatbuffer: bytes, flags: list[str], graph: Graph) -> None:
    """Record a partition's cycles and memory by layer, and what it needs of the app."""
    compiled = _compiled(flatbuffer, flags)
    system, weights = compiled.system, int(compiled.report.readOnlyPeakUsage)
    accelerator = system.accelerator_config.value
    work.add_estimate(
        Estimate(
            tool=f"Vela {version('ethos-u-vela')}",
            target=f"{accelerator}, {system.system_config}, {system.memory_mode}",
            clock_hz=float(system.core_clock),
            sram_bytes=compiled.in_sram,
            flash_bytes=weights,
            layers=tuple(_layers(compiled, graph)),
            shortage=_shortage(compiled, flatbuffer, flags),
        )
    )
    for need in _needs(compiled):
        work.add_need(need)


def _needs(compiled: _Compiled) -> Iterator[DelegateNeed]:
    accelerator = compiled.system.accelerator_config.value
    yield DelegateNeed(accelerator, f"Run on an {accelerator}", "Vela compiled it for that alone.")
    memory = "DRAM" if compiled.can_spill else "SRAM"
    yield DelegateNeed(
        "scratch memory",
        f"Give the method a temporary allocator with {compiled.scratch:,} bytes of {memory}",
        "The NPU's feature maps are kept there, and are no part of the planned arena.",
        amount=compiled.scratch,
    )
    if compiled.can_spill:
        need = f"Point `ethosu_fast_scratch` at {compiled.in_sram:,} bytes of SRAM"
        detail = "The NPU uses it as a cache."
        yield DelegateNeed("fast scratch memory", need, detail, amount=compiled.in_sram)
    if compiled.has_weights_in_sram:
        detail = f"{compiled.system.memory_mode} has the NPU read the weights from there."
        yield DelegateNeed("weights in SRAM", "Place the .pte in SRAM", detail)


def _layers(compiled: _Compiled, graph: Graph) -> Iterator[EstimatedLayer]:
    sources = {row["id"]: row for row in compiled.table("source")}
    details = {row["id"]: row for row in compiled.table("perf_debug")}
    rows = compiled.table("perf")
    for row in rows:
        detail = details.get(row["id"], {})
        # A delegate's outputs are in the arena by design.
        is_spilled = detail.get("ofm_memory", "Sram") != "Sram" and row is not rows[-1]
        yield EstimatedLayer(
            kind=row["operator"],
            op_ids=_op_ids(sources.get(row["source_id"]), graph),
            cycles=int(row["op_cycles"]),
            sram_bytes=int(row["staging_usage"]),
            flash_bytes=int(detail.get("weight_total_bytes") or 0),
            macs=int(row["mac_count"]),
            spilled_bytes=_output_bytes(detail) if is_spilled else 0,
            moves_data=row["operator"] in _MOVES_DATA,
        )


def _output_bytes(detail: _Row) -> int:
    bits = int("".join(filter(str.isdigit, detail["ofm_dtype"])) or 8)
    return math.prod(int(detail[f"ofm_shape_{axis}"]) or 1 for axis in "nhwc") * bits // 8


def _op_ids(source: _Row | None, graph: Graph) -> tuple[int, ...]:
    """The edge ops of a TOSA operator, which Vela names by its position but not its block."""
    if source is None:
        return ()
    found = [block[at] for block in graph.blocks if (at := int(source["ext_key"])) in block]
    if found[1:]:
        found = [e for e in found if e.target.replace("_", "") == source["operator"].upper()]
    return found[0].ids if len(found) == 1 else ()


def _shortage(compiled: _Compiled, flatbuffer: bytes, flags: list[str]) -> SramShortage | None:
    """Whether the SRAM is too small, with what another limit was seen to do."""
    limit, cycles = int(compiled.system.arena_cache_size), int(compiled.report.totalCycles)
    if compiled.can_spill:
        ample = _compiled(flatbuffer, flags, _AMPLE_SRAM)
        lost = cycles - int(ample.report.totalCycles)
        if ample.in_sram <= limit or lost < _LEAST_LOSS * cycles:
            return None
        advice = (
            f"{_SMALLER} Or, if the chip has {units.size(ample.in_sram)} of SRAM for the NPU, set "
            f"`arena_cache_size={ample.in_sram}`."
        )
        return SramShortage(ample.in_sram, limit, Suggestion(advice), lost_cycles=lost)
    if any(flag.startswith(_LIMIT_FLAG) for flag in flags):
        advice = f"Vela could not schedule it in less. {_SMALLER}"
        is_short = compiled.in_sram > limit
        return SramShortage(compiled.in_sram, limit, Suggestion(advice)) if is_short else None
    if compiled.in_sram <= _EXAMPLE_SRAM:
        return None
    squeezed = _compiled(flatbuffer, flags, _EXAMPLE_SRAM)
    own = "Set `arena_cache_size` to the SRAM that your chip has for it."
    suggestion = Suggestion(
        f"Vela needs {units.size(squeezed.in_sram)} at the least. {_SMALLER} {own}", tried=True
    )
    if squeezed.in_sram <= _EXAMPLE_SRAM:
        slower = units.number(int(squeezed.report.totalCycles) / cycles)
        tried = f"(tried: it then takes {units.size(squeezed.in_sram)}, and {slower}x the cycles)"
        suggestion = Suggestion(
            f"Give Vela the flag `{_LIMIT_FLAG}={_EXAMPLE_SRAM}` {tried}.",
            f"option:arena_cache_size={_EXAMPLE_SRAM}",
            f"The fix has Vela schedule it within that {tried}. {own}",
            tried=True,
        )
    assumed = "what ExecuTorch's example runner has"
    return SramShortage(compiled.in_sram, _EXAMPLE_SRAM, suggestion, assumed)
