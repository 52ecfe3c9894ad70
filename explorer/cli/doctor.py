"""`doctor`: what works on this machine, and how to get the rest."""

import argparse

from explorer import report
from explorer.backends.base import Ability
from explorer.capture.log_capture import silenced
from explorer.devices import machine


def doctor(_: argparse.Namespace) -> int:
    """Print what works here. The status is 1 if runs would be incomplete or could not be shown."""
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
    others = {"notebooks": _notebooks(), "sweeps": _sweeps()}
    for name, ability in {"versions": _versions(), **backends, **needed, **others}.items():
        print(f"{'ok' if ability.works else '--'}  {name:<9} {ability.detail}")
    return int(not all(ability.works for ability in needed.values()))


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
