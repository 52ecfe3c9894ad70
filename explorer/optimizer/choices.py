"""Which fixes are worth a lowering, and what is then made of the result."""

from collections import defaultdict

from explorer.analysis import summary, timing
from explorer.analysis.claims import claims, is_wrong
from explorer.analysis.findings import findings
from explorer.analysis.findings.finding import Costs
from explorer.analysis.index import Index
from explorer.analysis.quantization import shortfall
from explorer.record.measurements import Check
from explorer.record.optimization import InTurn, TrialOutcome
from explorer.record.quantization import worst_sqnr
from explorer.record.run import Record

# Less than this of the time is not worth a lowering. A CPU op also costs the cut that it makes.
_LEAST_SHARE = 0.003
_CHANGE_THE_NUMBERS = ("keep_float:", "quantize:", "quantize_embeddings", "last_logits")
# It goes last, to fold what the other rewrites leave.
_LAST = "fold_constants"
_LEAST_GAIN, _MOST_LOSS = 1.01, 0.98
_FEWER_BYTES, _MORE_BYTES = 0.9, 1.25
_SQNR_SLACK_DB = 1.0
# Another order of the same sums moves an error by a few times. A narrower dtype, by dozens.
_ERROR_GROWTH = 8


def in_order(fixes: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(sorted(fixes, key=lambda fix: fix == _LAST))


def worth_trying(record: Record) -> list[str]:
    """The exact fixes that a run offers, for its errors and then for its largest costs."""
    index = Index(record)
    shares: dict[str, float] = {}
    is_timed = index.total_ms > 0
    for finding in findings(index):
        if fix := finding.advice.fix:
            share = finding.cost.share if finding.cost and finding.severity != "error" else 1.0
            shares[fix] = shares.get(fix, 0.0) + share
    on_cpu = {op.id for op in index.cpu_ops}
    others = {fix: set(cure.op_ids) for fix, cure in record.cures.items()}
    if not is_timed:
        others = {fix: op_ids & on_cpu for fix, op_ids in others.items()}
    if _LAST in record.scripts:
        others[_LAST] = {op.id for op in record.ops if op.constant and not op.converts}
    for fix, op_ids in others.items():
        if op_ids:
            shares[fix] = max(shares.get(fix, 0.0), Costs(index).of_ops(tuple(op_ids)).share)
    exact = [fix for fix in shares if not fix.startswith(_CHANGE_THE_NUMBERS)]
    wanted = [fix for fix in exact if shares[fix] >= _LEAST_SHARE or not is_timed]
    return sorted(wanted, key=lambda fix: -shares[fix])


def fault(record: Record) -> TrialOutcome | None:
    """Why this run's program must not be returned, if there is a reason."""
    claimed = claims(Index(record))
    if record.interrupted:
        return "interrupted"
    if is_wrong(Index(record)):
        return "wrong"
    if record.failure or claimed["lowers"].status != "yes" or claimed["runs"].status == "no":
        return "failed"
    return "inaccurate" if is_too_lossy(record) else None


def changes_the_numbers(baseline: Record, candidate: Record) -> TrialOutcome | None:
    """Hold a candidate with exact fixes to the baseline's checks, and to its errors."""
    before, after = (
        {name for name, claim in claims(Index(each)).items() if claim.status == "yes"}
        for each in (baseline, candidate)
    )
    if {"matches", "state"} & (before - after):
        return "wrong"
    old, new = (
        each.quantization and worst_sqnr(each.quantization.accuracy)
        for each in (baseline, candidate)
    )
    is_noisier = isinstance(old, float) and isinstance(new, float) and new < old - _SQNR_SLACK_DB
    return "inaccurate" if is_noisier or _has_larger_errors(baseline, candidate) else None


def _has_larger_errors(baseline: Record, candidate: Record) -> bool:
    """Whether an output's worst error, over the inputs that both met, is beyond the baseline's."""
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
    """By method, output and what the input was. A generated one is known by how it was made."""
    index = Index(record)

    def input_of(check: Check) -> object:
        made = index.generated.get((check.method, check.input))
        return (made.seed, made.values) if made else (check.input, check.step, check.mutated)

    checks = (*index.own_checks, *index.step_checks, *record.simulated_checks)
    return {(each.method, each.output, input_of(each)): each for each in checks}


def _relative_error(check: Check) -> float:
    return 0.0 if check.sqnr_db is None else 10 ** (-check.sqnr_db / 20)


def by_time(best: Record, candidate: Record, against: InTurn, in_all: InTurn) -> TrialOutcome:
    """`against` is against the best so far, and `in_all` against the baseline."""
    gain = timing.paired_ratio(against.before, against.after)
    if gain.high < 1 and gain.value < _MOST_LOSS:
        return "slower"
    if gain.low > 1 and gain.value >= _LEAST_GAIN:
        return "kept"
    is_no_slower = timing.paired_ratio(in_all.before, in_all.after).value >= 1
    if is_no_slower and gain.value >= _MOST_LOSS and _is_smaller(best, candidate):
        return "kept"
    return "too noisy" if gain.may_hide_a_gain else "no gain"


def by_counts(best: Record, candidate: Record) -> TrialOutcome:
    """Where nothing can be timed: fewer ops on the CPU, or else fewer bytes."""
    old, new = summary.figures(Index(best)), summary.figures(Index(candidate))
    before, after = (
        sum(not op.converts for op in Index(each).cpu_ops) for each in (best, candidate)
    )
    is_no_larger = (new.file_bytes or 0) <= _MORE_BYTES * (old.file_bytes or 0)
    is_better = is_no_larger if after < before else after == before and _is_smaller(best, candidate)
    return "kept" if is_better else "no gain"


def _is_smaller(best: Record, candidate: Record) -> bool:
    """The file and the arena together."""
    before, after = (
        each.program.file_bytes + each.program.arena_bytes if each.program else 0
        for each in (best, candidate)
    )
    return after <= _FEWER_BYTES * before


def with_weights_as_linear(record: Record) -> bool:
    """Whether a quantiser passed over products that it would take as `linear`."""
    layers = record.quantization.layers if record.quantization else ()
    ops = (record.aten[each.aten_ids[0]].op for each in layers if not each.quantized)
    return any(op.split(".")[1] in ("mm", "addmm", "matmul") for op in ops)


def recovery(record: Record) -> str | None:
    """The fix that leaves the fewest layers in float, and reaches the accuracy asked for."""
    recoveries = record.quantization.recoveries if record.quantization else ()
    return recoveries[0].fix if recoveries else None


def is_too_lossy(record: Record) -> bool:
    """A figure that falls short does so even where it could not have shown the opposite."""
    found = record.quantization
    return found is not None and bool(shortfall(found, found.conclusive))


def is_accurate_in_eager(record: Record) -> bool:
    found = record.quantization
    return found is not None and bool(found.simulated) and not shortfall(found, found.simulated)
