"""From `explore`'s arguments for a `.pte` to its record."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from explorer.arguments import Settings
from explorer.capture.hooks import ONE_AT_A_TIME
from explorer.capture.observation import Driver, Observation
from explorer.capture.stages import Progress, StageReporter
from explorer.devices import machine
from explorer.diagnose import families
from explorer.errors import WrongType, WrongValue
from explorer.fx.model_state import generators_restored
from explorer.lower import observed
from explorer.measure.bare import FileHarness, verify_file
from explorer.pipeline import results
from explorer.record.run import Record
from explorer.sources.pte import reading
from explorer.sources.pte.workload import FileWorkload
from explorer.util import units

_MADE_UP = "on made-up inputs"


def run(
    path: Path,
    data: Any,
    inputs: list[Any],
    settings: Settings,
    until: str,
    progress: Progress,
) -> tuple[Record, list[Path]]:
    """Returns the record, and the `.ptd` files that were read.

    `inputs` are `args`, `kwargs`, `check_inputs` and `reference`.
    """
    if "portable" in settings.contenders:
        raise WrongValue("the contender portable needs a lowering, and a .pte has had its own")
    record = machine.new_record(path.stem)
    observation = Observation(StageReporter(record, progress), Driver())
    with ONE_AT_A_TIME, generators_restored():
        with observation.stages.working("emit", "reading the file"):
            opened = reading.read(record, path, _paths(data))
        if until in ("verify", "benchmark"):
            # A constant method has no instructions, and nothing to run.
            methods = {row.method for row in opened.contents.instructions}
            signatures = opened.contents.signatures.items()
            workload = FileWorkload(
                {m: s for m, s in signatures if m in methods or s.names}, *inputs
            )
            record.made_up = workload.made_up
            with (
                observed.ending_in_the_record(observation),
                results.open_device(settings) as device,
                FileHarness(observation, opened, workload, settings, device) as harness,
            ):
                results.measure(harness, until, lambda: verify_file(harness))
            _label(record)
    return record, opened.data


def _paths(data: Any) -> list[Path]:
    listed = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(each, str | os.PathLike) for each in listed):
        raise WrongType(f"data must be the path of a .ptd, or a list of them, not {data!r}")
    return list(dict.fromkeys(Path(each).expanduser().absolute() for each in listed))


def _label(record: Record) -> None:
    if record.failure:
        record.revise_failure(families.explained(record.failure))
    if record.stage("verify").status == "unavailable":
        record.made_up = ()
    if record.made_up:
        record.chosen = (
            f"The inputs of {units.listing(list(record.made_up))} are made up: random floats, and "
            "ones for integers, at the largest sizes that the file allows."
        )
    record.timings = tuple(
        dataclasses.replace(each, note="; ".join(filter(None, (each.note, _MADE_UP))))
        if each.method in record.made_up
        else each
        for each in record.timings
    )
