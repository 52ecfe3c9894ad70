"""What the fixes for a cache and a language model gain, timed in turn with the plain program.

python benchmarks/state.py
"""

import sys
from pathlib import Path

import explorer

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cases import kv_cache_copied


def report(name: str, live: explorer.Explorer, fixes: list[str]) -> None:
    live.start()
    for fix in fixes:
        comparison = live.try_fix(fix)
        print(f"{name}, then {fix}: {comparison.verdict}", flush=True)


if __name__ == "__main__":
    model, args, _ = kv_cache_copied.build()
    report("kv_cache_copied", explorer.Explorer(model, args, progress=False), ["write_in_place"])
    smol = explorer.Explorer(
        "hf:HuggingFaceTB/SmolLM2-135M-Instruct", layers=2, quantize="8da4w", progress=False
    )
    report("SmolLM2", smol, ["last_logits", "write_in_place", "quantize_embeddings"])
