"""What exploring costs, as ratios to the plain pipeline.

    python benchmarks/lowering.py [--pairs N] [MODEL:BACKEND:UNTIL[:warm] ...]

Each measurement has a process of its own, and the two sides take turns at going first. Importing
torch and ExecuTorch and loading the model are not timed. Memory is the peak of the proportional
set sizes, summed over the process and its children. Sampling it takes time, so it has runs of its
own: those of the model `linears`. A `warm` case times the second lowering in its process. For
`checks` in place of UNTIL, the other side is the explorer too, with verify held to the example.
`fix` is the second fix that an `Explorer` tries, against its first run; to `emit`, and whole.
"""

import argparse
import contextlib
import functools
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil
from memory import peak_bytes

CASES = (
    *(f"{name}:xnnpack:{until}" for name in ("minilm", "distilgpt2") for until in ("emit", "tag")),
    "minilm:xnnpack:benchmark",
    "distilgpt2:xnnpack:benchmark",
    "whole-minilm:xnnpack:emit",
    "whole-minilm:xnnpack:benchmark",
    "whole-minilm:xnnpack:fix",
    "linears:xnnpack:benchmark",
    "minilm:xnnpack:checks",
    "minilm:xnnpack:emit:warm",
    "distilgpt2:xnnpack:emit:warm",
    "minilm:xnnpack:benchmark:warm",
    "distilgpt2:xnnpack:benchmark:warm",
    "minilm:vulkan:emit",
    "minilm:aoti:codegen:warm",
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

    from explorer.lower.lowering import entry_arguments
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


def fix_seconds(model: Any, args: Any, *, is_first_run: bool) -> dict[str, float]:
    """Both figures come from one run: its stages up to `emit`, and the whole of it."""
    import explorer

    live = explorer.Explorer(model, args, progress=False)
    seconds = timed(live.start)
    for fix in () if is_first_run else ("simplify_attention", "fold_constants"):
        seconds = timed(functools.partial(live.try_fix, fix))
    stages = live.run.stages.set_index("stage").seconds
    return {"to emit": stages[:"emit"].sum(), "seconds": seconds}


def measure(side: str, name: str, backend: str, until: str, warm: str = "") -> dict[str, float]:
    import models

    import explorer
    from explorer.backends import registry

    for module in ("explorer.api.exploring", "explorer.pipeline.experiment"):
        importlib.import_module(module)
    registry.named(backend).partitioner({}, "forward")
    if name == "whole-minilm":
        model, args = models.build("minilm")[0], (models.tokens(),)
    else:
        model, args = models.linears() if name == "linears" else models.two_layers(name)

    if until == "fix":
        return fix_seconds(model, args, is_first_run=side == "plain")
    runs = []

    last, settings = "benchmark" if until == "checks" else until, {}
    if (until, side) == ("checks", "plain"):
        settings["generated_inputs"] = 0
        importlib.import_module("explorer.measure.verify").check_second_call = lambda _: None

    def explored() -> None:
        runs.append(explorer.explore(model, args, backend=backend, until=last, **settings))

    is_ours = side == "explorer" or until == "checks"
    work = explored if is_ours else lambda: plain(model, args, backend, until)
    found = {"seconds": [timed(work) for _ in range(2 if warm else 1)][-1]}
    assert all(run.gaps.empty and run.failure is None for run in runs)
    if until == "tag" and side == "plain":
        found["re-tag"] = found["seconds"]
    elif until == "tag":
        live = explorer.Explorer(model, args, backend=backend)
        live.start("tag")
        found["re-tag"] = timed(lambda: live.start("tag", options=RETAG[backend]))
        assert "reused" in live.run.stages.detail[1]
    return found


def in_a_process(case: str, side: str) -> dict[str, float]:
    command = [sys.executable, __file__, "--child", f"{side}:{case}"]
    process = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    peak = peak_bytes(process, every=0.05) if case.startswith("linears") else None
    found: dict[str, float] = json.loads(process.communicate()[0].splitlines()[-1])
    return {"GB": peak / 1e9} if peak else found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.child:
        print(json.dumps(measure(*flags.child.split(":"))))
        return
    for case in flags.cases:
        orders = (("explorer", "plain")[:: -1 if at % 2 else 1] for at in range(flags.pairs))
        pairs = [{side: in_a_process(case, side) for side in order} for order in orders]
        for figure in pairs[0]["plain"]:
            both = [(pair["explorer"][figure], pair["plain"][figure]) for pair in pairs]
            ratio = statistics.median(ours / theirs for ours, theirs in both)
            values = ", ".join(f"{ours:.2f} / {theirs:.2f}" for ours, theirs in both)
            print(f"{case:<35}{figure:<9}{ratio:.2f}x   {values}", flush=True)


if __name__ == "__main__":
    main()
