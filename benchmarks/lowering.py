"""What observing a lowering costs, as ratios to the plain pipeline in the same run.

    python benchmarks/lowering.py [--repeats N] [minilm:xnnpack distilgpt2:vulkan minilm:aoti ...]

Each measurement has a process of its own. Imports and loading the model are not timed. The two
sides alternate, and each keeps its best time.
"""

import argparse
import contextlib
import importlib
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

CASES = ("minilm:xnnpack", "minilm:vulkan", "distilgpt2:xnnpack", "distilgpt2:vulkan", "minilm:aoti")
RETAG = {"xnnpack": {"operator_blocklist": ["aten.gelu.default", "aten.tanh.default"]}, "vulkan": {"small_texture_limits": True}}


def timed(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def plain(model: Any, args: Any, backend: str, marks: dict[str, float]) -> None:
    import torch
    from executorch.exir import to_edge_transform_and_lower

    from explorer.api.job import make_recipe
    from explorer.backends.calls import evaluate

    arguments = evaluate(make_recipe(backend, None, ()).lowering_arguments(["forward"]))
    partitioner, started = arguments["partitioner"][0], time.perf_counter()
    partition = partitioner.partition

    def noting_when(program: Any) -> Any:
        result = partition(program)
        marks["tag"] = time.perf_counter() - started
        return result

    partitioner.partition = noting_when
    to_edge_transform_and_lower(torch.export.export(model, args), **arguments).to_executorch()
    marks["emit"] = time.perf_counter() - started


def measure(name: str, backend: str, side: str) -> dict[str, float]:
    import models

    import explorer

    importlib.import_module("explorer.api.job")
    importlib.import_module(f"explorer.backends.{backend}")
    model, args = models.build(name)
    marks: dict[str, float] = {}
    # "Warm" for AOTI is the second lowering in a process, with Inductor's caches filled.
    for _ in range(2 if backend == "aoti" else 1):
        if side == "plain":
            plain(model, args, backend, marks)
        elif side == "tag":
            live = explorer.Explorer(model, args, backend=backend)
            marks["tag"] = timed(lambda live=live: live._job.run(live._recipe, "tag", lambda *_: None))
            live.start("tag")
            marks["retag"] = timed(lambda live=live: live.start("tag", options=RETAG[backend]))
            assert "reused" in live.run.stages.detail[1]
        else:
            marks[side] = timed(lambda: explorer.explore(model, args, backend=backend, until=side, progress=False))
    return marks | {"memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def best(case: str, sides: tuple[str, ...], repeats: int) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = {side: {} for side in sides}
    for side in sides * repeats:
        done = subprocess.run([sys.executable, __file__, "--side", side, case], capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        for key, value in json.loads(done.stdout.splitlines()[-1]).items():
            found[side][key] = min(value, found[side].get(key, value))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.side:
        with contextlib.redirect_stdout(sys.stderr):
            marks = measure(*flags.cases[0].split(":"), flags.side)
        print(json.dumps(marks))
        return
    for case in flags.cases:
        if case.endswith("aoti"):
            found = best(case, ("plain", "codegen"), flags.repeats)
            rows = [("until=codegen, s", found["codegen"]["codegen"], found["plain"]["emit"])]
        else:
            found = best(case, ("plain", "emit", "tag"), flags.repeats)
            rows = [
                ("until=emit, s", found["emit"]["emit"], found["plain"]["emit"]),
                ("until=emit, peak MiB", found["emit"]["memory"], found["plain"]["memory"]),
                ("until=tag, s", found["tag"]["tag"], found["plain"]["tag"]),
                ("re-tag, against plain to tag, s", found["tag"]["retag"], found["plain"]["tag"]),
            ]
        for figure, ours, baseline in rows:
            print(f"{case:<20}{figure:<34}{ours:9.2f} /{baseline:9.2f} = {ours / baseline:.2f}x", flush=True)


if __name__ == "__main__":
    main()
