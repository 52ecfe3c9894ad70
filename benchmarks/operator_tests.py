"""Runs ExecuTorch's own operator tests through the explorer, on a Vulkan runtime that you built.

    python benchmarks/operator_tests.py LIBRARY FOLDER

It appends a line for each call to FOLDER/results.jsonl, resumes from there, and keeps each run
and program. It then counts the failures, and how many of them are foreseen with no runtime. The
programs are read again for that, so a changed rule needs no new lowering.
"""

import argparse
import collections
import contextlib
import gc
import importlib
import json
import pkgutil
import re
import time
import types
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from executorch.backends.test.suite import operators

import explorer
from explorer.devices.host.device import HostDevice

# A portable kernel is missing or refuses its arguments, which is no fault of Vulkan's.
NOT_VULKANS = re.compile("has no kernel for|KernelCall failed|^InvalidArgument")


class Collector:
    """Stands in for upstream's `test_runner` fixture, and keeps the calls that it is given."""

    _flow = types.SimpleNamespace(quantize=False)

    def __init__(self) -> None:
        self.calls: list[tuple[torch.nn.Module, Any]] = []

    def lower_and_run_model(self, model: torch.nn.Module, inputs: Any, **_: Any) -> None:
        self.calls.append((model, inputs))


def calls() -> Iterator[tuple[str, torch.nn.Module, Any]]:
    """Each call of each test, with a name."""
    for found in pkgutil.iter_modules(operators.__path__):
        module = importlib.import_module(f"{operators.__name__}.{found.name}")
        for name, test in sorted(vars(module).items()):
            if not (name.startswith("test_") and callable(test)):
                continue
            torch.manual_seed(0)
            collector = Collector()
            with contextlib.suppress(unittest.SkipTest):
                test(collector, *([torch.float32] if test.__code__.co_argcount == 2 else []))
            for number, (model, inputs) in enumerate(collector.calls):
                yield f"{found.name[5:]}.{name[5:]}.{number}", model.eval(), tuple(inputs)


def result_of(name: str, model: Any, inputs: Any, library: Path, folder: Path) -> dict[str, Any]:
    started = time.monotonic()
    run = explorer.explore(
        model, inputs, backend="vulkan", libraries=[library], until="verify", search_seconds=0,
        generated_inputs=0, progress=False, pte=folder / f"{name}.pte",
    )  # fmt: skip
    run.save(folder / f"{name}.etrun")
    record = run._index.record
    failure = record.failure
    return {
        "name": name,
        "partitions": len(record.partitions),
        "verify": record.stage("verify").status,
        "stage": failure and failure.stage,
        "step": failure and failure.step,
        "kind": failure and failure.kind,
        "message": failure and failure.message[:600],
        "gaps": [str(gap) for gap in record.gaps],
        "seconds": round(time.monotonic() - started, 2),
    }


def results_in(folder: Path) -> list[dict[str, Any]]:
    path = folder / "results.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def run_all(library: Path, folder: Path) -> None:
    done = {each["name"] for each in results_in(folder)}
    # One device serves every run, so that the driver starts only after a crash.
    with (
        contextlib.closing(HostDevice(60, 1, [library])) as device,
        mock.patch(
            "explorer.pipeline.results.open_device", lambda _: contextlib.nullcontext(device)
        ),
        (folder / "results.jsonl").open("a", buffering=1) as results,
    ):
        for name, model, inputs in calls():
            if name not in done:
                print(json.dumps(result_of(name, model, inputs, library, folder)), file=results)
                gc.freeze()  # Walking torch's objects again takes much of a small run.


def summarise(folder: Path) -> None:
    counts: collections.Counter[str] = collections.Counter()
    for each in results_in(folder):
        counts["calls"] += 1
        if not each["partitions"]:
            continue
        counts["with a Vulkan partition"] += 1
        if each["verify"] not in ("ok", "failed"):
            counts[f"  not run: {each['stage'] or 'verify'} did not finish"] += 1
            continue
        if NOT_VULKANS.search(each["message"] or ""):
            counts["  fail in a portable kernel"] += 1
            continue
        program = explorer.explore(folder / f"{each['name']}.pte", until="emit", progress=False)
        faults = program._index.record.delegate_faults
        # An approximation is reported as information, and is no alarm.
        rules = ", ".join(sorted({e.rule for e in faults if e.effect != "approximation"}))
        if each["verify"] == "ok":
            verdict = f"  right, with a false alarm from {rules}" if rules else "  right"
        else:
            verdict = f"  fail, foreseen by {rules}" if rules else "  fail, not foreseen"
        counts[verdict] += 1
        if (each["verify"] == "ok") == bool(rules):
            print(f"{each['name']}:{verdict[1:]}")
    for what, count in counts.items():
        print(f"{count:5} {what}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("library", type=Path, help="a shared library that registers VulkanBackend")
    parser.add_argument("folder", type=Path, help="where the results, runs and programs go")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    run_all(given.library.absolute(), given.folder)
    summarise(given.folder)
