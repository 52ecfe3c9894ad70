"""Spares the work that ExecuTorch's passes repeat when they retrace a graph on fake tensors.

Nearly every pass ends by running the whole graph again to refresh its metadata, and the edge
verifier runs it too. Both mostly find what was there already.
"""

import contextlib
import functools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
from executorch.exir.pass_base import ExportPass
from torch.fx import Graph, GraphModule, Interpreter, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.passes.infra.pass_base import PassResult
from torch.utils import _pytree as pytree

from explorer.capture import targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.targets import Target
from explorer.fx import nodes
from explorer.fx.buffers import stored_value
from explorer.fx.programs import stored_tensors
from explorer.record.graph import quantisation_role
from explorer.util import units

_PASS_BASE = "executorch.exir.pass_base"
_OF_A_CALL = ("kind", "target", "args", "kwargs", "meta")
# ExecuTorch's passes have its own base class, but for one of torch's that makes copies of views.
RUN_OPS = (
    Target(_PASS_BASE, "_ExportPassBase._fx", _OF_A_CALL),
    Target("torch._export.pass_base", "_ExportPassBaseDeprecatedDoNotUse._fx", _OF_A_CALL),
)
INTERPRET_OP = Target("torch.fx", "Interpreter.call_function", ("target", "args", "kwargs"))
VALIDATE_OP = Target("executorch.exir.verification.arg_validator", "EdgeOpArgValidator.run_node")
CHECK_CACHE_KEY = Target(
    "torch._subclasses.fake_tensor",
    "FakeTensorMode._validate_cache_key",
    ("func", "args", "kwargs"),
)
FAKE_TENSOR = Target("torch._subclasses", "FakeTensor")
RETRACE = Target(_PASS_BASE, "_ExportPassBase.call", ("graph_module",))

_PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device, torch.layout}
_PLAIN.add(torch.memory_format)
_SYMBOLIC = {torch.SymInt, torch.SymFloat, torch.SymBool}
# A fake tensor remembers the symbol that each of these ops gave, and a new one would get another.
_MEMOS = ("_item_memo", "_nonzero_memo", "_unique_memo", "_unique_consecutive_memo")
_DEPENDS_ON_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# The namespace in which ExecuTorch hides an op from decomposition.
_KEPT_WHOLE = "EDGE_DO_NOT_DECOMP"
# What a pass may define without changing how it retraces.
_BESIDE_THE_RETRACE = {"call", "requires", "ensures", "_abc_impl"}


class _NotDescribed(Exception):
    """A value has more to it than its metadata, as a constant's numbers are."""


def _is_fake(value: Any) -> bool:
    return type(value) is torch._subclasses.FakeTensor


def _described(value: Any) -> Any:
    """All of a value that a fake op can see."""
    kind = type(value)
    if _is_fake(value):
        if value.constant is not None or value.layout is not torch.strided:
            raise _NotDescribed
        sizes = (*value.shape, *value.stride(), value.storage_offset())
        return (
            tuple([each if type(each) is int else each.node.expr for each in sizes]),
            value.dtype, value.fake_device, value.requires_grad, value.is_conj(), value.is_neg(),
        )  # fmt: skip
    if kind is torch.Tensor and value.layout is torch.strided:
        # A retrace is given each constant as a real tensor, which an op on fake ones makes fake.
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.device
    if kind in _PLAIN:
        return kind, value
    if kind in _SYMBOLIC:
        return kind, value.node.expr
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    raise _NotDescribed


@functools.cache
def _only_computes(target: Any) -> bool:
    """Whether an op makes new tensors, whose metadata follows from that of its arguments."""
    op = nodes.aten_target(target)
    if not isinstance(op, torch._ops.OpOverload) or _DEPENDS_ON_DATA.intersection(op.tags):
        return False
    return not (op._schema.is_mutable or op.is_view)


def _storages(value: Any) -> Iterator[int]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _storages(each)
    elif _is_fake(value) and value.layout is torch.strided:
        yield value.untyped_storage()._cdata


def _is_like_new(value: Any, mode: Any) -> bool:
    """Whether a fake tensor, or each of several, could have just been made by an op."""
    if isinstance(value, list | tuple):
        return all(_is_like_new(each, mode) for each in value)
    if not _is_fake(value) or value.fake_mode is not mode:
        return False
    return all(getattr(value, name, None) is None for name in _MEMOS)


