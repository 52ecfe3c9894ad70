"""What the fixes do to a weight-normalised convolution and to distilgpt2, before against after.

python benchmarks/fixes.py
"""

import models
import torch
from torch import nn

import explorer
from explorer.analysis import summary


def try_fixes(title: str, model: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
    before = explorer.explore(model, args, benchmark_seconds=6, progress=False)
    offered = list(dict.fromkeys(before.findings.fix.dropna()))
    print(title, summary.figures(before._index), sep="\n  ")
    for fixes in [*([fix] for fix in offered), *([offered] if len(offered) > 1 else [])]:
        after = explorer.explore(model, args, fixes=fixes, benchmark_seconds=6, progress=False)
        print(
            f"{title}, {' and '.join(fixes)}",
            explorer.compare(before, after).verdict,
            summary.figures(after._index),
            sep="\n  ",
            flush=True,
        )


if __name__ == "__main__":
    convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(64, 64, 7))
    try_fixes("weight_norm Conv1d", convolution.eval(), (torch.randn(1, 64, 2000),))
    try_fixes("distilgpt2", *models.build("distilgpt2"))
