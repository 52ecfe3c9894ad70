"""Follows a partition through coremltools, and links each MIL op to its edge ops.

MIL's own scopes do not serve: a fused op keeps only the scope of the last op that it replaced.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from coremltools import target as deployment_target
from coremltools.converters.mil.mil import types

from explorer.backends import DelegateNeed, Hooks, Line, Preprocessing, UpstreamCall, served_op_ids
from explorer.backends.coreml import targets

_LANGUAGE = "MIL"
_LONGEST_LIST = 8


def watch(hooks: Hooks, work: Preprocessing) -> None:
    """Record each partition's MIL passes, its final program and the system that it needs."""

    def convert(call: UpstreamCall, program: Any) -> Any:
        # With weights shared among methods, upstream converts without calling `preprocess`.
        work.begin(program)
        reader = _Reader(work, program)
        with Hooks(work.record, "preprocess") as own:
            reader.install(own)
            model = call()
        reader.finish(model)
        return model

    hooks.wrap(targets.CONVERT, convert)


class _Reader:
    """Keeps the edge ops behind each op of one MIL program, as its passes replace them."""

    def __init__(self, work: Preprocessing, program: Any) -> None:
        self._work = work
        calls = (node for node in program.graph.nodes if node.op == "call_function")
        self._of_node = {node.name: served_op_ids(node) for node in calls}
        self._ids: dict[Any, tuple[int, ...]] = {}
        self._keys: dict[Any, str] = {}
        self._used_keys: set[str] = set()
        self._remade: dict[Any, Any] = {}
        self._program: Any = None

    def install(self, hooks: Hooks) -> None:
        hooks.wrap(targets.CONVERT_NODE, self._convert_node)
        hooks.wrap(targets.RUN_PIPELINE, self._run_pipeline)
        hooks.wrap(targets.REPLACE_USES, self._replace)

    def finish(self, model: Any) -> None:
        work = self._work
        work.add_listing(_LANGUAGE, self._lines(self._program, lambda var: var.name))
        work.narrow_only(
            op_id
            for op in _ops(self._program)
            if op.op_type != "cast" and any(var.dtype == types.fp16 for var in _touched(op))
            for op_id in self._ids.get(op, ())
        )
        version = model.get_spec().specificationVersion
        system = deployment_target(version).name.replace("iOS", "iOS ")
        detail = f"Or on another Apple system that reads version {version} of Core ML's format."
        work.add_need(DelegateNeed(system, f"Run on {system} or later", detail, "system", version))

    def _convert_node(self, call: UpstreamCall, context: Any, node: Any) -> Any:
        result = call()
        made = [context[name] for name in node.outputs if name in context]
        for op in self._new_ops(made):
            self._ids[op] = self._of_node.get(node.name, ())
        return result

    def _run_pipeline(self, call: UpstreamCall, program: Any) -> Any:
        if self._program is None:
            self._program = program
            # The converter's own ops, such as a write to state, go with the value that they take.
            for op in (each for each in _ops(program) if each not in self._ids):
                sources = (var.op for var in _variables(list(op.inputs.values())))
                self._ids[op] = next(filter(None, map(self._ids.get, sources)), ())
            self._work.follow(_LANGUAGE, program, self._keyed_lines)
        return call()

    def _replace(self, call: UpstreamCall, _: Any, old: Any, new: Any) -> Any:
        """Give the ops that compute `new` the edge ops of those that only computed `old`."""
        if self._program is not None and old.op is not None and (made := self._new_ops([new])):
            replaced = _only_feeding(old.op)
            ids = tuple(dict.fromkeys(i for op in replaced for i in self._ids.get(op, ())))
            self._ids.update(dict.fromkeys(made, ids))
            for op in made:
                self._remade[op] = next((e for e in replaced if e.op_type == op.op_type), None)
        return call()

    def _new_ops(self, values: Any) -> list[Any]:
        """The ops that lead to these values, back to those that are already known."""
        found: dict[Any, None] = {}
        waiting = list(_variables(values))
        while waiting:
            op = waiting.pop().op
            if op is not None and op.op_type != "const" and op not in self._ids and op not in found:
                found[op] = None
                waiting += _variables(list(op.inputs.values()))
        return list(found)

    def _keyed_lines(self, program: Any) -> list[Line]:
        """The lines with the names that ops had at first. One that is remade keeps its name."""
        ops = list(_ops(program))
        taken = {self._keys[op] for op in ops if op in self._keys}
        for op in (each for each in ops if each not in self._keys):
            key = self._keys.get(self._remade.get(op))
            if key is None or key in taken:
                name = op.outputs[0].name if op.outputs else op.name
                names = itertools.chain([name], (f"{name}#{n}" for n in itertools.count(2)))
                key = next(each for each in names if each not in self._used_keys)
            self._keys[op] = key
            self._used_keys.add(key)
            taken.add(key)
            # An op that a pass wires in by hand has no known origin.
            self._ids.setdefault(op, ())

        def name_of(var: Any) -> str:
            if var.op not in self._keys:
                return str(var.name)
            place = f"[{var.op.outputs.index(var)}]" if len(var.op.outputs) > 1 else ""
            return self._keys[var.op] + place

        return list(self._lines(program, name_of, self._keys))

    def _lines(
        self, program: Any, name_of: Callable[[Any], str], keys: dict[Any, str] | None = None
    ) -> Iterator[Line]:
        function = program.functions["main"]
        for var in function.inputs.values():
            yield Line(var.name, "input", "", _type(var), ())
        for op in _ops(program):
            given = (f"{name}={_argument(each, name_of)}" for name, each in op.inputs.items())
            key = keys[op] if keys else ", ".join(var.name for var in op.outputs)
            value = ", ".join(map(_type, op.outputs))
            yield Line(key, op.op_type, ", ".join(given), value, (), self._ids.get(op, ()))
        yield Line("return", "output", ", ".join(map(name_of, function.outputs)), "", ())


