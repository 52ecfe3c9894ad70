"""What observing a lowering costs, as ratios to the plain pipeline in the same run.

    python benchmarks/lowering.py [--repeats N] [minilm:xnnpack distilgpt2:vulkan minilm:aoti ...]

Each measurement has a process of its own. Imports and loading the model are not timed. The two
sides run at the same time, on a core each, so that a machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import importlib
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

CASES = (
    "minilm:xnnpack",
    "minilm:vulkan",
    "distilgpt2:xnnpack",
    "distilgpt2:vulkan",
    "minilm:aoti",
)
RETAG = {
    "xnnpack": {"operator_blocklist": ["aten.gelu.default", "aten.tanh.default"]},
    "vulkan": {"small_texture_limits": True},
}


def timed(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


class Tagged(BaseException):
    """Stops the plain pipeline where `until="tag"` stops."""


def plain(model: Any, args: Any, backend: str, until: str) -> None:
    import torch
    from executorch.exir import to_edge_transform_and_lower

    from explorer.pipeline.lowering import entry_arguments
    from explorer.recipe.from_arguments import make_recipe

    arguments = entry_arguments(make_recipe(backend), ["forward"])
    partitioner = arguments["partitioner"][0]
    partition = partitioner.partition

    def partition_and_stop(program: Any) -> None:
        partition(program)
        raise Tagged

    if until == "tag":
        partitioner.partition = partition_and_stop
    with contextlib.suppress(Tagged):
        to_edge_transform_and_lower(torch.export.export(model, args), **arguments).to_executorch()


def measure(name: str, backend: str, until: str, side: str) -> dict[str, float]:
    import models

    import explorer
    from explorer.backends import registry

    importlib.import_module("explorer.pipeline.experiment")
    registry.named(backend).partitioner({}, "forward")
    model, args = models.build(name)
    sides = {
        "plain": lambda: plain(model, args, backend, until),
        "explorer": lambda: explorer.explore(model, args, backend=backend, until=until),
    }
    # AOTI is measured warm: the second lowering in a process, with Inductor's caches filled.
    seconds = [timed(sides[side]) for _ in range(2 if backend == "aoti" else 1)][-1]
    found = {"seconds": seconds, "MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}
    if until == "tag" and side == "plain":
        found["re-tag"] = seconds
    elif until == "tag":
        live = explorer.Explorer(model, args, backend=backend)
        live.start("tag")
        found["re-tag"] = timed(lambda: live.start("tag", options=RETAG[backend]))
        assert "reused" in live.run.stages.detail[1]
    return found


def side_by_side(case: str, until: str) -> list[dict[str, float]]:
    command = [sys.executable, __file__, "--child"]
    children = [
        subprocess.Popen(
            [*command, f"{case}:{until}:{side}"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        for side in ("explorer", "plain")
    ]
    return [json.loads(child.communicate()[0].splitlines()[-1]) for child in children]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.child:
        print(json.dumps(measure(*flags.child.split(":"))))
        return
    for case in flags.cases:
        for until in ("codegen",) if case.endswith("aoti") else ("emit", "tag"):
            pairs = [side_by_side(case, until) for _ in range(flags.repeats)]
            for figure in pairs[0][0]:
                ratio = statistics.median(ours[figure] / theirs[figure] for ours, theirs in pairs)
                values = ", ".join(f"{a[figure]:.2f} / {b[figure]:.2f}" for a, b in pairs)
                print(f"{case:<20}{until:<9}{figure:<9}{ratio:.2f}x   {values}", flush=True)


if __name__ == "__main__":
    main()