class _KnownResults:
    """Keeps a node's fake result if its call is known to give a result just like it.

    A call is known by its op and its arguments' metadata, so one block of a model serves the rest.
    No result serves two nodes, since export takes two inputs with one fake tensor for aliases.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[type, Any]] = {}

    def result(
        self, run: Callable[[], Any], op: Hashable, arguments: Any, old: Any, taken: set[int]
    ) -> Any:
        """`old` if it will do, or else what `run` gives. `taken` has the graph's other storages."""
        mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
        if mode is None or torch._C._len_torch_dispatch_stack() != 1:
            return run()
        try:
            call = (op, _described(arguments), *_circumstances(mode))
        except _NotDescribed:
            return run()
        if (known := self._results.get(call)) and _is_like_new(old, mode):
            own = set(_storages(old))
            is_alone = own.isdisjoint(taken) and own.isdisjoint(_storages(arguments))
            with contextlib.suppress(_NotDescribed):
                if is_alone and known[1] == _described(old):
                    taken |= own
                    return old if _is_fake(old) else known[0](old)
        result = run()
        if not known and _is_new(result, arguments, mode):
            with contextlib.suppress(_NotDescribed):
                self._results[call] = (type(result), _described(result))
        return result


def _is_new(result: Any, arguments: Any, mode: Any) -> bool:
    """Whether a result shares no storage with its arguments, and has only their symbols."""
    if not (_is_fake(result) or type(result) in (tuple, list)) or not _is_like_new(result, mode):
        return False
    given = [
        each for each in pytree.tree_leaves(arguments) if _is_fake(each) or type(each) in _SYMBOLIC
    ]
    is_alone = set(_storages(result)).isdisjoint(_storages(arguments))
    return is_alone and free_symbols(result) <= free_symbols(given)


def _structure(lowered: Any) -> Hashable | None:
    """A delegate's ops and its weights' metadata. None if an op does more than compute."""
    program = lowered.original_module
    places = {node: at for at, node in enumerate(program.graph.nodes)}
    if not all(_repeats(node) for node in places):
        return None
    calls = (
        (node.target, repr(map_arg((node.args, node.kwargs), lambda each: [places[each]])))
        for node in places
        if node.op != "placeholder"
    )
    stored = ((node, stored_value(program, name)) for node, (name, _) in stored_tensors(program))
    weights = ((places[n], t.shape, t.stride(), t.dtype, t.requires_grad) for n, t in stored)
    return (*calls, *weights, *(each.kind for each in program.graph_signature.output_specs))


def _repeats(node: Node) -> bool:
    """Whether a node gives the same fake value each time, and has no other effect."""
    if node.op != "call_function":
        return node.op in ("placeholder", "output")
    return getattr(node.target, "__module__", "") == "_operator" or _only_computes(node.target)


def _circumstances(mode: Any) -> tuple[Hashable, ...]:
    """What else a fake op's result depends on. Each guard may tell it more about a symbol."""
    in_python = torch._C._dispatch_tls_is_dispatch_key_included(
        torch._C.DispatchKey.PythonDispatcher
    )
    known = mode.shape_env and (len(mode.shape_env.guards), len(mode.shape_env.replacements))
    return mode, known, in_python, torch.is_grad_enabled()


def keep_known_results(hooks: Hooks) -> None:
    """Have retracing and the edge verifier run only the calls that may give something new."""
    known, thread = _KnownResults(), threading.get_ident()
    interpret, validator = INTERPRET_OP.function(), VALIDATE_OP.owner()
    # For each retrace's interpreter: the storages in its new graph, and the present node's value.
    taken: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
    waiting: dict[Any, Any] = {}

    def noting_the_old_value(run_op: Any, each: Any, kind: str, *call: Any, **named: Any) -> Any:
        if kind != "call_function" or named or threading.get_ident() != thread:
            return run_op(each, kind, *call, **named)
        if each.interpreter not in taken:
            earlier = [node.meta.get("val") for node in each.tracer.graph.nodes]
            taken[each.interpreter] = set(_storages(earlier))
        waiting[each.interpreter] = call[-1].data.get("val")
        return run_op(each, kind, *call)

    def call_function(interpreter: Any, target: Any, args: Any, kwargs: Any) -> Any:
        if interpreter in waiting:
            old, storages = waiting.pop(interpreter), taken[interpreter]
        elif type(interpreter) is validator and threading.get_ident() == thread:
            old, storages = interpreter.node.meta.get("val"), set()
        else:
            return interpret(interpreter, target, args, kwargs)
        run = functools.partial(interpret, interpreter, target, args, kwargs)
        if getattr(target, "__name__", "") == "executorch_call_delegate":
            structure = _structure(args[0])
            return known.result(run, structure, args[1:], old, storages) if structure else run()
        if not _only_computes(target):
            return run()
        return known.result(run, target, (args, *kwargs.items()), old, storages)

    def as_method(run_op: Any) -> Callable[..., Any]:
        return lambda *args, **named: noting_the_old_value(run_op, *args, **named)

    for each in RUN_OPS:
        hooks.set(each.owner(), each.attribute, as_method(each.function()))
    hooks.set(Interpreter, INTERPRET_OP.attribute, call_function)