def _ops(program: Any) -> Iterator[Any]:
    """A program's ops in order, without its constants. A branch comes before the op that has it."""

    def of_block(block: Any) -> Iterator[Any]:
        for op in block.operations:
            if op.op_type != "const":
                yield from itertools.chain.from_iterable(map(of_block, op.blocks))
                yield op

    return of_block(program.functions["main"])


def _variables(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        yield from itertools.chain.from_iterable(map(_variables, value))
    elif hasattr(value, "child_ops"):
        yield value


def _touched(op: Any) -> Iterable[Any]:
    return _variables([*op.inputs.values(), *op.outputs])


def _only_feeding(last: Any) -> list[Any]:
    """An op, and the ops whose results go nowhere else than into it, first to last."""
    found, waiting = {last: None}, [last]
    while waiting:
        for op in (var.op for var in _variables(list(waiting.pop().inputs.values()))):
            if op is None or op in found or op.op_type in ("const", "cast"):
                continue
            users = (user for var in op.outputs for user in var.child_ops)
            if all(user in found for user in users) and not any(
                var.consuming_blocks for var in op.outputs
            ):
                found[op] = None
                waiting.append(op)
    return list(found)[::-1]


def _type(var: Any) -> str:
    if not types.is_tensor(var.sym_type) and not types.is_scalar(var.sym_type):
        return str(var.type_str()).strip("()")
    return f"{types.builtin_to_string(var.dtype)}[{', '.join(map(str, var.shape))}]"


def _argument(value: Any, name_of: Callable[[Any], str]) -> str:
    """An input's name, or a constant's value. A weight is shown by its type, however small."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(_argument(each, name_of) for each in value)}]"
    if value.op is None or value.op.op_type != "const":
        return name_of(value)
    array = np.asarray(value.val)
    if array.ndim == 0:
        return f"{array.item():.6g}" if array.dtype.kind == "f" else repr(array.item())
    is_a_setting = array.ndim == 1 and array.size <= _LONGEST_LIST
    if is_a_setting and array.dtype in (np.int32, np.bool_):
        return str(array.tolist())
    return f"const {_type(value)}"
