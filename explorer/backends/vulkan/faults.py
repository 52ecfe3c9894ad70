"""Applies `rules` to a serialised graph, and explains a real failure that one of them foresaw."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from explorer.backends.vulkan import rules
from explorer.backends.vulkan.rules import Rule
from explorer.record.delegates import KEEP, DelegateFault
from explorer.record.graph import Suggestion
from explorer.record.run import Failure, Record

# A serialised call: its name, its arguments followed by its result, and the ops behind it.
SerialisedCall = tuple[str, Sequence[Any], tuple[int, ...]]
_THROWN = re.compile(r"Exception raised from \S+ at \S+: (?:(\(.*\)) is false! ?)?(.*)")
_CALLS = {call for rule in rules.RULES for call in rule.calls}


def has_rules(call: str) -> bool:
    """Whether any rule is about calls of this name. The arguments of others need not be read."""
    return call in _CALLS


def of_call(call: SerialisedCall, release: str) -> Iterator[DelegateFault]:
    """The faults of one call, in a program that this version of ExecuTorch lowered."""
    name, arguments, op_ids = call
    for rule in rules.RULES:
        if name in rule.calls and rule.applies(*arguments):
            yield fault(rule, name, op_ids, release)


def fault(rule: Rule, call: str, op_ids: tuple[int, ...], release: str) -> DelegateFault:
    """A rule's fault at one call. Its fix is `keep_on_cpu` unless the rule names another."""
    if rule.fix is None and call:
        advice = Suggestion(rule.by_hand, KEEP + call, "The fix stops it from being delegated.")
    else:
        advice = Suggestion(rule.by_hand, rule.fix or None, rule.by_hand)
    return DelegateFault(
        rule=rule.name,
        effect=rule.effect,
        call=call,
        reason=rule.reason,
        seen_on=rules.SEEN_ON,
        is_this_release=".".join(release.split(".")[:2]) in rule.releases,
        suggestion=advice,
        error=rule.error.replace("CALL", re.escape(call)),
        op_ids=op_ids,
    )


def explained(record: Record, failure: Failure, backend: str) -> Failure | None:
    """A failure on the real runtime, with the reason and the place of the fault behind it."""
    own = {each.id for each in record.partitions if each.backend == backend}
    faults = [each for each in record.delegate_faults if each.partition in own]
    if failure.stage != "verify" or record.is_wrong_in_simulation:
        return None
    if failure.kind == "wrong_numbers":
        faults = [e for e in faults if e.effect == "wrong_numbers" and failure.op_id in e.op_ids]
    else:
        faults = [e for e in faults if e.error and re.search(e.error, failure.message)]
    if not faults:
        return None
    found = next((each for each in faults if failure.op_id in each.op_ids), faults[0])
    failure = dataclasses.replace(failure, partition=found.partition)
    if failure.op_id not in found.op_ids:
        failure = record.failure_at(failure, next(iter(found.op_ids), None))
    lead = f"The program {found.outcome}: {found.reason}."
    advice = found.suggestion_among(record.delegate_faults)
    return failure.restated(lead, "backend_limit", advice)


def in_plain_words(failure: Failure) -> Failure:
    """A failure to load that no rule foresaw, with the runtime's reason and not its C++ source."""
    if failure.step != "load" or "backends/vulkan" not in failure.message:
        return failure
    if not (thrown := _THROWN.search(failure.headline)):
        return failure
    reason = thrown[2].strip().rstrip(".") or f"its check {thrown[1]} fails"
    lead = f"The program does not load: Vulkan's runtime refuses it ({reason})."
    return failure.restated(lead, failure.cause, failure.suggestion)
