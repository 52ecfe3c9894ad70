"""Reuses what a backend made of a partition, when a later lowering has the same partition.

A fix elsewhere in the model renumbers a partition's nodes, ops and debug handles, and changes
nothing else in it. So partitions are matched without those, and what is reused is renumbered.
"""

import dataclasses
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg

from explorer.capture import replacements
from explorer.fx import buffers, marks, nodes
from explorer.fx.fingerprints import bytes_of
from explorer.fx.programs import stored_tensors
from explorer.record.passes import Conversion, DelegateNode, Line, PassInfo, PassRun, Sheet

# Gives a delegate's blob again, with each debug handle replaced as the mapping says.
Reserialise = Callable[[Mapping[int, int]], bytes]
# Where a node came from, which no pass acts on; and what `Signature` covers in its own way.
_NOT_COMPARED = {
    "stack_trace", "from_node", "nn_module_stack", "seq_nr", "desc", "tensor_meta", "match",
    "delegation_tag", "xnn_partitioner_config", "eager_input_vals", "example_value",
    "val", "debug_handle", "custom", "explorer_ops", "source_fn_stack", "torch_fn",
    replacements.STAMP, replacements.REPLACED,
}  # fmt: skip
# A whole word that is not the name of a keyword argument.
_NAME = re.compile(r"(?<![\w.'])[\w#]+(?![\w#.=(])")


@dataclass(frozen=True)
class Signature:
    """A partition, as the `key` that matches it, and the names and numbers that it omits."""

    key: Hashable
    names: tuple[str, ...]
    op_ids: tuple[int, ...]
    handles: tuple[int, ...]

    @classmethod
    def of(cls, program: ExportedProgram, settings: Hashable) -> "Signature":
        """Describe a partition before its passes run. `settings` are all else that they go by."""
        places = {node: at for at, node in enumerate(program.graph.nodes)}
        # Each counts the distinct values in the order that they first appear.
        op_ids, handles, sources = (
            defaultdict[Any, int](itertools.count().__next__) for _ in "123"
        )
        stored = dict(stored_tensors(program))

        def described(node: Node) -> Any:
            meta = node.meta
            stack = [*meta.get("source_fn_stack", ()), *filter(None, [meta.get("torch_fn")])]
            name, kind = stored.get(node, ("", ""))
            return (
                node.op,
                node.target if node.op == "call_function" else None,
                repr(map_arg((node.args, node.kwargs), lambda each: [places[each]])),
                [places[each] for each in node.users],
                _value(meta.get("val")),
                (name, kind, _digest(buffers.stored_value(program, name))) if name else None,
                [op_ids[each] for each in marks.op_ids(node)],
                handles[meta["debug_handle"]] if meta.get("debug_handle") else None,
                [(sources[own], function) for own, function in stack],
                # Torch leaves these on a node or not, as its fake op was cached or not.
                [e for e in marks.annotations(node).items() if not e[0].startswith("_torchdynamo")],
                {key: each for key, each in meta.items() if key not in _NOT_COMPARED},
            )

        text = repr([*map(described, places), program.range_constraints])
        key = settings, hashlib.blake2b(text.encode()).digest()
        return cls(key, tuple(node.name for node in places), tuple(op_ids), tuple(handles))


def _value(value: Any) -> Any:
    strides = [nodes.shape_of(each.stride()) for each in nodes.tensors(value)]
    return nodes.value_text(value), strides


def _digest(tensor: torch.Tensor) -> Any:
    return tensor.stride(), hashlib.blake2b(bytes_of(tensor).numpy().data).digest()


@dataclass(frozen=True)
class Preprocessed:
    """What `preprocess` returned for one partition, and all that was recorded of it.

    Attributes:
        pass_info: The descriptions of its passes.
        weights: For each weight that it stored: the key, the weight's name and the ops it serves.
    """

    result: Any
    reserialise: Reserialise
    passes: tuple[PassRun, ...]
    pass_info: dict[str, PassInfo]
    sheets: tuple[Sheet, ...]
    conversions: tuple[Conversion, ...]
    nodes: tuple[DelegateNode, ...]
    weights: tuple[tuple[str, str, tuple[int, ...]], ...]

    def renumbered(self, old: Signature, signature: Signature, partition: str) -> "Preprocessed":
        """The same, for the partition with this id, whose signature has the key of `old`."""
        new_ids = dict(zip(old.op_ids, signature.op_ids, strict=True))

        def ids(each: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(map(new_ids.__getitem__, each))

        def moved(each: Any) -> Any:
            own = tuple(map(ids, each.op_ids)) if isinstance(each, Sheet) else ids(each.op_ids)
            return dataclasses.replace(each, partition=partition, op_ids=own)

        result, handles = self.result, dict(zip(old.handles, signature.handles, strict=True))
        if old.handles != signature.handles:
            result = dataclasses.replace(result, processed_bytes=self.reserialise(handles))
        renamer = _Renamer(dict(zip(old.names, signature.names, strict=True)), ids)
        return dataclasses.replace(
            self,
            result=result,
            passes=tuple(map(renamer.run, self.passes)),
            sheets=tuple(map(moved, self.sheets)),
            conversions=tuple(map(moved, self.conversions)),
            nodes=tuple(map(moved, self.nodes)),
            weights=tuple((key, name, ids(own)) for key, name, own in self.weights),
        )


class _Renamer:
    """Gives a pass history the keys and op ids that it would have had in another lowering."""

    def __init__(
        self, keys: dict[str, str], ids: Callable[[tuple[int, ...]], tuple[int, ...]]
    ) -> None:
        self._keys, self._ids, self._used = keys, ids, set(keys.values())

    def run(self, run: PassRun) -> PassRun:
        for _, line in run.added:
            self._keys[line.key] = replacements.new_key(line.key.partition("#")[0], self._used)
        keys = self._keys
        return dataclasses.replace(
            run,
            seconds=0.0,
            added=tuple((at, self._line(line)) for at, line in run.added),
            changed=tuple(map(self._line, run.changed)),
            removed=tuple(
                dataclasses.replace(each, key=keys[each.key], heir=each.heir and keys[each.heir])
                for each in run.removed
            ),
            order=run.order and tuple(map(keys.__getitem__, run.order)),
        )

    def _line(self, line: Line) -> Line:
        args = _NAME.sub(lambda found: self._keys.get(found[0], found[0]), line.args)
        key, ids = self._keys[line.key], self._ids(line.ids)
        return dataclasses.replace(line, key=key, args=args, ids=ids)


class EarlierPartitions:
    """The partitions of a model's last lowering. Older ones are let go, as they hold weights."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[Signature, Preprocessed]] = {}
        self._before: dict[Hashable, tuple[Signature, Preprocessed]] = {}

    def begin_lowering(self) -> None:
        """Let go of the partitions that the last lowering did not have."""
        if self._latest:
            self._before, self._latest = self._latest, {}

    def has(self, signature: Signature) -> bool:
        """Whether a partition like this one is still kept."""
        return signature.key in self._before

    def reused(self, signature: Signature, partition: str) -> Preprocessed | None:
        """What was made of a partition like this one, if it is still kept. It is then kept on."""
        if not self.has(signature):
            return None
        old, done = self._before[signature.key]
        self.keep(old, done)
        return done.renumbered(old, signature, partition)

    def keep(self, signature: Signature, done: Preprocessed) -> None:
        """Keep a partition for the next lowering."""
        self._latest[signature.key] = signature, done
