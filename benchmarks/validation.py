"""An int8 ResNet with 100 check inputs, against a script that quantises, lowers and scores it.

    python benchmarks/validation.py [--pairs N] [--min-sqnr DB]

Each side has a process of its own, and they take turns at going first. Imports and loading the
model are not timed. The model has about 14 dB, so by default it falls short, and its layers are
ranked. `--min-sqnr 10` gives a run that passes.
"""

import argparse
import importlib
import statistics
import subprocess
import sys
import time
from typing import Any

import models
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import explorer


def plain(model: Any, inputs: list[Any], calibration: list[Any], _: float) -> float:
    config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, inputs[0]).module(), quantizer)
    with torch.no_grad():
        for batch in calibration:
            prepared(*batch)
    program = torch.export.export(convert_pt2e(prepared), inputs[0])
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    loaded = Runtime.get().load_program(lowered.to_executorch().buffer)
    method = loaded.load_method("forward")
    with torch.no_grad():
        agree = [method.execute(each)[0].argmax() == model(*each).argmax() for each in inputs]
    return statistics.fmean(agree)


def explored(model: Any, inputs: list[Any], calibration: list[Any], least: float) -> float:
    run = explorer.explore(
        model,
        inputs[0],
        until="verify",
        check_inputs=inputs[1:],
        quantize="int8",
        calibration=calibration,
        min_sqnr_db=least,
        progress=False,
    )
    return float(run.accuracy.top1_agreement[0])


def in_a_process(side: str, least: float) -> list[float]:
    command = [sys.executable, __file__, "--child", side, "--min-sqnr", str(least)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return list(map(float, done.stdout.split()[-2:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--min-sqnr", type=float, default=20)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.child:
        importlib.import_module("explorer.pipeline.experiment")
        given = models.resnet(), models.crops(101, seed=0), models.crops(8, seed=1)
        started = time.perf_counter()
        agreement = {"explorer": explored, "plain": plain}[flags.child](*given, flags.min_sqnr)
        print(time.perf_counter() - started, agreement)
        return
    orders = (("explorer", "plain")[:: -1 if at % 2 else 1] for at in range(flags.pairs))
    pairs = [{side: in_a_process(side, flags.min_sqnr) for side in order} for order in orders]
    both = [(pair["explorer"][0], pair["plain"][0]) for pair in pairs]
    ratio = statistics.median(ours / theirs for ours, theirs in both)
    print(f"{ratio:.2f}x  ", ", ".join(f"{ours:.1f} / {theirs:.1f} s" for ours, theirs in both))
    print(f"top-1 agreement: {pairs[0]['explorer'][1]:.1%} / {pairs[0]['plain'][1]:.1%}")


if __name__ == "__main__":
    main()
