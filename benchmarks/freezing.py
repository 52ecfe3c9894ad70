"""What Inductor's `freezing` does on the CPU, which decides where findings offer it.

python benchmarks/freezing.py
"""

import models
import torch
from transformers import AutoModel

import explorer


def resnet() -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    model = AutoModel.from_pretrained("microsoft/resnet-50")
    for stage in model.encoder.stages:
        del stage.layers[1:]
    return models.FirstOutput(model).eval(), (torch.randn(1, 3, 224, 224),)


def minilm() -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    model, args = models.build("minilm")
    del model.model.encoder.layer[2:]
    return model, args


if __name__ == "__main__":
    for build in (resnet, minilm, explorer.samples.transformer_block):
        for fixes in ([], ["inductor:freezing=true"]):
            run = explorer.explore(
                *build(), backend="aoti", fixes=fixes, benchmark_seconds=8, progress=False
            )
            own = run.benchmarks.iloc[0]
            print(
                f"{build.__name__} {fixes}: {own.median_ms:.3g} ms, {own.speedup:.2f}x eager "
                f"({own.speedup_low:.2f} to {own.speedup_high:.2f}); "
                f"offered: {sorted(set(run.findings.fix.dropna()))}",
                flush=True,
            )
