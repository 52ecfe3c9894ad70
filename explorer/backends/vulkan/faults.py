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
_THROWN = re.compile(r"Exception raised from \S+ at \S*/vulkan/\S+: (?:\((.*)\) is false! ?)?(.*)")


def has_rules(call: str) -> bool:
    """Whether any rule is about calls of this name. The arguments of others need not be read."""
    return any(call in rule.calls for rule in rules.RULES)


def of_call(call: SerialisedCall, release: str) -> Iterator[DelegateFault]:
    """The faults of one call, in a program that this version of ExecuTorch lowered."""
    name, arguments, op_ids = call
    for rule in rules.RULES:
        if name in rule.calls and rule.applies(*arguments):
            yield fault(rule, name, op_ids, release)


def fault(rule: Rule, call: str, op_ids: tuple[int, ...], release: str) -> DelegateFault:
    """A rule's fault at one call. Its fix is `keep_on_cpu` unless the rule names another."""
    if rule.fix is None and call:
        otherwise = "" if rule.by_hand == rules.SKIP_IT else f" Or, by hand: {rule.by_hand}"
        words = f"The fix stops this kind of op from being delegated.{otherwise}"
        advice = Suggestion(rule.by_hand, KEEP + rules.EDGE_OPS.get(call, call), words)
    else:
        advice = Suggestion(rule.by_hand, rule.fix or None, rule.by_hand)
    return DelegateFault(
        rule=rule.name,
        effect=rule.effect,
        call=call,
        reason=rule.reason.replace("CALL", call),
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
        faults = [e for e in faults if e.changes_numbers and failure.op_id in e.op_ids]
    else:
        faults = [e for e in faults if e.error and re.search(e.error, _said(failure))]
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
    if failure.step != "load" or not (thrown := _THROWN.search(_said(failure))):
        return failure
    words = thrown[2].strip().rstrip(".")
    reason = f"says “{words}”" if words else f"fails its check `{thrown[1]}`"
    lead = f"The program does not load: Vulkan's runtime {reason}."
    return failure.restated(lead, failure.cause, failure.suggestion)


def _said(failure: Failure) -> str:
    """The runtime's words. In a standalone runner, an exception's are only in the log."""
    return f"{failure.message}\n{failure.traceback}"