def cache_custom_ops(hooks: Hooks) -> None:
    """Let torch cache the fake results of quantisation ops and of ops kept whole, as for its own.

    A quantisation op is some ten ops in Python, which decomposition runs often for every layer.
    """
    validate = CHECK_CACHE_KEY.function()

    def validated(mode: Any, op: Any, args: Any, kwargs: Any) -> None:
        if not (_only_computes(op) and _is_worth_caching(op)):
            validate(mode, op, args, kwargs)

    hooks.set(CHECK_CACHE_KEY.owner(), CHECK_CACHE_KEY.attribute, validated)


def _is_worth_caching(op: Any) -> bool:
    """Not every kept op is: a dropout may return its argument, which the cache would not know."""
    name = nodes.op_name(op)
    if op.namespace == _KEPT_WHOLE:
        return units.short_op(name) == "linear" or units.short_op(name).endswith("_affine")
    return op.namespace != "aten" and quantisation_role(name) is not None


def skip_settled_graphs(hooks: Hooks, backend_ids: Collection[str]) -> None:
    """In these backends' `preprocess`, skip a plain retrace of a graph that is as the last left it.

    The pass then returns the graph that it was given, and not a copy. Elsewhere a caller may keep
    an earlier graph, and count on later passes to leave it alone.
    """

    def preprocess(call: UpstreamCall, *_: Any) -> Any:
        with Hooks() as inside:
            if call.receiver.__name__ in backend_ids:
                _skip_settled_graphs(inside)
            return call()

    hooks.wrap(targets.PREPROCESS_ALL, preprocess)


def _skip_settled_graphs(hooks: Hooks) -> None:
    retrace, thread = RETRACE.function(), threading.get_ident()
    settled: list[Any] = []

    def call(each: Any, module: GraphModule) -> Any:
        if threading.get_ident() != thread:
            return retrace(each, module)
        own = _overridden(type(each))
        if own == frozenset() and settled and _are_same(settled, _parts(module)):
            return PassResult(module, True)
        settled.clear()
        result = retrace(each, module)
        if own is not None and own <= {"call_operator"} and _can_settle(result.graph_module.graph):
            settled.extend(_parts(result.graph_module))
        return result

    hooks.set(RETRACE.owner(), RETRACE.attribute, call)


def _overridden(kind: type) -> frozenset[str] | None:
    """The parts of `ExportPass`'s retrace that a subclass replaces. None for any other class."""
    if not issubclass(kind, ExportPass):
        return None
    names = (name for name in dir(ExportPass) if not name.startswith("__"))
    own = (name for name in names if getattr(kind, name) is not getattr(ExportPass, name))
    return frozenset(own) - _BESIDE_THE_RETRACE


def _can_settle(graph: Graph) -> bool:
    """Whether another retrace would give just what the one that made this graph gave."""
    for node in graph.nodes:
        if not _repeats(node):
            return False
        values: Any = nodes.tensors(node.meta.get("val")) if node.op == "call_function" else ()
        if any(not _is_fake(each) or each.constant is not None for each in values):
            return False
    return True


def _parts(module: GraphModule) -> list[Any]:
    """The objects that make up a graph. Any edit replaces one: a node's arguments are immutable."""
    # A node that came and went has still used up a name.
    parts = [module.graph, sys.intern(str(len(module.graph._graph_namespace._used_names)))]
    for node in module.graph.nodes:
        parts += (node, node.name, node.target, node.args, node.kwargs, node.meta)
        parts.append(node.meta.get("val"))
    return parts


def _are_same(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and all(map(operator.is_, before, now))
