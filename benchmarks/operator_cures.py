"""Counts how many of ExecuTorch's operator tests that fail on XNNPACK the offered fix cures.

    python benchmarks/operator_cures.py [PATTERN]

A call is cured if the program that the fix gives matches eager in the plain runtime. Its cost is
that program's time over eager's, timed in turn on one thread. PATTERN selects calls by name.
"""

import collections
import gc
import logging
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.extension.pybindings import portable_lib
from executorch.runtime import Runtime
from operator_tests import calls
from torch.utils._pytree import tree_leaves

import explorer


def succeeds(work: Callable[..., Any], *args: Any) -> bool:
    try:
        work(*args)
    except Exception:
        return False
    return True


@torch.no_grad()
def checked(pte: bytes, model: torch.nn.Module, inputs: Any) -> Callable[[], Any]:
    """A call of the program, which raises here unless it matches eager."""
    program = Runtime.get().load_program(pte)

    def call() -> Any:
        return program.load_method("forward").execute(tree_leaves(inputs))

    found, expected = call(), tree_leaves(model(*inputs))
    # Inputs that the model writes to come first.
    found = found[-len(expected) :]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3, equal_nan=True)
    return call


def plain(model: torch.nn.Module, inputs: Any) -> None:
    program = torch.export.export(model, inputs)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    checked(edge.to_executorch().buffer, model, inputs)


@torch.no_grad()
def cost(program: Callable[[], Any], eager: Callable[[], Any]) -> float:
    def seconds(work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(seconds(program) / seconds(eager) for _ in range(9))


def cured(model: torch.nn.Module, inputs: Any, pte: Path) -> tuple[str | None, float | None]:
    """The fix that the run's first finding offers, and its cost if it cures."""
    findings = explorer.explore(model, inputs, until="verify", progress=False).findings
    fix = next(iter(findings.fix[findings.severity == "error"].dropna()), None)
    try:
        explorer.explore(model, inputs, fixes=[fix], until="emit", pte=pte, progress=False)
        return fix, cost(checked(pte.read_bytes(), model, inputs), lambda: model(*inputs))
    except Exception:
        return fix, None


def main(pattern: str, folder: Path) -> None:
    costs: dict[str, list[float | None]] = collections.defaultdict(list)
    for name, model, inputs in calls():
        gc.freeze()  # Walking torch's objects again takes much of a small run.
        is_wanted = re.search(pattern, name) and succeeds(model, *inputs)
        if is_wanted and not succeeds(plain, model, inputs):
            fix, ratio = cured(model, inputs, folder / f"{name}.pte")
            costs[name.partition(".")[0]].append(ratio)
            print(f"{name}: {fix}, {f'{ratio:.1f}x' if ratio else 'NOT CURED'}", flush=True)
    for op, own in costs.items():
        good = [each for each in own if each]
        median = f", at {statistics.median(good):.1f}x eager's time" if good else ""
        print(f"{op:<22}{len(good):3} of {len(own):3} cured{median}")
    every = [each for own in costs.values() for each in own]
    print(f"{sum(map(bool, every))} of {len(every)} cured")


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    portable_lib._unsafe_reset_threadpool(1)
    with tempfile.TemporaryDirectory() as temporary:
        main("".join(sys.argv[1:]), Path(temporary))
