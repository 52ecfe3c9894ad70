"""A run: the record of one lowering, as tables."""

import dataclasses
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.analysis import evidence, tables, timing
from explorer.analysis.index import Index
from explorer.analysis.tables.rows import documented
from explorer.api.shown import Shown
from explorer.errors import WrongValue
from explorer.record import etrun
from explorer.record.redact import without_source
from explorer.record.run import Failure, Record
from explorer.util.files import StrPath, check_writable, real_path, write_atomically
from explorer.util.interrupts import imports_uninterrupted
from explorer.views.run import run_outline, run_page
from explorer.views.schema import Page

if TYPE_CHECKING:
    from pandas import DataFrame


class _Table:
    """A descriptor for the table in `TABLES` that has the attribute's name.

    It is a new DataFrame on each use, so that changing one changes nothing else.
    """

    def __init__(self, one_row_per: str) -> None:
        self._summary = f"One row for each {one_row_per}."

    def __set_name__(self, owner: type, name: str) -> None:
        self._table = tables.TABLES[name]
        self.__doc__ = documented(self._summary, self._table.row_type)

    def __get__(self, run: "Run | None", owner: type) -> "DataFrame":
        if run is None:
            return self  # type: ignore[return-value]
        return self._table.frame(run._index)


class Run(Shown):
    """The record of one lowering, from `explore`, `watch` or `load`, with a table for each part.

    In a notebook it shows as the stepper, which can be browsed without a kernel. `print(run)` gives
    a summary.

    Each table is a new DataFrame, and has its columns even when it is empty. A column that ends in
    `sqnr_db` is a signal-to-quantisation-noise ratio in decibels; higher is better.
    """

    stages = _Table("stage")
    claims = _Table("claim that applies to the model, with its status: `yes`, `no` or `unchecked`")
    gaps = _Table("thing that the explorer could not observe")
    inputs = _Table("input, or dynamic axis of one")
    ops = _Table("operator call in the edge graph")
    refusals = _Table("op and partitioner that declined it")
    causes = _Table("cause of ops not being delegated")
    partitions = _Table("delegate")
    constants = _Table("parameter, buffer or constant tensor")
    quantization = _Table("layer of a quantised model")
    accuracy = _Table("output of a quantised model, against the float model's")
    decompositions = _Table("ATen operator call in the exported graph")
    passes = _Table("run of a pass")
    kernels = _Table("launch of a kernel in AOTInductor's generated code")
    listings = _Table("node of a partition in its backend's own language, such as MIL or TOSA")
    estimates = _Table("operation that an NPU runs, with its estimated cycles and memory")
    memory = _Table("tensor in the memory plan")
    file_parts = _Table("part of the .pte or of a .ptd")
    methods = _Table("method of the program")
    instructions = _Table("instruction of the program")
    operators = _Table("kernel that the runtime must have")
    requirements = _Table("thing that an app must link, load or pass in order to run the program")
    numerics = _Table("output that was compared with eager's, by input and contender")
    generated_inputs = _Table("input that verify made up")
    state = _Table("buffer that the model writes to, or attribute that export freezes")
    steps = _Table("step of the sequence of calls")
    texts = _Table("text that a language model wrote")
    token_times = _Table("position at which a decode step was timed")
    benchmarks = _Table(
        "contender that was timed, such as the program or eager, by method or label"
    )
    events = _Table("timed instruction or kernel")
    reduction = _Table("op of the smallest graph that still fails")
    experiments = _Table("change that was tried on a failure, or on a costly op")
    findings = _Table("finding: a problem worth acting on, with its source line and any fix")

    def __init__(self, record: Record) -> None:
        self._index = Index(record)
        self._saved_at: Path | None = None

    def _made_from(self, *files: Path) -> "Run":
        self._inputs = files
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._index.record,)

    @property
    def failure(self) -> Failure | None:
        """The failure that ended the run, or None.

        `stage` and `step` say when it happened. `op`, `op_id`, `partition`, `module`, `file` and
        `line` say where. `kind` and `cause` classify it, and `explanation` gives the cause in plain
        words. `message` and `traceback` are the error as it was raised. See docs/failures.md.
        """
        return self._index.record.failure

    @property
    def log(self) -> str:
        """The text that torch and ExecuTorch logged, warned and printed."""
        return "\n".join(self._index.record.log)

    @property
    def info(self) -> dict[str, Any]:
        """How and where the run was made.

        The keys are `title`, `created`, `backends`, `options`, `fixes`, `versions`, `machine`,
        `skipped_passes`, `chosen`, `shortcuts`, `libraries` and `device`. `chosen` is what the
        explorer chose for an `hf:` name. `device` is None for the Python runtime, or else has
        `name`, `system`, `cpu`, `cores` and `runner`.
        """
        record = self._index.record.copy()
        names = ("title", "created", "backends", "options", "fixes", "versions", "machine")
        found = {
            name: getattr(record, name)
            for name in (*names, "skipped_passes", "chosen", "shortcuts", "libraries")
        }
        return found | {"device": record.device and dataclasses.asdict(record.device)}

    @cached_property
    def _shared(self) -> Any:
        from explorer.notebook.selection import SharedSelection

        return SharedSelection(len(self._index.record.ops))

    @property
    def selection(self) -> list[int]:
        """The ids of the selected ops, which all of this run's panels share.

        Set it to a list of ids, or to a boolean mask over `ops`.
        """
        return list(self._shared.selection)

    @selection.setter
    def selection(self, op_ids: Any) -> None:
        self._shared.selection = op_ids

    def script(self, fix: str = "") -> str:
        """This lowering as plain ExecuTorch code. See docs/script.md.

        Args:
            fix: One of the findings' fixes, to add to the code.
        """
        scripts = self._index.record.scripts
        if fix not in scripts:
            offered = ", ".join(filter(None, scripts)) or "none"
            raise WrongValue(
                f"this run has no code for {fix or 'its lowering'!r}. The fixes on offer: "
                f"{offered}."
            )
        return scripts[fix]

    def generated_input(
        self, number: int | None = None, method: str | None = None
    ) -> dict[str, Any]:
        """Make a generated input again: by default, the one that the run failed on.

        The result is a dict of arguments by name, in the program's order. An argument that it lacks
        had the example's value. This works on a saved run too, and imports torch.

        Args:
            number: The input's number in `generated_inputs`.
            method: The input's method, where the model has several.
        """
        if number is None and (failed := evidence.failed_on_generated(self._index)):
            number, method = failed.input, failed.method
        known = self._index.generated
        found = (e for (own, at), e in known.items() if at == number and method in (None, own))
        if (generated := next(found, None)) is None:
            numbers = ", ".join(dict.fromkeys(str(at) for _, at in known)) or "none"
            lead = (
                "failed on no generated input"
                if number is None
                else f"has no generated input {number!r}"
            )
            raise WrongValue(f"this run {lead}. Its generated inputs: {numbers}.")
        with imports_uninterrupted():
            from explorer.sources import input_values

        return input_values.built(generated)

    def save(self, path: StrPath, *, source: bool = True) -> Path:
        """Write an `.etrun`, which `explorer.load` opens.

        With `source=False` it holds no source text and no absolute path. See docs/format.md.
        """
        check_writable(path, "path", (each for each in self._inputs if each != self._saved_at))
        return etrun.write(self._for_sharing(source)._index.record, path)

    def to_trace(self, path: StrPath) -> Path:
        """Write the timed events as a Chrome trace, for Perfetto."""
        if not self._index.record.profiles:
            raise WrongValue(
                "this run has no timed ops: run it to `benchmark`, or use `with_etdump`"
            )
        check_writable(path, "path", self._inputs)
        return write_atomically(path, etrun.encode_json(timing.chrome_trace(self._index)))

    def with_etdump(
        self,
        path: StrPath,
        method: str | None = None,
        *,
        calls: Iterable[int] | None = None,
        time_scale: Any = "ns",
        delegate_time_scale: Any = None,
    ) -> "Run":
        """A copy of this run whose per-op times are those of an ETDump. See docs/devices.md.

        Args:
            path: The ETDump that the program wrote on a device.
            method: The method whose calls to read; by default every method in the dump.
            calls: The calls to read, by their index in the dump.
            time_scale: The runtime's tick: "ns", "us", "ms", "s", or the clock's rate in hertz.
            delegate_time_scale: The same, for a delegate that logs on a clock of its own.
        """
        from explorer.capture.log_capture import silenced
        from explorer.measure import etdump
        from explorer.measure.delegate_events import Clocks
        from explorer.measure.etdump_calls import ticks_a_second

        clocks = Clocks(ticks_a_second("time_scale", time_scale))
        if delegate_time_scale is not None:
            clocks = Clocks(
                clocks.runtime, ticks_a_second("delegate_time_scale", delegate_time_scale)
            )
        record = self._index.record.copy()
        with silenced():
            record.profiles += etdump.device_profiles(record, Path(path), method, calls, clocks)
        if not record.timings:
            record.set_stage("benchmark", "ok", f"device timings from {Path(path).name}")
        run = Run(record)._made_from(*self._inputs, real_path(path))
        run._saved_at = self._saved_at
        return run

    def _for_sharing(self, source: bool) -> "Run":
        return self if source else Run(without_source(self._index.record))._made_from(*self._inputs)

    def _page(self) -> Page:
        return run_page(self._index)

    def _outline(self) -> Page:
        return run_outline(self._index)

    def _widget(self) -> Any:
        widget = super()._widget()
        widget.share_selection(self._shared)
        return widget


def load(path: StrPath) -> Run:
    """Open a saved run. This runs no code from it, and imports neither torch nor ExecuTorch."""
    run = Run(etrun.read(path))._made_from(real_path(path))
    run._saved_at = real_path(path)
    return run
