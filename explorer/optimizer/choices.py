"""`optimize`'s decisions: which fixes to try, and whether to keep a candidate."""

from collections import defaultdict

from explorer.analysis import estimates, evidence, summary, timing
from explorer.analysis.claims import claims, is_wrong
from explorer.analysis.findings import findings
from explorer.analysis.findings.finding import Costs
from explorer.analysis.index import Index
from explorer.analysis.quantization import shortfall
from explorer.record.measurements import Check
from explorer.record.optimization import InTurn, TrialOutcome
from explorer.record.quantization import worst_sqnr
from explorer.record.run import Record

# A fix for less than this share of the time is not worth a lowering. It is low because a
# non-delegated op also costs the split that it makes in a partition.
_LEAST_SHARE = 0.003
# Speed-ups over the best so far: the least that is a gain, and the least that is not a loss.
_LEAST_GAIN, _MOST_LOSS = 1.01, 0.98
# Sizes relative to the best so far: the most that is a gain, and the most that is accepted.
_FEWER_BYTES, _MORE_BYTES = 0.9, 1.25
_SQNR_SLACK_DB = 1.0
# Summing in another order changes an error by a few times; a narrower dtype, by dozens.
_ERROR_GROWTH = 8


def worth_trying(record: Record, least_share: float = _LEAST_SHARE) -> list[str]:
    """The exact fixes that a run offers: those for its errors, and then by falling cost."""
    # The fixes import ExecuTorch, which nothing else here needs.
    from explorer.recipe.fixes import parsed

    index = Index(record)
    shares: dict[str, float] = {}
    is_timed = index.total_ms > 0
    for finding in findings(index):
        if fix := finding.advice.fix:
            share = finding.cost.share if finding.cost and finding.severity != "error" else 1.0
            shares[fix] = shares.get(fix, 0.0) + share
    affected = {fix: set(effect.op_ids) for fix, effect in record.cures.items()}
    if not (is_timed or record.estimates):
        undelegated = {op.id for op in index.cpu_ops}
        affected = {fix: op_ids & undelegated for fix, op_ids in affected.items()}
    for fix in filter(None, record.scripts):
        affected.setdefault(fix, set()).update(parsed(fix).removed_ops(record))
    for fix, op_ids in affected.items():
        if op_ids:
            shares[fix] = max(shares.get(fix, 0.0), Costs(index).of_ops(tuple(op_ids)).share)
    exact = [fix for fix in shares if parsed(fix).exact]
    wanted = [fix for fix in exact if shares[fix] >= least_share or not is_timed]
    return sorted(wanted, key=lambda fix: -shares[fix])


def fault(record: Record) -> TrialOutcome | None:
    """The outcome that rules out this run's program, or None if the program is usable."""
    claimed = claims(Index(record))
    if record.interrupted:
        return "interrupted"
    if is_wrong(Index(record)):
        return "wrong"
    if record.failure or claimed["lowers"].status != "yes" or claimed["runs"].status == "no":
        return "failed"
    return "inaccurate" if is_too_lossy(record) else None


def changes_the_numbers(baseline: Record, candidate: Record) -> TrialOutcome | None:
    """The outcome for a candidate whose exact fixes made its outputs worse, or else None.

    The candidate must pass the checks that the baseline passed, with errors that are not much
    larger.
    """
    before, after = (
        {name for name, claim in claims(Index(each)).items() if claim.status == "yes"}
        for each in (baseline, candidate)
    )
    if {"matches", "state", "generates"} & (before - after):
        return "wrong"
    old, new = (
        each.quantization and worst_sqnr(each.quantization.accuracy)
        for each in (baseline, candidate)
    )
    is_noisier = isinstance(old, float) and isinstance(new, float) and new < old - _SQNR_SLACK_DB
    return "inaccurate" if is_noisier or _has_larger_errors(baseline, candidate) else None


def _has_larger_errors(baseline: Record, candidate: Record) -> bool:
    """Whether an output's worst error, over the inputs of both runs, is beyond the baseline's."""
    old, new = _comparisons(baseline), _comparisons(candidate)
    allowed: dict[tuple[str, int], float] = defaultdict(float)
    worst = allowed.copy()
    for key in old.keys() & new.keys():
        before, after, output = old[key], new[key], key[:2]
        if before.ok and after.ok is None:
            return True
        if before.rounding and after.rounding:
            own = max(_ERROR_GROWTH * _relative_error(before), before.rounding)
            allowed[output] = max(allowed[output], own)
            worst[output] = max(worst[output], _relative_error(after))
    return any(worst[output] > allowed[output] for output in worst)


