"""Turns the delegation tags that a partitioner set into the record's partitions and refusals."""

import dataclasses
from collections import Counter, defaultdict
from typing import Any

from torch.fx import Node

from explorer.capture.adapter import Adapters
from explorer.capture.hooks import observing
from explorer.capture.refusals import Listener
from explorer.fx import marks, nodes
from explorer.fx.programs import stored_tensors
from explorer.record.graph import Partition, Refusal
from explorer.record.run import Record


def record_tags(
    record: Record, method: str, result: Any, listener: Listener, adapters: Adapters
) -> None:
    """Add one method's partitions and refusals to the record, from its `PartitionResult`."""
    program = result.tagged_exported_program
    members: dict[str, list[Node]] = defaultdict(list)
    owned: dict[str, list[int]] = defaultdict(list)
    inherited: dict[Any, str] = {}
    left: list[tuple[int, Node]] = []
    for branch, node in nodes.walk(program.graph_module):
        tag = node.meta.get("delegation_tag")
        # Upstream lowers each branch's share of a tag as a delegate of its own.
        group = f"{branch}/{tag}" if tag in result.partition_tags else None
        if group and node.graph not in inherited:
            members[group].append(node)
        group = inherited.get(node.graph, group)
        if group:
            inherited.update((body.graph, group) for _, body in nodes.branches(node))
        if nodes.is_op(node) and not nodes.is_delegate(node):
            if (op_id := marks.op_id(node)) is None:
                continue
            if group:
                owned[group].append(op_id)
            else:
                left.append((op_id, node))

    stored = dict(stored_tensors(program))
    holders: dict[str, str] = {}
    partitions = list(record.partitions)
    counts = Counter(partition.backend for partition in partitions)
    for group, op_ids in owned.items():
        tag = group.partition("/")[2]
        spec = result.partition_tags[tag]
        backend = adapters.for_backend_class(spec.backend_id)
        backend.add_label(record)
        bytes_in, bytes_out, constant_bytes = _boundary(members[group], stored)
        partition = Partition(
            id=f"{backend.name}-{counts[backend.name]}",
            method=method,
            backend=backend.name,
            backend_class=spec.backend_id,
            tag=tag,
            op_ids=tuple(op_ids),
            input_bytes=bytes_in,
            output_bytes=bytes_out,
            constant_bytes=constant_bytes,
            precision=backend.precision(spec.compile_specs),
        )
        counts[backend.name] += 1
        partitions.append(partition)
        holders.update((stored[n][0], partition.id) for n in members[group] if n in stored)
    record.partitions = tuple(partitions)
    record.constants = tuple(
        dataclasses.replace(constant, partition=holders[constant.name])
        if constant.method == method and constant.name in holders
        else constant
        for constant in record.constants
    )
    record.refusals += tuple(_explain(record, listener, *item, program) for item in left)


def _explain(record: Record, listener: Listener, op_id: int, node: Node, program: Any) -> Refusal:
    with observing(record, "tag", f"The reason for {record.ops[op_id].op}"):
        op = record.ops[op_id]
        refusal = listener.as_part_of_a_whole(op, listener.explain(op, node, program))
        return dataclasses.replace(
            refusal, suggestion=listener.suggest(refusal, node) or refusal.suggestion
        )
    words = "; ".join(listener.words.get(node, ()))
    if words:
        return Refusal(op_id, listener.name, "reported", words=words)
    return Refusal(op_id, listener.name, "unknown", detail="the reason could not be established")


def _boundary(members: list[Node], stored: dict[Node, Any]) -> tuple[int, int, int]:
    """A partition's input, output and constant bytes, at the example's sizes."""
    inside = set(members)
    read = {source for node in members for source in node.all_input_nodes}
    # A tagged constant that several partitions use is copied into each of them.
    constants = {n for n in read | inside if n in stored and "delegation_tag" in n.meta}
    calls = (node for node in members if node.op == "call_function")
    written = [node for node in calls if any(user not in inside for user in node.users)]

    def total(group: Any) -> int:
        return sum(nodes.byte_count(node.meta.get("val")) for node in group)

    return total(read - inside - constants), total(written), total(constants)
