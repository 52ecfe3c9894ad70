"""SmolLM2-135M by name with `8da4w`, timed in turn with the file that `export_llm` makes.

    python benchmarks/language_model.py FOLDER [--layers N]

Each side is lowered in a process of its own, whose time and peak memory are printed. That takes
minutes, so a file that is already in FOLDER is used again.
Both have a context of 2,048 and a prefill of up to 128, and run on one thread.
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from executorch.extension.pybindings import portable_lib
from memory import peak_bytes

import explorer
from explorer.devices.in_turn import Rounds, in_turn
from explorer.recipe.recipe import LLM_KERNELS, QUANTIZED_KERNELS
from explorer.util import ratios

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import upstream_llm

NAME, CONTEXT, PREFILL = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 128
# The tokens in a call, and the position of its first.
STEPS = {"decode at 40": (1, 40), "decode at 1,000": (1, 1000), "prefill of 32": (32, 0)}


def made(name: str, *arguments: str) -> tuple[float, float]:
    """The seconds and the peak gigabytes of a Python process, with its children."""
    started = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([sys.executable, *arguments], **quiet)
    gigabytes = peak_bytes(process, every=1) / 1e9
    assert process.returncode == 0
    print(f"{name}: {(seconds := time.perf_counter() - started):.0f} s, {gigabytes:.2f} GB")
    return seconds, gigabytes


def lower_both(ours: Path, theirs: Path, layers: int | None) -> None:
    costs = []
    if not ours.exists():
        given = f"'hf:{NAME}', quantize='8da4w', layers={layers}, pte={str(ours)!r}"
        costs.append(made("explore", "-c", f"import explorer; explorer.explore({given})"))
    if not theirs.exists():
        cut = {"num_hidden_layers": layers} if layers else {}
        arguments = upstream_llm.export_llm_arguments(NAME, theirs, CONTEXT, PREFILL, **cut)
        costs.append(made("export_llm", "-m", upstream_llm.MODULE, *arguments))
    if len(costs) == 2:
        seconds, memory = (own / other for own, other in zip(*costs, strict=True))
        print(f"{seconds:.2f}x the time, and {memory:.2f}x the memory")


def timer(module: Any, count: int, start: int) -> Callable[[], float]:
    takes_each_position = module.method_meta("forward").input_tensor_meta(1).sizes()[0] > 1
    positions = torch.arange(start, start + (count if takes_each_position else 1))
    inputs = [torch.arange(100, 100 + count)[None], positions]

    def turn() -> float:
        times = []
        for _ in range(3):
            started = time.perf_counter()
            module.forward(inputs)
            times.append((time.perf_counter() - started) * 1000)
        return statistics.median(times)

    return turn


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int)
    flags = parser.parse_args()
    flags.folder.mkdir(exist_ok=True)
    files = [flags.folder.absolute() / f"{name}.pte" for name in ("explorer", "export_llm")]
    lower_both(*files, flags.layers)
    for name in (*QUANTIZED_KERNELS, *LLM_KERNELS):
        __import__(name)
    portable_lib._unsafe_reset_threadpool(1)
    modules = [portable_lib._load_for_executorch(str(each)) for each in files]
    for module in modules:
        for start in range(0, 1000, 100):
            timer(module, 100, start)()
    print("| | the explorer's | `export_llm`'s | ratio |\n|---|---|---|---|")
    for name, step in STEPS.items():
        ours, theirs = in_turn([timer(each, *step) for each in modules], Rounds(5, 30, 100))
        medians = " | ".join(f"{statistics.median(each):.3g} ms" for each in (ours, theirs))
        ratio = ratios.of_pairs(tuple(ours), tuple(theirs))
        print(f"| {name} | {medians} | {ratio.value:.2f}x ({ratio.low:.2f} to {ratio.high:.2f}) |")
    sizes = {
        "file": [each.stat().st_size for each in files],
        "arena": [explorer.explore(each, until="emit", progress=False).memory for each in files],
    }
    sizes["arena"] = [int((each.offset + each.bytes).max()) for each in sizes["arena"]]
    for name, (ours, theirs) in sizes.items():
        print(f"| {name} | {ours / 1e6:.1f} MB | {theirs / 1e6:.1f} MB | {ours / theirs:.2f}x |")


if __name__ == "__main__":
    main()
