"""`doctor`: what works on this machine, and how to get the rest."""

import argparse

from explorer.capture.noise import silenced
from explorer.measure import machine
from explorer.report import assets


def doctor(_: argparse.Namespace) -> int:
    versions = machine.versions()
    problem = machine.pair_problem(versions["executorch"], versions["torch"])
    pair = (
        f"ExecuTorch {versions['executorch']}, torch {versions['torch']}, Python "
        f"{versions['python']}"
    )
    rows = [("versions", not problem, problem or pair)]
    try:
        with silenced():
            from explorer.measure.abilities import abilities

            rows += abilities()
        usable = True
    except Exception as error:
        rows.append(
            ("lowering", False, f"ExecuTorch does not import ({error}). Saved runs still open.")
        )
        usable = False
    built = (assets.STATIC / "main.js").exists()
    rows.append(
        (
            "reports",
            built,
            "the front end is built"
            if built
            else "the front end is missing: install the package again",
        )
    )
    lab = machine.version("jupyterlab")
    rows.append(
        (
            "notebooks",
            bool(lab),
            f"JupyterLab {lab}" if lab else "for the widgets: `pip install jupyterlab`",
        )
    )
    dask = machine.version("distributed")
    rows.append(
        (
            "sweeps",
            True,
            f"local processes, or Dask {dask}"
            if dask
            else "local processes; for a cluster, `pip install 'dask[distributed]'`",
        )
    )
    for name, works, detail in rows:
        print(f"{'ok' if works else '--'}  {name:<10}{detail}")
    return int(not (usable and built))