def _comparisons(record: Record) -> dict[tuple[str, int, object], Check]:
    """A run's checks by method, output and input. A generated input is keyed by how it was made."""
    index = Index(record)

    def input_of(check: Check) -> object:
        made = index.generated.get((check.method, check.input))
        return (made.seed, made.values) if made else (check.input, check.step, check.mutated)

    checks = (*index.own_checks, *index.step_checks, *record.simulated_checks)
    return {(each.method, each.output, input_of(each)): each for each in checks}


def _relative_error(check: Check) -> float:
    return 0.0 if check.sqnr_db is None else 10 ** (-check.sqnr_db / 20)


def by_time(
    best: Record, candidate: Record, against_best: InTurn, against_baseline: InTurn
) -> TrialOutcome:
    """The outcome for a candidate that was timed in turn with the best so far and the baseline."""
    gain = timing.paired_ratio(against_best.before, against_best.after)
    if gain.high < 1 and gain.value < _MOST_LOSS:
        return "slower"
    if gain.low > 1 and gain.value >= _LEAST_GAIN:
        return "kept"
    is_no_slower = timing.paired_ratio(against_baseline.before, against_baseline.after).value >= 1
    if is_no_slower and gain.value >= _MOST_LOSS and _is_smaller(best, candidate):
        return "kept"
    return "too noisy" if gain.may_hide_a_gain else "no gain"


def by_counts(best: Record, candidate: Record) -> TrialOutcome:
    """The outcome for a candidate that cannot be timed: by non-delegated ops, and then by bytes.

    Fewer kinds of known fault come before both. Estimated cycles come between them.
    """
    faults = [_kinds_of_fault(each) for each in (best, candidate)]
    if faults[0] != faults[1]:
        return "kept" if faults[1] < faults[0] else "no gain"
    old, new = summary.figures(Index(best)), summary.figures(Index(candidate))
    before, after = (
        sum(not op.converts for op in Index(each).cpu_ops) for each in (best, candidate)
    )
    is_no_larger = (new.file_bytes or 0) <= _MORE_BYTES * (old.file_bytes or 0)
    if old.cycles and new.cycles:
        before, after = (round(estimates.uncounted_work(Index(each))) for each in (best, candidate))
        if before == after and not _MOST_LOSS <= old.cycles / new.cycles < _LEAST_GAIN:
            return "slower" if new.cycles > old.cycles else "kept"
    is_better = is_no_larger if after < before else after == before and _is_smaller(best, candidate)
    return "kept" if is_better else "no gain"


def _kinds_of_fault(record: Record) -> set[str]:
    faults = evidence.standing_faults(Index(record))
    kinds = {each.rule for each in faults if each.effect != "approximation"}
    overflows = (e.shortage and e.shortage.lost_cycles is None for e in record.estimates)
    return kinds | {"SRAM"} if any(overflows) else kinds


def _is_smaller(best: Record, candidate: Record) -> bool:
    """Whether the candidate's file and arena together are smaller by enough to count."""
    before, after = (
        each.program.file_bytes + each.program.arena_bytes if each.program else 0
        for each in (best, candidate)
    )
    return after <= _FEWER_BYTES * before


def has_float_products(record: Record) -> bool:
    """Whether the quantiser skipped matrix products that it would take as `linear`."""
    layers = record.quantization.layers if record.quantization else ()
    ops = (record.aten[each.aten_ids[0]].op for each in layers if not each.quantized)
    return any(op.split(".")[1] in ("mm", "addmm", "matmul") for op in ops)


def recovery_fix(record: Record) -> str | None:
    """The fix that leaves the fewest layers in float, and reaches the accuracy asked for."""
    recoveries = record.quantization.recoveries if record.quantization else ()
    return recoveries[0].fix if recoveries else None


def is_too_lossy(record: Record) -> bool:
    """Whether a quantised run misses the accuracy asked for.

    A miss counts even on inputs that are too weak to prove a pass.
    """
    found = record.quantization
    return found is not None and bool(shortfall(found, found.conclusive))


def is_accurate_in_eager(record: Record) -> bool:
    """Whether the quantised graph, run in eager mode, reaches the accuracy asked for."""
    found = record.quantization
    return found is not None and bool(found.simulated) and not shortfall(found, found.simulated)
