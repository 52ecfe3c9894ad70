"""`doctor`: what works on this machine, and how to get the rest."""

import argparse

from explorer import report
from explorer.api.exploring import explore
from explorer.arguments import Settings
from explorer.backends.base import Ability
from explorer.capture.log_capture import silenced
from explorer.cli.flags import given_by
from explorer.devices import machine


def doctor(flags: argparse.Namespace) -> int:
    """Print what works here. The status is 1 if runs would be incomplete or could not be shown."""
    device = Settings(**given_by(flags))
    needed = {"reports": _reports()}
    backends: dict[str, Ability] = {}
    try:
        with silenced():
            from explorer.pipeline import checkup

            backends = checkup.backends()
            needed["hooks"] = checkup.hooks()
            needed["imports"] = checkup.imports()
            needed["shortcuts"] = checkup.shortcuts()
    except Exception as error:
        detail = f"ExecuTorch does not work here ({error}). Saved runs still open."
        needed["lowering"] = Ability(False, detail)
    if device.device or device.libraries:
        needed["device"] = _device(device)
    others = {"notebooks": _notebooks(), "sweeps": _sweeps()}
    for name, ability in {"versions": _versions(), **backends, **needed, **others}.items():
        print(f"{'ok' if ability.works else '--'}  {name:<9} {ability.detail}")
    return int(not all(ability.works for ability in needed.values()))


def _device(settings: Settings) -> Ability:
    """Lower a small model, and verify and time it on the device."""
    from explorer import samples

    run = explore(
        *samples.cnn(),
        device=settings.device,
        runner=settings.runner,
        libraries=settings.libraries,
        generated_inputs=0,
        benchmark_seconds=0.2,
        progress=False,
    )
    record = run._index.record
    stages = (record.stage(name) for name in ("verify", "benchmark"))
    if stopped := next((each for each in stages if each.status != "ok"), None):
        return Ability(False, run.failure.summary if run.failure else stopped.description)
    found = record.device
    what = f"{found.name} is {found.system}, {found.cpu}, with {found.runner}; " if found else ""
    return Ability(True, f"{what}a small model matches eager; {record.stage('benchmark').detail}")


def _versions() -> Ability:
    found = machine.versions()
    if problem := machine.pair_problem(found["executorch"], found["torch"]):
        return Ability(False, problem)
    return Ability(
        True, f"ExecuTorch {found['executorch']}, torch {found['torch']}, Python {found['python']}"
    )


def _reports() -> Ability:
    if (report.STATIC / "main.js").exists():
        return Ability(True, "the front end is built")
    return Ability(False, "the front end is missing: install the package again")


def _notebooks() -> Ability:
    if version := machine.version("jupyterlab"):
        return Ability(True, f"JupyterLab {version}")
    return Ability(False, "for the widgets: `pip install jupyterlab`")


def _sweeps() -> Ability:
    if version := machine.version("distributed"):
        return Ability(True, f"local processes, or Dask {version}")
    return Ability(True, "local processes; for a cluster, `pip install 'dask[distributed]'`")
