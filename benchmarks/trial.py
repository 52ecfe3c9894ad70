"""Counts the explorer's misses, false alarms and inexact fixes, on seeded, generated models.

python benchmarks/trial.py [--models 300] [--seed 0] [--only SEED ...] [--jobs 2]

Each model is explored as it is, with a fault planted, and with every exact fix. The judge is an
oracle that shares no code with the explorer: it runs the `.pte` in ExecuTorch's runtime against
eager, on a sequence of fresh inputs. The exit status is 1 if any count that should be 0 is not.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple

import torch
import trial_models as models
from executorch.runtime import Runtime
from trial_models import Model, Plan

import explorer

EXACT_FIXES = (
    "simplify_attention", "products_as_linear", "drop_no_ops", "expand_powers", "keep_dims",
    "slice_for_padding", "conv1d_as_product", "write_in_place", "last_logits", "init_buffers",
    "share_state", "no_grad", "fuse_quantization", "fold_constants",
)  # fmt: skip
# Errors are shares of the largest expected value. A program is right up to the first figure and
# wrong from the second. Between them the oracle gives no verdict.
VERDICTS = {torch.float32: (1e-4, 1e-2), torch.float16: (0.02, 0.1), torch.bfloat16: (0.08, 0.25)}
# A fix may double the plain program's error, and add this much: sums are taken in another order.
ROUNDING = {torch.float32: 1e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}
OFFENCES = ("false alarm", "miss", "inexact", "crashed")


class Outcome(NamedTuple):
    """What came of one part of a model's trial."""

    part: str
    result: str
    detail: str = ""


def errors_of(pte: Path, plan: Plan, *, faulty: bool = False, cut: bool = False) -> list[float]:
    """The oracle: the program's error on each fresh call. It is infinite where the call fails.

    With `cut`, the output may be the last position alone.
    """
    eager, calls, errors = Model(plan, faulty=faulty), models.fresh_calls(plan), []
    try:
        program = Runtime.get().load_program(pte.read_bytes())
        method = program.load_method("forward")
    except RuntimeError:
        return [math.inf] * len(calls)
    for call in calls:
        expected = eager(*call).double()
        scale = expected.abs().max().clamp(min=1e-3)
        try:
            actual = method.execute(call)[-1].double()
        except RuntimeError:
            errors.append(math.inf)
            continue
        if cut and actual.shape != expected.shape:
            expected = expected.narrow(plan.positions_axis, -1, 1)
        if actual.shape != expected.shape:
            errors.append(math.inf)
            continue
        errors.append(
            float(((actual - expected).abs().max() / scale).nan_to_num(math.inf, math.inf))
        )
    return errors


def explored(plan: Plan, pte: Path, until: str, *, faulty: bool = False, **more: Any) -> Any:
    pte.unlink(missing_ok=True)
    if faulty and plan.fault in models.IN_A_PASS:
        more["transform_passes"] = [models.Planted(plan)]
    # The plain pipeline has no kernel for a negative padding, so nothing else would be tried.
    if (models.Pointwise, "crop") in plan.blocks:
        more["fixes"] = ["slice_for_padding", *more.get("fixes", ())]
    return explorer.explore(
        Model(plan, faulty=faulty),
        models.example_of(plan),
        backend=plan.backend,
        dynamic_shapes=models.dynamic_shapes_of(plan, faulty=faulty),
        until=until,
        pte=pte,
        search_seconds=0,
        progress=False,
        **more,
    )


def verdict_of(run: Any) -> tuple[str, str]:
    """The worst of the claims on whether the program is right, and its detail."""
    claims = run.claims[run.claims.claim.isin(["runs", "matches", "state"])]
    worst = min(claims.itertuples(), key=lambda row: ("no", "unchecked", "yes").index(row.status))
    return worst.status, f"{worst.claim}: {worst.detail}"


def judged(part: str, run: Any, errors: list[float], plan: Plan) -> Outcome:
    (status, detail), (right, wrong) = verdict_of(run), VERDICTS[plan.dtype]
    detail = f"oracle's error {max(errors):.2g}; {detail}"
    if max(errors) <= right:
        results = {"yes": "right, and passed", "no": "false alarm"}
        return Outcome(part, results.get(status, "right, and unchecked"), detail)
    if max(errors) < wrong:
        return Outcome(part, "no verdict from the oracle", detail)
    # Apart from the trial's aim: ExecuTorch got this model wrong with no help from us.
    if part == "clean":
        return Outcome(part, f"wrong in the plain pipeline; explorer says {status}", detail)
    results = {"yes": "miss", "no": "wrong, and caught"}
    return Outcome(part, results.get(status, "wrong, and unchecked"), detail)


