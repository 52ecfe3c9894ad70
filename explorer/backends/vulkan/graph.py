"""Vulkan's `VkGraph`: recorded with its options during `preprocess`, or read from a blob.

`apply_passes` is assumed to carry nothing but the program from pass to pass.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata, resources
from typing import Any

from executorch.backends.vulkan import serialization, utils
from executorch.backends.vulkan.serialization import vulkan_graph_schema as schema
from executorch.backends.vulkan.serialization.vulkan_graph_serialize import VulkanDelegateHeader
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.backends.blobs import Blob, BlobNode, BlobTensor, ReadBytes, decompiled
from explorer.backends.vulkan import faults, rules, targets
from explorer.backends.vulkan.options import OPTIONS
from explorer.capture.adapter import Preprocessing, SheetRow
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.pass_hooks import OnPass, PassCall
from explorer.fx import marks, nodes
from explorer.record.delegates import DelegateFault
from explorer.util import units

_PREPROCESS_OPTIONS = (
    "storage_type_override", "memory_layout_override", "small_texture_limits", "force_fp16",
    "downcast_64_bit", "skip_tag_memory_metadata", "skip_memory_planning", "alias_buffer_mutations",
)  # fmt: skip
_ITEM_BYTES = {"BOOL": 1, "UINT8": 1, "INT8": 1, "FLOAT16": 2, "FLOAT64": 8, "INT64": 8}


def _item_bytes(datatype: str) -> int:
    return _ITEM_BYTES.get(datatype, 4)


def catch_passes(hooks: Hooks, on_pass: OnPass) -> None:
    """Make `apply_passes` run its passes one at a time, each through `on_pass`."""

    def apply_one_by_one(call: UpstreamCall, program: Any, passes: list[Any]) -> Any:
        for each in passes:
            apply = functools.partial(call, program=program, passes=[each])
            program = on_pass(PassCall(each, program, apply, program))
        return program

    hooks.wrap(targets.APPLY_PASSES, apply_one_by_one)


def watch(hooks: Hooks, work: Preprocessing) -> None:
    """Hook `VulkanBackend.preprocess`, to add its options, calls, tensors and blob as sheets."""
    given: dict[str, Any] = {}
    # The node that each entry of the chain was built for.
    built_for: list[Node] = []

    def parse(call: UpstreamCall) -> Any:
        options = call()
        given.clear()
        given.update(options)
        return options

    def build_call(call: UpstreamCall, node: Node) -> Any:
        result = call()
        built_for.extend([node] * (len(call.receiver.chain) - len(built_for)))
        return result

    def build_graph(call: UpstreamCall) -> Any:
        built_for.clear()
        graph = call()
        with work.observing("Vulkan's serialised graph"):
            limits = _record_options(work, given)
            _record_calls(work, call.receiver, graph, built_for)
            _record_values(work, call.receiver, graph, limits)
        with work.observing("The known faults of Vulkan's runtime"):
            work.add_faults(_faults(work, call.receiver, graph, built_for))
        built_for.clear()
        return graph

    def serialise(call: UpstreamCall) -> Any:
        blob = call()
        _record_header(work, blob)
        return blob

    hooks.wrap(targets.SERIALISE, serialise)
    hooks.wrap(targets.PARSE_SPECS, parse)
    hooks.wrap(targets.BUILD_CALL, build_call)
    hooks.wrap(targets.BUILD_GRAPH, build_graph)


@functools.cache
def _release() -> str:
    return metadata.version("executorch")


def _faults(
    work: Preprocessing, builder: Any, graph: Any, built_for: list[Node]
) -> Iterator[DelegateFault]:
    """The known faults of a graph that has just been built."""

    def plain(number: int) -> Any:
        value = graph.values[number].value
        if isinstance(value, schema.VkTensor):
            is_buffer = value.storage_type.name == "BUFFER"
            shape = tuple(map(int, value.dims))
            dtype, layout = value.datatype.name.lower(), value.memory_layout.name
            return rules.Tensor(dtype, shape, is_buffer, value.constant_id >= 0, layout)
        if isinstance(value, schema.ValueList):
            return list(map(plain, value.items))
        return next(iter(vars(value).values()), None)

    for call, node in zip(graph.chain, built_for, strict=True):
        if faults.has_rules(call.name):
            arguments = list(map(plain, call.args))
            found = faults.of_call((call.name, arguments, marks.served_op_ids(node)), _release())
            yield from (_folded_if_it_can_be(work, each, node) for each in found)
    signature = builder.program.graph_signature
    passed = len(signature.user_inputs) + len(signature.user_outputs)
    declared = len(graph.input_ids) + len(graph.output_ids)
    if declared > passed:
        writers = (node for node in built_for if node.name in signature.buffers_to_mutate)
        op_ids = marks.unique(op_id for node in writers for op_id in marks.served_op_ids(node))
        yield faults.fault(rules.MUTATED_BUFFER, "", op_ids, _release())
    elif declared < passed:
        # The ops that the passes removed are the ones that the lost argument belonged to.
        kept = {op_id for node in built_for for op_id in marks.op_ids(node)}
        held = next(each.op_ids for each in work.record.partitions if each.id == work.partition)
        removed = [work.record.ops[op_id] for op_id in held if op_id not in kept]
        for op in removed:
            yield faults.fault(rules.LOST_ARGUMENT, op.op, (op.id,), _release())
        if not removed:
            yield faults.fault(rules.LOST_ARGUMENT, "", held, _release())


def _folded_if_it_can_be(work: Preprocessing, fault: DelegateFault, node: Node) -> DelegateFault:
    """The fault, with `fold_constants` as its fix if it is of a weight that no input affects."""
    if fault.rule != rules.COMPUTED_WEIGHT.name:
        return fault
    computed = [each for each in node.all_input_nodes[1:] if each.op == "call_function"]
    ops = [work.record.ops[op_id] for each in computed for op_id in marks.served_op_ids(each)]
    if not ops or not all(op.is_constant_work for op in ops):
        return fault
    return dataclasses.replace(fault, suggestion=rules.FOLD_THE_WEIGHT)


def _record_options(work: Preprocessing, given: dict[str, Any]) -> list[int]:
    """Add the sheet of options. Returns the texture limits in force."""
    defaults = {option.name: option.default for option in OPTIONS}
    no_effect = {option.name: option.no_effect for option in OPTIONS}
    usual = defaults["texture_limits"]
    if given.get("small_texture_limits"):
        usual = utils.SMALL_TEXTURE_LIMITS
    limits = {f"texture_limits_{side}": limit for side, limit in zip("xyz", usual, strict=True)}
    known = {**limits, **{name: defaults[name] for name in _PREPROCESS_OPTIONS}}
    rows: list[SheetRow] = []
    for name, value in {**known, **given}.items():
        source = "compile spec" if name in given else "default"
        effect = f"none: {no_effect[name]}" if no_effect.get(name) else None
        rows.append(((name, str(value), str(known.get(name, "")), source, effect), ()))
    note = "The compile specs as the backend decoded them."
    columns = ("option", "value", "default", "from", "effect on the lowering")
    work.add_sheet("Effective options", note, columns, rows)
    return [given.get(name, limit) for name, limit in limits.items()]


def _representation(node: Node) -> str:
    specs = pytree.tree_leaves(node.meta.get("spec"))
    found = getattr(specs[0], "etvk_node_repr", None) if specs else None
    return f"{found.storage_type} {_packing(found.memory_layout)}".lower() if found else "default"


def _packing(layout: Any) -> str:
    return str(layout.name).removeprefix("TENSOR_").replace("_", " ").lower()


def _record_calls(work: Preprocessing, builder: Any, graph: Any, built_for: list[Node]) -> None:
    handles = builder.delegate_mapping_builder.get_delegate_mapping()
    calls = list(zip(graph.chain, built_for, strict=True))
    rows: list[SheetRow] = []
    fused: list[SheetRow] = []
    for number, (call, node) in enumerate(calls):
        own, op_ids = marks.op_ids(node), marks.served_op_ids(node)
        values = " ".join(f"%{value}" for value in call.args)
        debug = ", ".join(map(str, handles.get(call.node_id, ())))
        rows.append(((number, call.name, values, call.node_id, debug), op_ids))
        if not _record_conversion(work, call.name, node) and len(own) > 1:
            ops = [work.record.ops[op_id] for op_id in sorted(own)]
            names = ", ".join(units.short_op(op.op) for op in ops)
            folded = sum(op.quantisation not in (None, "fused") for op in ops)
            fused.append(((call.name, names, folded), own))
    work.add_nodes((call.name, marks.served_op_ids(node)) for call, node in calls)
    note = "The VkGraph's chain. A device trace names a call by its node id."
    columns = ("#", "call", "values", "node id", "debug handles")
    work.add_sheet("Calls and debug handles", note, columns, rows)
    note = "Calls that do the work of several ops."
    work.add_sheet("Fused patterns", note, ("call", "stands for", "Q/DQ folded"), fused)


def _record_conversion(work: Preprocessing, name: str, node: Node) -> bool:
    """Note the call if it is an upload or a change of representation, and say whether it was."""
    size, op_ids = nodes.byte_count(node.meta.get("val")), marks.served_op_ids(node)
    after = _representation(node)
    if "prepack" in name:
        constant = node.all_input_nodes[0].name
        work.add_conversion("prepack", f"{constant} uploaded as {after}", size, op_ids)
        return True
    if "clone" in name and (before := _representation(node.all_input_nodes[0])) != after:
        work.add_conversion("layout", f"{before} to {after}", size, op_ids)
        return True
    return False


def _holders(builder: Any, graph: Any) -> dict[int, Node]:
    """The node that each value belongs to."""
    holders: dict[int, Node] = {}
    for node, ids in builder.node_to_value_ids.items():
        for value_id in pytree.tree_leaves(ids):
            value = graph.values[value_id].value
            members = value.items if isinstance(value, schema.ValueList) else [value_id]
            for each in members:
                holders.setdefault(each, node)
    return holders


def _record_values(work: Preprocessing, builder: Any, graph: Any, limits: list[int]) -> None:
    holders = _holders(builder, graph)
    tensors: list[SheetRow] = []
    others: list[SheetRow] = []
    constants: list[SheetRow] = []
    sharers: dict[int, list[tuple[str, int, tuple[int, ...]]]] = defaultdict(list)
    for number, value in enumerate(each.value for each in graph.values):
        label, node = f"%{number}", holders.get(number)
        name, op_ids = (node.name, marks.served_op_ids(node)) if node else ("", ())
        if not isinstance(value, schema.VkTensor):
            holds = ", ".join(map(str, vars(value).values()))
            others.append(((label, type(value).__name__, holds), op_ids))
            continue
        dims = [int(size) for size in value.dims]
        size = math.prod(dims) * _item_bytes(value.datatype.name)
        tensor = units.tensor(value.datatype.name.lower(), tuple(dims))
        if value.constant_id >= 0:
            key = (builder.const_tensors[value.constant_id] or ("",))[0]
            constants.append(((label, name, tensor, size, key[:16]), op_ids))
            continue
        storage, packing = value.storage_type.name.lower(), _packing(value.memory_layout)
        extents, fullness = _extents(value, dims, limits)
        cells = (label, tensor, storage, packing, extents, fullness, size, name)
        tensors.append(((*cells, _staging(number, value, graph)), op_ids))
        if value.mem_obj_id >= 0:
            sharers[value.mem_obj_id].append((label, size, op_ids))
    columns = ("value", "tensor", "storage", "packing", "extents", "% of limit", "bytes", "node")
    note = f"Extents are in texels; the limits are {limits}."
    work.add_sheet("Tensors", note, (*columns, "staged"), tensors)
    _record_memory_plan(work, sharers)
    work.add_sheet("Constants", "", ("value", "node", "tensor", "bytes", "key"), constants)
    note = "The scalars and lists that calls take."
    work.add_sheet("Other values", note, ("value", "kind", "holds"), others)


def _staging(number: int, tensor: Any, graph: Any) -> str | None:
    """Which input or output a tensor is, and the dtype in which it is copied; else None."""
    ends = {"input": graph.input_ids, "output": graph.output_ids}
    roles = [f"{role} {ids.index(number)}" for role, ids in ends.items() if number in ids]
    is_unset = tensor.staging_datatype == schema.VkDataType.UNSET
    dtype = tensor.datatype if is_unset else tensor.staging_datatype
    return f"{', '.join(roles)} as {dtype.name.lower()}" if roles else None


def _record_header(work: Preprocessing, blob: bytes) -> None:
    header = VulkanDelegateHeader.from_bytes(blob[: VulkanDelegateHeader.EXPECTED_LENGTH])
    rows: list[SheetRow] = [
        (("header", 0, header.EXPECTED_LENGTH), ()),
        (("graph", header.flatbuffer_offset, header.flatbuffer_size), ()),
        (("inline constants", header.bytes_offset, header.bytes_size), ()),
    ]
    note = "The delegate's blob, as its header divides it. Weights are in the named data."
    work.add_sheet("Blob", note, ("part", "offset", "bytes"), rows)


def _record_memory_plan(
    work: Preprocessing, sharers: dict[int, list[tuple[str, int, tuple[int, ...]]]]
) -> None:
    """Add the sheet of allocations. `sharers` has the label, bytes and ops of their tensors."""
    rows: list[SheetRow] = []
    for allocation, tensors in sorted(sharers.items()):
        labels, sizes, served = zip(*tensors, strict=True)
        op_ids = marks.unique(op_id for ids in served for op_id in ids)
        rows.append(((allocation, max(sizes), " ".join(labels)), op_ids))
    note = (
        "Tensors that share one allocation. Bytes are those of the largest, before texel padding."
    )
    work.add_sheet("Memory plan", note, ("object", "bytes", "values"), rows)


def _extents(value: Any, dims: list[int], limits: list[int]) -> tuple[str | None, float | None]:
    if "TEXTURE" not in value.storage_type.name:
        return None, None
    extents = utils.required_image_extents(dims, value.memory_layout)
    fullest = max(extent / limit for extent, limit in zip(extents, limits, strict=True))
    return " x ".join(map(str, extents)), round(100 * fullest, 1)


def read_blob(read: ReadBytes) -> Blob:
    """The graph in a Vulkan delegate's blob.

    Upstream's `flatbuffer_to_vk_graph` cannot read a graph that holds an infinity.
    """
    header = VulkanDelegateHeader.from_bytes(read(0, VulkanDelegateHeader.EXPECTED_LENGTH))
    fbs = (resources.files(serialization) / "schema.fbs").read_bytes()
    graph = decompiled(fbs, read(header.flatbuffer_offset, header.flatbuffer_size))
    values, outputs = graph["values"], graph.get("output_ids", [])
    arguments = {value: at for at, value in enumerate(graph.get("input_ids", []))}
    arguments |= {value: at - len(outputs) for at, value in enumerate(outputs)}
    tensors = {
        at: _tensor(each["value"], graph.get("constants", []), arguments.get(at))
        for at, each in enumerate(values)
        if each["value_type"] == "VkTensor"
    }

    def among(ids: list[int]) -> tuple[int, ...]:
        is_list = {each: values[each]["value_type"] == "ValueList" for each in ids}
        members = (values[each]["value"]["items"] if is_list[each] else [each] for each in ids)
        return tuple(each for own in members for each in own if each in tensors)

    calls = ((call["name"], call["args"]) for call in graph.get("chain", []))
    nodes = [BlobNode(name, name, among(args[:-1]), among(args[-1:])) for name, args in calls]
    return Blob(nodes, tensors, functools.partial(_faults_of_blob, graph))


def _faults_of_blob(graph: dict[str, Any], passed: int) -> list[DelegateFault]:
    """The known faults of a graph that was read, whose call has `passed` arguments.

    A file does not say which release wrote it, so it is taken to be the installed one.
    """

    def plain(number: int) -> Any:
        kind, value = (graph["values"][number][key] for key in ("value_type", "value"))
        if kind == "VkTensor":
            is_buffer, shape = value.get("storage_type") == "BUFFER", tuple(value.get("dims", ()))
            dtype, layout = value["datatype"].lower(), value.get("memory_layout", "")
            return rules.Tensor(dtype, shape, is_buffer, value["constant_id"] >= 0, layout)
        if kind.endswith("List"):
            items = value.get("items", [])
            return list(map(plain, items)) if kind == "ValueList" else items
        return next(iter(value.values()), None)

    found: list[DelegateFault] = []
    for at, call in enumerate(graph.get("chain", [])):
        if faults.has_rules(call["name"]):
            found += faults.of_call(
                (call["name"], list(map(plain, call["args"])), (at,)), _release()
            )
    declared = len(graph.get("input_ids", [])) + len(graph.get("output_ids", []))
    if declared != passed:
        rule = rules.MUTATED_BUFFER if declared > passed else rules.LOST_ARGUMENT
        found.append(faults.fault(rule, "", (), _release()))
    return found


def _tensor(value: dict[str, Any], constants: list[Any], argument: int | None) -> BlobTensor:
    dtype, shape, constant = value["datatype"], tuple(value.get("dims", ())), value["constant_id"]
    return BlobTensor(
        dtype=dtype.lower(),
        shape=shape,
        bytes=math.prod(shape) * _item_bytes(dtype),
        key=constants[constant].get("named_key", "") if constant >= 0 else None,
        argument=argument,
        is_quantized=constant >= 0 and dtype in ("INT8", "UINT8"),
    )
