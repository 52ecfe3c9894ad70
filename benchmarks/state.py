"""What the fixes for a cache gain, timed in turn with the plain program.

python benchmarks/state.py
"""

import sys
from pathlib import Path

import torch

import explorer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cases import kv_cache_copied


class Attention(torch.nn.Module):
    """One attention of SmolLM2's size, with a static cache."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = torch.nn.Linear(576, 15 * 64)
        self.register_buffer("keys", torch.zeros(1, 3, 2048, 64))
        self.register_buffer("values", torch.zeros(1, 3, 2048, 64))

    def forward(self, x: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).view(1, 15, 1, 64).split((9, 3, 3), 1)
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        seen = torch.arange(2048) <= position[:, None]
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, self.keys, self.values, seen, enable_gqa=True)


def report(name: str, live: explorer.Explorer, fixes: list[str]) -> None:
    live.start()
    for fix in fixes:
        comparison = live.try_fix(fix)
        print(f"{name}, then {fix}: {comparison.verdict}", flush=True)


if __name__ == "__main__":
    model, args, _ = kv_cache_copied.build()
    report("kv_cache_copied", explorer.Explorer(model, args, progress=False), ["write_in_place"])
    torch.manual_seed(0)
    step = (torch.randn(1, 1, 576), torch.tensor([40]))
    attention = explorer.Explorer(Attention().eval().requires_grad_(False), step, progress=False)
    report("attention", attention, ["llm_attention"])
