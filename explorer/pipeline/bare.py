"""The run of a `.pte` that comes with no model."""

import dataclasses
from pathlib import Path
from typing import Any

from explorer.arguments import Arguments, checks
from explorer.backends import registry
from explorer.capture.hooks import ONE_AT_A_TIME
from explorer.capture.observation import Driver, Observation
from explorer.capture.stages import Progress, StageReporter
from explorer.devices import machine
from explorer.diagnose import families
from explorer.errors import WrongValue
from explorer.fx.model_state import generators_restored
from explorer.lower import observed
from explorer.measure.bare import FileHarness, verify_file
from explorer.pipeline import results
from explorer.record.run import Record
from explorer.sources.forms import model_in
from explorer.sources.pte import reading
from explorer.sources.pte.workload import FileWorkload
from explorer.util import units

_MADE_UP = "on made-up inputs"


def run(arguments: Arguments, progress: Progress) -> tuple[Record, list[Path]]:
    """Read a `.pte`, and verify and time it if asked. Returns the record and the files read."""
    path, settings, until = (
        _absolute(model_in(arguments.model)),
        arguments.settings,
        arguments.last_stage,
    )
    if "portable" in settings.contenders:
        raise WrongValue("the contender portable needs the model: a .pte is already lowered")
    data = list(dict.fromkeys(map(_absolute, checks.data_files("data", arguments.data))))
    record = machine.new_record(arguments.title or path.stem)
    observation = Observation(StageReporter(record, progress), Driver())
    with ONE_AT_A_TIME, generators_restored():
        try:
            with observation.stages.working("emit", "reading the file"):
                opened = reading.read(record, path, data)
        except ImportError as error:
            observation.stages.give_up("emit", error)
            return record, [path, *data]
        if until in ("verify", "benchmark"):
            # A constant method has no instructions, and nothing to run.
            methods = {row.method for row in opened.contents.instructions}
            signatures = opened.contents.signatures.items()
            workload = FileWorkload(
                {m: s for m, s in signatures if m in methods or s.names},
                arguments.args,
                arguments.kwargs,
                arguments.check_inputs,
                arguments.reference,
            )
            record.made_up = workload.made_up
            with (
                observed.ending_in_the_record(observation),
                results.open_device(settings) as device,
                FileHarness(observation, opened, workload, settings, device) as harness,
            ):
                results.measure(harness, until, lambda: verify_file(harness))
            _label(record)
    return record, [path, *opened.data]


def _absolute(path: Any) -> Path:
    return Path(path).expanduser().absolute()


def _label(record: Record) -> None:
    """Explain any failure, and mark each result that rests on made-up inputs."""
    if record.failure:
        classes = sorted({each.backend_class for each in record.partitions})
        for backend in map(registry.for_backend_class, classes):
            record.revise_failure(backend.explain_file_failure(record, record.failure))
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
