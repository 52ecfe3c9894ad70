"""`llm_attention`: gives a static cache ExecuTorch's own attention and cache ops."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node, map_arg
from torch.utils import _pytree as pytree

from explorer.fx.llm_ops import causal_attention
from explorer.fx.programs import Programs
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import LLM_KERNELS, Recipe
from explorer.record.run import Record


def name_of(node: Any) -> str:
    """The name of the op that a node calls, such as `index_copy_`."""
    return getattr(getattr(node, "target", None), "_opname", "")


def sizes_of(node: Node) -> list[int]:
    """A tensor's shape on the example."""
    return [getattr(getattr(size, "node", None), "hint", size) for size in node.meta["val"].shape]


def buffer_behind(node: Any) -> Any:
    """The node of which this is a view, a copy, a repetition, or the result of a write to it."""
    copies = ("clone", "repeat_interleave", "repeat", "index_copy_", "index_put_", "copy_")
    while getattr(node.target, "is_view", False) or name_of(node) in copies:
        node = node.args[0]
    return node


def cache_write(node: Any) -> Any:
    """The axis, the position or positions, and the values, of a write along a buffer's axis."""
    if name_of(node) == "index_copy_":
        whole, axis, position, values = node.args
    elif (
        name_of(node) == "index_put_" and len(node.args) == 3 and sum(map(bool, node.args[1])) == 1
    ):
        whole, values = node.args[0], node.args[2]
        axis, position = next(pair for pair in enumerate(node.args[1]) if pair[1])
    elif name_of(node) == "copy_" and name_of(node.args[0]) in ("slice", "narrow", "select"):
        whole, axis, position = [*node.args[0].args, None, None][:3]
        values = node.args[1]
    else:
        return None
    shape = sizes_of(whole)
    if not isinstance(position, Node) or shape != sizes_of(buffer_behind(whole)):
        return None
    return axis % len(shape), position, values


def attention_in(node: Any) -> Any:
    """The query, keys, values and scale of the attention that ends at this node, if one does."""
    if name_of(node) == "scaled_dot_product_attention":
        return *node.args[:3], node.kwargs.get("scale")
    if name_of(node) not in ("matmul", "bmm"):
        return None
    scores, scale = node.args[0], 1.0
    while name_of(scores) not in ("matmul", "bmm"):
        name = name_of(scores).rstrip("_")
        if name in ("mul", "div") and isinstance(factor := scores.args[1], int | float):
            scale = scale * factor if name == "mul" else scale / factor
        elif name not in ("softmax", "add", "masked_fill", "where", "to", "type_as", "dropout"):
            return None
        scores = max(scores.all_input_nodes, key=is_scores)
    return *scores.args, node.args[1], scale


def is_scores(node: Node) -> bool:
    """Whether a value comes from a matrix product, within a few ops."""
    near = [node]
    for _ in range(8):
        if any(name_of(each) in ("matmul", "bmm") for each in near):
            return True
        near = [source for each in near for source in each.all_input_nodes]
    return False


def value_of(node: Any, known: dict[Node, Any]) -> Any:
    """Compute a node from the `known` ones. Raises `TypeError` if it needs another input."""
    if node not in known:
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: value_of(each, known))
        first = [args[0].clone()] if name_of(node).endswith("_") else args[:1]
        known[node] = node.target(*first, *args[1:], **kwargs)
    return known[node]


