"""`VulkanBackend.preprocess`: its effective options, its passes, and the `VkGraph` that it builds.

Watches `parse_compile_spec`, `apply_passes`, and `VkGraphBuilder`'s `process_call_function_node`
and `build_graph`. `apply_passes` is assumed to carry nothing but the program from pass to pass.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from executorch.backends.vulkan import utils, vulkan_preprocess
from executorch.backends.vulkan.serialization import vulkan_graph_schema as schema
from executorch.backends.vulkan.serialization.vulkan_graph_builder import VkGraphBuilder
from torch.fx import Node
from torch.utils import _pytree as pytree

from explorer.capture import marks, nodes
from explorer.capture.adapter import Preprocessing
from explorer.capture.hooks import Hooks, observing
from explorer.record import units
from explorer.record.passes import Conversion, DelegateNode

_Original = Callable[..., Any]
_PREPROCESS_OPTIONS = (
    "storage_type_override", "memory_layout_override", "small_texture_limits", "force_fp16",
    "downcast_64_bit", "skip_tag_memory_metadata", "skip_memory_planning", "alias_buffer_mutations",
)  # fmt: skip
_ITEM_BYTES = {"BOOL": 1, "UINT8": 1, "INT8": 1, "FLOAT16": 2, "FLOAT64": 8, "INT64": 8}


def watch(hooks: Hooks, work: Preprocessing, defaults: dict[str, Any]) -> None:
    record, passes = work.lowering.record, work.lowering.passes
    given: dict[str, Any] = {}
    calls: list[Node] = []

    def parse(original: _Original, specs: Any) -> Any:
        options = original(specs)
        given.clear()
        given.update(options)
        return options

    def apply(original: _Original, program: Any, all_passes: list[Any]) -> Any:
        for each in all_passes:
            program = passes.run(each, original, program, [each])
        return program

    def call(original: _Original, builder: Any, node: Node) -> Any:
        result = original(builder, node)
        calls.extend([node] * (len(builder.chain) - len(calls)))
        return result

    def build(original: _Original, builder: Any) -> Any:
        calls.clear()
        graph = original(builder)
        with observing(record, "preprocess", "Vulkan's serialised graph"):
            limits = _record_options(work, given, defaults)
            _record_calls(work, builder, graph, calls)
            _record_values(work, builder, graph, limits)
        calls.clear()
        return graph

    hooks.wrap(vulkan_preprocess, "parse_compile_spec", parse)
    hooks.wrap(vulkan_preprocess, "apply_passes", apply)
    hooks.wrap(VkGraphBuilder, "process_call_function_node", call)
    hooks.wrap(VkGraphBuilder, "build_graph", build)


def _record_options(
    work: Preprocessing, given: dict[str, Any], defaults: dict[str, Any]
) -> list[int]:
    usual = (
        utils.SMALL_TEXTURE_LIMITS
        if given.get("small_texture_limits")
        else defaults["texture_limits"]
    )
    limits = {f"texture_limits_{side}": limit for side, limit in zip("xyz", usual, strict=True)}
    known = {**limits, **{name: defaults[name] for name in _PREPROCESS_OPTIONS}}
    rows: list[Any] = [
        (
            (
                name,
                str(value),
                str(known.get(name, "")),
                "compile spec" if name in given else "default",
            ),
            (),
        )
        for name, value in {**known, **given}.items()
    ]
    note = "The compile specs as the backend decoded them."
    work.add_sheet("Effective options", note, ("option", "value", "default", "from"), rows)
    return [given.get(name, limit) for name, limit in limits.items()]


def _representation(node: Node) -> str:
    specs = pytree.tree_leaves(node.meta.get("spec"))
    found = getattr(specs[0], "etvk_node_repr", None) if specs else None
    return f"{found.storage_type} {_packing(found.memory_layout)}".lower() if found else "default"


def _packing(layout: Any) -> str:
    return str(layout.name).removeprefix("TENSOR_").replace("_", " ").lower()


def _record_calls(work: Preprocessing, builder: Any, graph: Any, calls: list[Node]) -> None:
    record = work.lowering.record
    handles = builder.delegate_mapping_builder.get_delegate_mapping()
    rows: list[Any] = []
    fused: list[Any] = []
    for number, (call, node) in enumerate(zip(graph.chain, calls, strict=True)):
        own, op_ids = marks.op_ids(node), marks.served_op_ids(node)
        debug = ", ".join(map(str, handles.get(call.node_id, ())))
        rows.append(
            ((number, call.name, " ".join(f"%{a}" for a in call.args), call.node_id, debug), op_ids)
        )
        record.delegate_nodes += (DelegateNode(work.partition, call.name, op_ids),)
        size = nodes.byte_count(node.meta.get("val"))
        if "prepack" in call.name:
            text = f"{node.all_input_nodes[0].name} uploaded as {_representation(node)}"
            record.conversions += (Conversion(work.partition, "prepack", text, size, op_ids),)
        elif "clone" in call.name and _representation(node) != _representation(
            node.all_input_nodes[0]
        ):
            text = f"{_representation(node.all_input_nodes[0])} to {_representation(node)}"
            record.conversions += (Conversion(work.partition, "layout", text, size, op_ids),)
        elif len(own) > 1:
            names = [units.short_op(record.ops[op_id].op) for op_id in sorted(own)]
            quantised = sum("quantize" in name or "qparams" in name for name in names)
            fused.append(((call.name, ", ".join(names), quantised), own))
    note = "The VkGraph's chain. A device trace names a call by its node id."
    work.add_sheet(
        "Calls and debug handles", note, ("#", "call", "values", "node id", "debug handles"), rows
    )
    note = "Calls that do the work of several ops."
    work.add_sheet("Fused patterns", note, ("call", "stands for", "Q/DQ folded"), fused)


def _record_values(work: Preprocessing, builder: Any, graph: Any, limits: list[int]) -> None:
    holders: dict[int, Node] = {}
    for node, ids in builder.node_to_value_ids.items():
        for value_id in pytree.tree_leaves(ids):
            listed = graph.values[value_id].value
            for each in listed.items if isinstance(listed, schema.ValueList) else [value_id]:
                holders.setdefault(each, node)
    tensors: list[Any] = []
    others: list[Any] = []
    constants: list[Any] = []
    shared: dict[int, list[tuple[int, int, tuple[int, ...]]]] = defaultdict(list)
    for number, value in enumerate(each.value for each in graph.values):
        node = holders.get(number)
        op_ids = marks.served_op_ids(node) if node else ()
        if not isinstance(value, schema.VkTensor):
            others.append(
                (
                    (f"%{number}", type(value).__name__, ", ".join(map(str, vars(value).values()))),
                    op_ids,
                )
            )
            continue
        dims = [int(size) for size in value.dims]
        size = math.prod(dims) * _ITEM_BYTES.get(value.datatype.name, 4)
        name, kind = (
            node.name if node else "",
            units.tensor(value.datatype.name.lower(), tuple(dims)),
        )
        if value.constant_id >= 0:
            key = (builder.const_tensors[value.constant_id] or ("",))[0]
            constants.append(((f"%{number}", name, kind, size, key[:16]), op_ids))
            continue
        storage, packing = value.storage_type.name.lower(), _packing(value.memory_layout)
        tensors.append(
            (
                (f"%{number}", kind, storage, packing, *_extents(value, dims, limits), size, name),
                op_ids,
            )
        )
        if value.mem_obj_id >= 0:
            shared[value.mem_obj_id].append((number, size, op_ids))
    plan: list[Any] = [
        (
            (
                number,
                max(size for _, size, _ in users),
                " ".join(f"%{value}" for value, _, _ in users),
            ),
            marks.unique(op for _, _, ids in users for op in ids),
        )
        for number, users in sorted(shared.items())
    ]
    columns = ("value", "tensor", "storage", "packing", "extents", "% of limit", "bytes", "node")
    work.add_sheet("Tensors", f"Extents are in texels; the limits are {limits}.", columns, tensors)
    note = (
        "Tensors that share one allocation. Bytes are those of the largest, before texel padding."
    )
    work.add_sheet("Memory plan", note, ("object", "bytes", "values"), plan)
    work.add_sheet("Constants", "", ("value", "node", "tensor", "bytes", "key"), constants)
    work.add_sheet(
        "Other values", "The scalars and lists that calls take.", ("value", "kind", "holds"), others
    )


def _extents(value: Any, dims: list[int], limits: list[int]) -> tuple[str | None, float | None]:
    if "TEXTURE" not in value.storage_type.name:
        return None, None
    extents = utils.required_image_extents(dims, value.memory_layout)
    fullest = max(extent / limit for extent, limit in zip(extents, limits, strict=True))
    return " x ".join(map(str, extents)), round(100 * fullest, 1)
