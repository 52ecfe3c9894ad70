"""Finds by experiment why a step is wrong, when the same call is right from a fresh load."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from explorer.devices.device import Result
from explorer.diagnose.case import Case
from explorer.diagnose.divergence import OpSearch
from explorer.fx import buffers, cutting
from explorer.fx.model_state import Attributes
from explorer.lower.variants import Variant
from explorer.measure.symptoms import StepIsWrong
from explorer.record.calls import FrozenAttribute
from explorer.record.graph import Constant, short_path
from explorer.record.run import Failure, FailureCause, Record
from explorer.sources.calls import flat_calls
from explorer.sources.eager import EagerModel
from explorer.util import units


@dataclass(frozen=True)
class _Cause:
    """What an experiment found to be the cause. `state` names the buffers or attributes."""

    cause: FailureCause
    message: str
    state: tuple[str, ...] = ()
    op_id: int | None = None
    file: str | None = None
    line: int | None = None
    partition: str | None = None


def explain_step(case: Case, wrong: StepIsWrong, failure: Failure) -> Failure:
    """The failure, with the state that causes it if an experiment finds that."""
    record, experiments = case.record, [_frozen, _unshared, _reset_by_a_load]
    # The last two experiments lower the program again, so they need time.
    experiments += [_wrong_buffer, _wrong_op] if case.budget.has_time() else []
    found = next(filter(None, (each(case, wrong) for each in experiments)), None)
    if not (found and record.calls):
        return failure
    record.calls = dataclasses.replace(record.calls, at_fault=found.state)
    message = f"{found.message} {failure.message}"
    failure = dataclasses.replace(failure, message=message, cause=found.cause)
    if found.file:
        failure = dataclasses.replace(
            failure,
            file=found.file,
            line=found.line,
            op=None,
            op_id=None,
            partition=found.partition,
        )
    return record.failure_at(failure, found.op_id)


def _is_right(wrong: StepIsWrong, result: Result) -> bool:
    return wrong.judge.is_right(result, wrong.expected)


def _attributes_that_matter(case: Case, wrong: StepIsWrong) -> Iterator[FrozenAttribute]:
    """The attributes that make the eager model go wrong at this step when frozen alone."""
    for attribute in case.record.calls.attributes if case.record.calls else ():
        with case.model.in_sequence() as models:
            eager = wrong.in_eager(models)
            reset = Attributes(models[wrong.steps[0].method].module).resetter(attribute.name)
            try:
                for number in range(len(wrong.steps)):
                    reset()
                    result = eager.step(number)
                matters = not _is_right(wrong, result)
            except Exception:
                matters = True
        if matters:
            yield attribute


def _graphs_are_right(case: Case, wrong: StepIsWrong, *, shared: bool) -> bool:
    with EagerModel(None, case.model.programs).in_sequence(shared=shared) as models:
        try:
            return _is_right(wrong, wrong.in_eager(models).up_to(wrong.number))
        except Exception:
            return False


def _frozen(case: Case, wrong: StepIsWrong) -> _Cause | None:
    """Test whether export froze Python state: the exported graphs are then wrong in eager too."""
    if case.model.module is None or _graphs_are_right(case, wrong, shared=True):
        return None
    if not (found := list(_attributes_that_matter(case, wrong))):
        return _Cause(
            "frozen_attribute",
            "The exported graph goes wrong in the same way, so export froze something that "
            "changes between calls and is not a buffer, such as a global.",
        )
    first, names = found[0], tuple(each.name for each in found)
    where = f" at {short_path(first.file)}:{first.line}" if first.file else ""
    message = f"`self.{first.name}` changes{where}, and export freezes it, as it is not a buffer."
    if others := [f"`self.{name}`" for name in names[1:]]:
        message += f" Export freezes {units.listing(others)} too."
    return _Cause("frozen_attribute", message, names, None, first.file, first.line)


def _unshared(case: Case, wrong: StepIsWrong) -> _Cause | None:
    """Test whether the step is wrong because each method has its own copy of a buffer."""
    record, method = case.record, wrong.steps[-1].method
    earlier = {step.method for step in wrong.steps[:-1]} - {method}
    own = {each.state: each for each in _state_of(record, {method})}
    writes = [
        each
        for each in _state_of(record, earlier)
        if each.state in own and each.kind == "mutated buffer"
        if not record.shares(own[each.state], each)
    ]
    if not writes or _graphs_are_right(case, wrong, shared=False):
        return None
    first, names = writes[0], tuple(dict.fromkeys(each.name for each in writes))
    site = record.site_of_writers((first, own[first.state]))
    message = (
        f"{first.method} writes to {units.listing(list(names), 3)}{_at(record, first)}, and "
        f"{method} does not see that: in the program each has its own copy."
    )
    return _Cause("unshared_state", message, names, None, site.file, site.line)


def _reset_by_a_load(case: Case, wrong: StepIsWrong) -> _Cause | None:
    """Test whether loading a method late resets state that the methods share."""
    record, methods = case.record, list(dict.fromkeys(step.method for step in wrong.steps))
    if not wrong.ran or len(methods) < 2 or not (record.program and record.program.shares_state):
        return None
    if not _is_right(wrong, case.run(flat_calls(case.model, wrong.steps), lazily=False)[-1]):
        return None
    state = _state_of(record, set(methods[1:]))
    names, site = tuple(dict.fromkeys(e.name for e in state)), record.site_of_writers(state)
    message = (
        f"Loading {units.listing(methods[1:])} sets {units.listing(list(names), 3)} back to "
        "the starting value, and an app loads each method at its first call."
    )
    return _Cause("state_reset", message, names, None, site.file, site.line)


def _wrong_buffer(case: Case, wrong: StepIsWrong) -> _Cause | None:
    """Test whether an earlier step leaves a buffer wrong, by making the buffers outputs."""
    record, edge = case.record, case.artefacts.observed_edge.programs
    written = {method: buffers.new_values(program) for method, program in edge.items()}
    if len(wrong.steps) == 1 or not any(written.values()):
        return None
    exposed = {
        method: cutting.also_returning_copies(program, list(written[method].values()))
        for method, program in edge.items()
    }
    results = case.run(flat_calls(case.model, wrong.steps[:-1]), Variant(exposed))
    with case.model.in_sequence() as models:
        eager = wrong.in_eager(models)
        for number, (step, result) in enumerate(zip(wrong.steps[:-1], results, strict=False)):
            outputs = len(eager.step(number).outputs)
            wanted = eager.state(step.method)
            for name, value in zip(written[step.method], result.outputs[outputs:], strict=True):
                if not wrong.judge.loosest.judge(value, wanted[name]).ok:
                    own = _state_of(record, {step.method})
                    buffer = next(each for each in own if each.name == name)
                    return _wrong_after(record, buffer, number)
    return None


def _wrong_op(case: Case, wrong: StepIsWrong) -> _Cause | None:
    """Search for a wrong op in this step alone, in a program that starts from the right state."""
    if not wrong.ran:
        return None
    search = OpSearch(case, wrong.steps[-1].method, wrong.inputs, wrong.judge.edge)
    found = search.first_wrong(wrong.judge, wrong.expected.outputs, None)
    if found.op_id is None:
        return None
    case.record.divergence = found
    message = f"{found.note} The error appears only with the state that earlier steps leave."
    return _Cause("wrong_state", message, op_id=found.op_id)


def _wrong_after(record: Record, buffer: Constant, number: int) -> _Cause:
    message = (
        f"The write to {buffer.name}{_at(record, buffer)} leaves it wrong after step {number}."
    )
    site = record.site_of_writers([buffer])
    return _Cause(
        "wrong_state", message, (buffer.name,), None, site.file, site.line, buffer.partition
    )


def _state_of(record: Record, methods: set[str]) -> list[Constant]:
    return [each for each in record.constants if each.state is not None and each.method in methods]


def _at(record: Record, buffer: Constant) -> str:
    site = record.site_of_writers([buffer])
    return f" at {site.describe()}" if site.file else ""
