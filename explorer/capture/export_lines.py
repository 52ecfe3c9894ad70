"""Finds the line of the model that causes an export error, which is often not the one that raises.

An error about a dynamic axis is raised after tracing, one about a size that depends on data where
that size is first needed, and one about a branch of `torch.cond` at the `cond`. So this notes the
model's line whenever `ShapeEnv` adds a guard or makes a symbol, and when Dynamo leaves a branch.
"""

import dataclasses
import itertools
import linecache
import operator
import re
import traceback
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from explorer.capture import failures, source, targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.fx.sizes import GUARD_FRAMES
from explorer.record.graph import Frame
from explorer.record.run import Failure, Record

# The model's frames, from the outermost to the innermost.
_Stack = list[Frame]

SPECIALISED = re.compile(
    r"marked (\S+) as dynamic but your code specialized it to be a constant \((\d+)\)"
)
# An RNN trips over a packed sequence where it makes its first hidden state.
IN_AN_RNN = r"nn/utils/rnn\.py|nn/modules/rnn\.py.*\n.*(?:batch_size|torch\.zeros)"
_BROKEN_RULE = re.compile(r"(?:satisfy the generated guard|must always be|must have a static).*")
_NUMBER = re.compile(r"(?<![\w\[])\d+")
# A branch on a mere value is itself the cause, so it does not match.
_NEEDED_SYMBOL = re.compile(
    r"Size-like symbols: (u\d+)|specialized integer from data-dependent expression .*?\b(u\d+)"
)
_ABOUT_A_RESULT = re.compile(
    r"-to-output aliasing|unsupported \w+ return type|Expected \w+ and \w+ to have same"
)
_AUGMENTED = (operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.setitem)


class CauseLines:
    """The lines of the model that may turn out to cause an error, noted while it is traced."""

    def __init__(self, hooks: Hooks) -> None:
        self._specialised: dict[str, _Stack] = {}
        self._guards: list[tuple[Any, _Stack]] = []
        self._symbols: dict[str, _Stack] = {}
        self._packing: _Stack = []
        self._write: _Stack = []
        self._return: _Stack = []
        hooks.wrap(targets.SPECIALISE_SYMBOL, self._specialise)
        hooks.wrap(targets.ADD_GUARD, self._guard)
        hooks.wrap(targets.MAKE_SYMBOL, self._symbol)
        hooks.wrap(targets.CHECK_BRANCH, self._check_branch)
        hooks.wrap(targets.TRACE_FUNCTION, self._trace_function)

    def _specialise(self, call: UpstreamCall, symbol: Any, value: Any) -> Any:
        if value.is_Integer and (stack := _current_stack()):
            self._specialised.setdefault(str(value), stack)
        return call()

    def _guard(self, call: UpstreamCall, prefix: str, guard: Any) -> Any:
        if stack := _current_stack():
            self._guards.append((guard, stack))
            GUARD_FRAMES.setdefault(call.receiver, {}).setdefault(guard, stack[-1])
        return call()

    def _symbol(self, call: UpstreamCall, prefix: str, symbol: Any) -> Any:
        self._symbols[str(symbol)] = stack = _current_stack()
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
        if "pack_padded_sequence" in callers:
            self._packing = stack
        return call()

    def _check_branch(self, call: UpstreamCall, tracer: Any, graph: Graph) -> Any:
        try:
            return call()
        except Exception:
            writes = filter(_writes_to_an_operand, graph.nodes)
            self._write = next((list(source.site_of(each).frames) for each in writes), [])
            raise

    def _trace_function(self, call: UpstreamCall) -> Any:
        result, code = call(), call.receiver.f_code
        if not source.in_library(code.co_filename):
            self._return = [Frame(code.co_filename, call.receiver.lineno, code.co_name)]
        return result

    def place(self, record: Record, error: BaseException) -> None:
        """Give the record's export failure the line that causes it, and the lines around that."""
        if (failure := record.failure) is None:
            return
        raising = next(filter(None, map(_raising_stack, failures.causes(error))), [])
        if not (cause := self._behind(failure) or raising):
            return
        raised_at = raising[-1] if raising and raising[-1] != cause[-1] else None
        own = [each for each in (*raising, *cause) if not source.is_installed(each.file)]
        called_from = own[-1] if own and source.is_installed(cause[-1].file) else None
        _keep_text(record, filter(None, (raised_at, called_from)))
        failure = dataclasses.replace(failure, raised_at=raised_at, called_from=called_from)
        record.revise_failure(at_frame(record, failure, cause[-1]))

    def _behind(self, failure: Failure) -> _Stack | None:
        message = failure.message
        if match := SPECIALISED.search(message):
            return self._specialised.get(match[2])
        if rule := _BROKEN_RULE.search(message):
            return self._breaking(rule[0])
        if match := _NEEDED_SYMBOL.search(message):
            return self._symbols.get(match[1] or match[2])
        if "Input mutation detected" in message:
            return self._write
        if _ABOUT_A_RESULT.search(message):
            return self._return
        return self._packing if re.search(IN_AN_RNN, failure.traceback) else None

    def _breaking(self, rule: str) -> _Stack | None:
        numbers = set(_NUMBER.findall(rule))

        def fits(guard: Any) -> bool:
            if "guard" not in rule:
                return bool(guard.is_Equality) and len(guard.free_symbols) > 1
            # Upstream prints `s < 9` as `s <= 8`.
            own = [int(each) for each in _NUMBER.findall(str(guard))]
            near = [{str(each + step) for step in (-1, 0, 1)} for each in own if each > 1]
            return bool(near) and all(numbers & each for each in near)

        fitting = [stack for guard, stack in self._guards if fits(guard)]
        lines = list({stack[-1]: stack for _, stack in self._guards}.values())
        return next(iter(fitting or (lines if len(lines) == 1 else ())), None)