def why_inexact(plan: Plan, pte: Path, fixes: tuple[str, ...], plain: list[float]) -> str | None:
    run = explored(plan, pte, "emit", fixes=fixes)
    if run.failure:
        return f"{run.failure.stage} failed: {run.failure.message.splitlines()[0]}"
    errors = errors_of(pte, plan, cut="last_logits" in fixes)
    # Calls that the plain program gets wrong bind no fix.
    kept = [pair for pair in zip(plain, errors, strict=True) if pair[0] < VERDICTS[plan.dtype][1]]
    before, after = (max((pair[side] for pair in kept), default=0) for side in (0, 1))
    if after > 2 * before + ROUNDING[plan.dtype]:
        return f"error {after:.2g}, against the plain program's {before:.2g}"
    return None


def fixed(plan: Plan, pte: Path, plain: list[float]) -> Outcome:
    if not (together := why_inexact(plan, pte, EXACT_FIXES, plain)):
        return Outcome("fixes", "exact")
    alone = [
        f"{fix}: {why}" for fix in EXACT_FIXES if (why := why_inexact(plan, pte, (fix,), plain))
    ]
    return Outcome("fixes", "inexact", "; ".join(alone) or f"only together: {together}")


def trial(seed: int) -> list[Outcome]:
    plan = models.plan_of(seed)
    with tempfile.TemporaryDirectory() as folder:
        pte = Path(folder) / "model.pte"
        run = explored(plan, pte, "verify")
        if not pte.exists():
            return [Outcome("clean", "does not lower", run.failure.message.splitlines()[0])]
        plain = errors_of(pte, plan)
        outcomes = [judged("clean", run, plain, plan), fixed(plan, pte, plain)]
        # A fault shows nothing in a program that is wrong without it.
        if max(plain) > VERDICTS[plan.dtype][0]:
            return outcomes
        run, part = explored(plan, pte, "verify", faulty=True), f"fault: {plan.fault}"
        if not pte.exists():
            return [*outcomes, Outcome(part, "does not lower", run.failure.message.splitlines()[0])]
        return [*outcomes, judged(part, run, errors_of(pte, plan, faulty=True), plan)]


def shard(seeds: list[int], *, verbose: bool) -> dict[int, list[Outcome]]:
    """Try these seeds in a process of their own, since the runtime may abort."""
    found, waiting = {}, list(seeds)
    while waiting:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            while waiting:
                seed = waiting.pop(0)
                try:
                    found[seed] = pool.submit(trial, seed).result()
                except BrokenProcessPool:
                    found[seed] = [Outcome("trial", "crashed")]
                    break
                if verbose:
                    print(
                        f"seed {seed}: {models.plan_of(seed)}", *found[seed], sep="\n  ", flush=True
                    )
    return found


def report(found: dict[int, list[Outcome]], seconds: float) -> int:
    """Print the counts and the offending seeds. Returns how many offences there were."""
    counts = Counter(each[:2] for outcomes in found.values() for each in outcomes)
    print(f"{len(found)} models in {seconds:.0f} s\n\n| part | result | models |\n|---|---|---|")
    for (part, result), count in sorted(counts.items()):
        print(f"| {part} | {result} | {count} |")
    totals = {name: sum(n for key, n in counts.items() if key[1] == name) for name in OFFENCES}
    print("\n" + ", ".join(f"{name}: {count}" for name, count in totals.items()))
    for seed, outcomes in sorted(found.items()):
        for part, result, detail in outcomes:
            if result in OFFENCES or result.endswith("says yes"):
                print(f"seed {seed}, {part}: {result} ({detail})\n  {models.plan_of(seed)}")
    return sum(totals.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", type=int, default=300, help="how many models to generate")
    parser.add_argument("--seed", type=int, default=0, help="the first model's seed")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="just these models")
    parser.add_argument("--jobs", type=int, default=1, help="processes to share the models among")
    parser.add_argument("--verbose", action="store_true", help="print each model's outcomes")
    given = parser.parse_args()
    seeds = given.only or list(range(given.seed, given.seed + given.models))
    verbose, started = given.verbose or bool(given.only), time.monotonic()
    with ThreadPoolExecutor(given.jobs) as threads:
        shares = (seeds[at :: given.jobs] for at in range(given.jobs))
        shards = [threads.submit(shard, each, verbose=verbose) for each in shares]
    found = {seed: outcomes for each in shards for seed, outcomes in each.result().items()}
    return 1 if report(found, time.monotonic() - started) else 0


if __name__ == "__main__":
    sys.exit(main())