def is_causal(program: ExportedProgram, attention: Node, writes: list[Node]) -> bool:
    """Whether an attention sees just the positions up to its own, early and late in the cache."""
    query, _, _, scale = attention_in(attention)
    specs, inputs = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    stored, given = (
        {**program.state_dict, **program.constants},
        iter(pytree.tree_leaves(program.example_inputs)),
    )
    example = {
        n: stored[s.target] if s.target else next(given) for n, s in zip(inputs, specs, strict=True)
    }
    fixed = {n: example[n] for n, s in zip(inputs, specs, strict=True) if s.target}
    for size in program.graph.find_nodes(op="call_function", target=torch.ops.aten.sym_size.int):
        fixed[size] = sizes_of(size.args[0])[size.args[1]]
    (axis, position, _), shape = cache_write(writes[0]), sizes_of(buffer_behind(writes[0]))
    sources, waiting = set(), [position]
    while waiting:
        sources.add(node := waiting.pop())
        waiting += [
            each
            for each in node.all_input_nodes
            if name_of(each) != "sym_size" and each not in sources
        ]
    written_to = {buffer_behind(n.args[0]) for n in program.graph.nodes if name_of(n).endswith("_")}
    counters = [
        each for each in sources & example.keys() if each not in fixed or each in written_to
    ]
    count, rows = sizes_of(query)[-2], torch.Size(shape[:axis]).numel()
    first = int(torch.as_tensor(value_of(position, example | fixed)).min())
    for start in (0, (shape[axis] - count) // 2, shape[axis] - count):
        known = fixed | {query: torch.randn(sizes_of(query))}
        known |= {each: example[each] + start - first for each in counters}
        for write in writes:
            known[write] = known[buffer_behind(write)] = torch.randn(shape)
            written = torch.as_tensor(value_of(cache_write(write)[1], known)).flatten().tolist()
            if written not in ([start], list(range(start, start + count))):
                return False
        keys, values = (known[each].view(rows, shape[axis], -1, shape[-1]) for each in writes)
        by_row = known[query].view(rows, -1, count, shape[-1]).transpose(1, 2)
        expected = causal_attention(by_row, keys, values, start, scale).transpose(1, 2)
        if not torch.allclose(value_of(attention, known).flatten(), expected.flatten(), atol=1e-4):
            return False
    return True


def cached_attentions(program: ExportedProgram) -> Iterator[tuple[Node, list[Node]]]:
    """Each causal attention over a static float32 cache, with the writes of its keys and values."""
    writes: dict[Node, list[Node]] = {}
    for node in program.graph.nodes:
        if name_of(node).endswith("_") and node.all_input_nodes:
            writes.setdefault(buffer_behind(node.args[0]), []).append(node)
    for node in program.graph.nodes:
        caches = [buffer_behind(each) for each in (attention_in(node) or ())[1:3]]
        own = [each for cache in caches for each in writes.get(cache, ())]
        is_cache = (e.name in program.graph_signature.inputs_to_buffers for e in caches)
        if not (len(own) == 2 and all(is_cache) and all(cache_write(e) and e < node for e in own)):
            continue
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                fits = node.meta["val"].dtype == torch.float32 and is_causal(program, node, own)
        except (TypeError, RuntimeError, IndexError):
            continue
        if fits:
            yield node, own


def use_llm_attention(program: ExportedProgram) -> ExportedProgram:
    """Replace each of `cached_attentions` with `update_cache` and `custom_sdpa`.

    A cache keeps its bytes. The axes before its positions become the ops' batch.
    """
    aten, llama, graph = torch.ops.aten, torch.ops.llama, program.graph
    call, starts = graph.call_function, {}
    if not (found := list(cached_attentions(program))):
        return program
    for attention, writes in found:
        caches = [buffer_behind(each) for each in writes]
        for cache, write in zip(caches, writes, strict=True):
            if cache not in starts:
                starts[cache] = update_in_place(program, cache, write)
        query, _, _, scale = attention_in(attention)
        rows, _, _, size = cache.meta["val"].shape
        heads = torch.Size(sizes_of(query)[:-2]).numel() // rows
        with graph.inserting_before(attention):
            by_row = call(
                aten.transpose.int,
                (call(aten.reshape.default, (query, [rows, heads, -1, size])), 1, 2),
            )
            arguments = (
                call(aten.contiguous.default, (by_row,)),
                *caches,
                starts[cache],
                None,
                0.0,
                True,
                scale,
            )
            result = call(aten.transpose.int, (call(llama.custom_sdpa.default, arguments), 1, 2))
            result = call(
                aten.reshape_as.default, (call(aten.contiguous.default, (result,)), query)
            )
        for node in graph.nodes:
            if not node.meta:
                node.meta = {key: each for key, each in attention.meta.items() if key != "val"}
        attention.replace_all_uses_with(result)
    program.graph_module.recompile()
    # Tracing again works out the new calls' shapes, and drops the mask.
    traced: ExportedProgram = program.run_decompositions({})
    return traced


def update_in_place(program: ExportedProgram, cache: Node, write: Any) -> Any:
    """Reshape a cache, and replace its write with `update_cache`. Returns the first position."""
    aten, graph, call = torch.ops.aten, program.graph, program.graph.call_function
    (axis, position, values), shape = cache_write(write), sizes_of(cache)
    rows, heads = (torch.Size(part).numel() for part in (shape[:axis], shape[axis + 1 : -1]))
    with graph.inserting_before(next(each for each in graph.nodes if each.op != "placeholder")):
        as_it_was = call(aten.view.default, (cache, shape))
    cache.replace_all_uses_with(as_it_was, lambda user: user is not as_it_was)
    with graph.inserting_before(write):
        if isinstance(position.meta["val"], torch.Tensor):
            first = call(aten.select.int, (call(aten.flatten.using_ints, (position,)), 0, 0))
            position = call(aten.item.default, (first,))
        values = call(aten.reshape.default, (values, [rows, -1, heads, shape[-1]]))
        call(
            torch.ops.llama.update_cache.default,
            (call(aten.contiguous.default, (values,)), cache, position),
        )
    for node in graph.nodes:
        if not node.meta:
            node.meta = {key: each for key, each in write.meta.items() if key != "val"}
    write.replace_all_uses_with(write.args[0])
    graph.erase_node(write)
    name, layout = (
        program.graph_signature.inputs_to_buffers[cache.name],
        (rows, -1, heads, shape[-1]),
    )
    held = program.state_dict if name in program.state_dict else program.constants
    held[name] = held[name].view(layout)
    cache.meta["val"] = cache.meta["val"].fake_mode.from_tensor(
        held[name].detach().clone(), static_shapes=True
    )
    return position


class LlmAttention(Fix):
    """Runs `use_llm_attention` on the exported graph, before any other rewrite."""

    name = "llm_attention"
    # The model may take positions that are negative, or that do not follow one another.
    exact = False
    changes = ("exported graph",)

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        has_cache = any(each.updates for each in record.constants)
        if has_cache and all(
            each.suits_llm_ops or each.name == "portable" for each in recipe.backends
        ):
            yield cls()

    def applies_to(self, programs: Programs) -> bool:
        return any(next(cached_attentions(each), None) for each in programs.values())

    def apply(self, recipe: Recipe) -> Recipe:
        rewrites, modules = (use_llm_attention, *recipe.rewrites), (*recipe.modules, *LLM_KERNELS)
        return dataclasses.replace(recipe, rewrites=rewrites, modules=modules)