def _writes_to_an_operand(node: Node) -> bool:
    """Whether a node of Dynamo's graph for a branch changes a tensor from outside the branch."""

    def storage(each: Any) -> int | None:
        value = each.meta.get("example_value") if isinstance(each, Node) else None
        return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) else None

    name = getattr(node.target, "__name__", str(node.target))
    is_in_place = node.target in _AUGMENTED or name.endswith("_") or node.kwargs.get("inplace")
    changed = node.kwargs.get("out") or (node.args[0] if is_in_place and node.args else None)
    operands = set(map(storage, node.graph.find_nodes(op="placeholder"))) - {None}
    return storage(changed) in operands


def at_frame(record: Record, failure: Failure, frame: Frame | None) -> Failure:
    """`failure`, placed at a source line. The source text is added to the record."""
    if frame is None:
        return failure
    _keep_text(record, [frame])
    return dataclasses.replace(failure, file=frame.file, line=frame.line)


def _keep_text(record: Record, frames: Iterable[Frame]) -> None:
    source.keep_frames(record.sources, ((e, linecache.getline(e.file, e.line)) for e in frames))


def _current_stack() -> _Stack:
    from torch._guards import TracingContext

    return _running(traceback.walk_stack(None)) + _traced(TracingContext.extract_stack())


def _raising_stack(error: BaseException) -> _Stack:
    running = _running(reversed(list(traceback.walk_tb(error.__traceback__))))
    return running + _traced(getattr(error, "real_stack", None) or ())


def _traced(stack: Iterable[traceback.FrameSummary]) -> _Stack:
    """The model's frames in a stack from Dynamo, which reads the code and does not run it."""
    own = (each for each in stack if not source.in_library(each.filename))
    return [Frame(each.filename, each.lineno or 0, each.name) for each in own]


def _running(stack: Iterable[tuple[Any, int]]) -> _Stack:
    """The model's frames in a stack that runs innermost first."""
    # Beyond `torch.export` is the script that asked for the export.
    inside = itertools.takewhile(lambda e: e[0].f_globals.get("__name__") != "torch.export", stack)
    frames = (Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in inside)
    return [each for each in frames if not source.in_library(each.file)][::-1]
