"""What a run's comparisons with eager cover, and where they could not have shown a fault."""

from collections import defaultdict
from collections.abc import Iterator

from explorer.analysis.index import Index
from explorer.record.delegates import DelegateFault
from explorer.record.measurements import Check
from explorer.util import units


def standing_faults(index: Index) -> list[DelegateFault]:
    """The known faults of the delegates' runtimes that this run has not shown to be absent."""
    methods = {each.id: each.method for each in index.record.partitions}

    def is_disproved(fault: DelegateFault) -> bool:
        checks = [each for each in index.own_checks if each.method == methods.get(fault.partition)]
        if not fault.changes_numbers:
            return any(each.ran for each in checks)
        return any(each.ok for each in checks) and all(each.ok is not False for each in checks)

    return [each for each in index.record.delegate_faults if not is_disproved(each)]


def fatal_fault(index: Index) -> DelegateFault | None:
    """The first known fault for which the program is expected not to run."""
    return next((each for each in standing_faults(index) if each.stops_the_program), None)


def why_unproven(index: Index) -> str | None:
    """Why comparisons that all passed still do not show that the program is right."""
    if why := _why_calls_were_left_out(index):
        return why
    by_output: dict[tuple[str, int], list[Check]] = defaultdict(list)
    for check in (*index.own_checks, *index.step_checks):
        if check.ok and not check.mutated:
            by_output[check.method, check.output].append(check)
    for (method, output), checks in by_output.items():
        if all(check.vacuous for check in checks):
            words = " or ".join(dict.fromkeys(check.vacuous for check in checks))
            return f"output {output} of {method} is {words} on every input, which proves nothing"
    # The exported graph treats a repeated tensor as one input, just as the program does.
    repeated = next((each for each in index.record.inputs if each.same_as), None)
    if repeated and index.record.reference.kind != "model":
        names = f"`{repeated.same_as}` and `{repeated.name}`"
        return f"the example passed one tensor as {names}, and the model was not tried with two"
    for guard in index.record.size_guards:
        if guard.outcome == "untried" and guard.is_within_range:
            return (
                f"export assumed `{guard.condition}`, and the model was not tried where that fails"
            )
    return None


def _why_calls_were_left_out(index: Index) -> str | None:
    """Which inputs or sizes a device's runner gave no result for, and why."""
    record = index.record
    compared = {(check.method, check.input) for check in index.own_checks if check.ok is not None}
    for check in (each for each in index.own_checks if (each.method, each.input) not in compared):
        generated = index.generated.get((check.method, check.input))
        if generated and generated.sizes and (record.device or not check.ran):
            return f"it was not checked with {generated.purpose}: {check.detail.rstrip('.')}"
        if not check.ran:
            return f"it was not run on {check.input_name}: {check.detail.rstrip('.')}"
    return None


def what_was_tried(index: Index) -> Iterator[str]:
    """Phrases for a passing `matches` claim: the inputs and sizes tried, and those left out."""
    record = index.record
    compared = {(check.method, check.input) for check in index.own_checks if check.ok}
    tried = [each for each in record.generated if (each.method, each.number) in compared]
    given = [number for method, number in compared if (method, number) not in index.generated]
    inputs = ["the example"]
    for count, noun in ((sum(map(bool, given)), "check input"), (len(tried), "generated input")):
        inputs += [units.count(count, noun)] if count else []
    inputs += ["a second call"] if record.has_second_call else []
    yield f"tried on {units.listing(inputs)}" + ("" if inputs[1:] else " alone")
    if record.only_scored:
        more = units.count(record.only_scored, "more check input")
        yield f"{more} compared with the float model alone, with errors like those"
    sizes: dict[str, set[int]] = defaultdict(set)
    for axis, size in (pair for each in tried for pair in each.sizes.items()):
        sizes[axis].add(size)
    for axis, own in sizes.items():
        yield f"{axis} also at {units.listing(list(map(str, sorted(own))), 8)}"
    if excused := next((e for e in index.own_checks if e.ok and e.detail), None):
        yield f"in output {excused.output} on {excused.input_name}, {excused.detail}"
    if large := [each.purpose for each in record.generated if each.is_too_large]:
        yield f"no time or memory to try {units.listing(large, 3)}"
    if skipped := len(record.generated) - len(tried) - len(large):
        yield f"{units.count(skipped, 'more generated input')} could not be compared with eager"
    yield from map(str, record.cut_outputs)


def failed_on_generated(index: Index) -> Check | None:
    """The check behind the run's failure, if its input was made up."""
    checks = (*index.step_checks, *index.own_checks, *index.record.simulated_checks)
    first = next((check for check in checks if check.ok is False), None)
    return first if first and first.generated and index.record.failure else None
