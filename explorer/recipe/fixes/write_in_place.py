"""`write_in_place`: updates a part of a cache in place, with no copy of the whole."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from executorch.exir.tensor import dim_order_from_stride
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from explorer.backends.calls import Call
from explorer.fx import marks
from explorer.fx.nodes import is_op
from explorer.recipe.fixes.fix import Fix, Rewrite, readers
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


def has_one_vector(put: Node) -> bool:
    """Whether an `index_put` replaces rows along one axis of a tensor of fixed size."""
    args: Any = put.args
    _, indices, values, *accumulate = args
    given = [each.meta["val"] for each in indices if each is not None]
    if any(accumulate) or put.kwargs.get("accumulate") or len(given) != 1:
        return False
    is_vector = given[0].dim() <= 1 and given[0].dtype in (torch.int64, torch.int32)
    is_fixed = all(isinstance(size, int) for size in put.meta["val"].shape)
    return is_vector and is_fixed and values.meta["val"].dtype == put.meta["val"].dtype


def overwrites_nothing_needed(update: Node, whole: Node) -> bool:
    """Whether all else that reads the old values, through any view, runs before this update."""
    write_back = (torch.ops.aten.copy_.default, whole)
    reading = [each for each in readers(whole) if (each.target, each.args[0]) != write_back]
    reading.remove(update)
    is_read_once = pytree.tree_leaves(update.args).count(whole) == 1
    return is_read_once and all(each is not update and each < update for each in reading)


class UpdatesForInPlace(Rewrite):
    """Rewrites each buffer update as an `index_put` that ExecuTorch's in-place kernel takes.

    The kernel needs a single vector of indices, and values of the full shape.
    """

    def fits(self, node: Node) -> bool:
        aten = exir_ops.edge.aten
        if node.target == aten.index_put.default:
            return has_one_vector(node)
        if node.target == aten.where.self:
            return self._one_position(node) is not None
        if node.target != aten.slice_scatter.default:
            return False
        args: Any = node.args
        whole, part, start = args[0], args[1], args[3] if len(args) > 3 else 0
        same_dtype = part.meta["val"].dtype == node.meta["val"].dtype
        is_non_negative = not isinstance(start, Node) or statically_known_true(
            start.meta["val"] >= 0
        )
        return self._is_state(whole) and same_dtype and is_non_negative and self._is_fixed(node)

    def _is_state(self, whole: Node) -> bool:
        """Whether `whole` is a graph input or an earlier update, rewritten or not."""
        is_put = whole.target == exir_ops.edge.aten.index_put.default
        return whole.op == "placeholder" or is_put or self.fits(whole)

    def _one_position(self, node: Node) -> tuple[int, int, Node] | None:
        """The axis, position and values of a `select_scatter`, which decomposes to a `where`."""
        aten = exir_ops.edge.aten
        args: Any = node.args
        mask, spread, whole = args
        if (mask.target, spread.target) != (aten.eq.Scalar, aten.expand_copy.default):
            return None
        (grid, position), values = mask.args, spread.args[0]
        if (grid.target, values.target) != (aten.view_copy.default, aten.unsqueeze_copy.default):
            return None
        if not all(map(self._is_fixed, (node, grid, values, whole))):
            return None
        counting, shape = grid.args[0], list(node.meta["val"].shape)
        axis = values.args[1] % len(shape)
        lengths = [size if at == axis else 1 for at, size in enumerate(shape)]
        is_exact = (
            (counting.target, counting.args) == (aten.arange.start_step, (0, shape[axis]))
            and isinstance(position, int)
            and 0 <= position < shape[axis]
            and list(grid.meta["val"].shape) == lengths
            and list(values.meta["val"].shape) == [*shape[:axis], 1, *shape[axis + 1 :]]
            and list(whole.meta["val"].shape) == shape
            and values.meta["val"].dtype == whole.meta["val"].dtype
        )
        return (axis, position, values) if is_exact and self._is_state(whole) else None

    def _is_fixed(self, node: Node) -> bool:
        return all(isinstance(size, int) for size in node.meta["val"].shape)

    def replacement(self, node: Node) -> Node:
        aten, shape = exir_ops.edge.aten, list(node.meta["val"].shape)
        args: Any = node.args
        whole = args[0]
        if node.target == aten.where.self and (found := self._one_position(node)):
            whole, (axis, position, values) = args[2], found
            index = self.add(node, aten.arange.start_step, position, position + 1)
        elif node.target == aten.index_put.default:
            axis, index = next(pair for pair in enumerate(args[1]) if pair[1] is not None)
            values = self._in_full(node, args[2], index, axis)
            if index.meta["val"].dim() == 0:
                index = self.add(node, aten.unsqueeze_copy.default, index, 0)
        else:
            given = dict(zip(("axis", "start", "end", "step"), args[2:], strict=False))
            values, axis = args[1], given.get("axis", 0) % len(shape)
            start, step = given.get("start"), given.get("step", 1)
            count = self._size(node, values, axis)
            if not isinstance(start, Node):
                start = slice(start, None).indices(shape[axis])[0]
            index = self.add(node, aten.arange.start_step, 0, count)
            index = self.add(node, aten.mul.Scalar, index, step) if step != 1 else index
            index = self.add(node, aten.add.Scalar, index, start)
        return self.add(node, aten.index_put.default, whole, [*[None] * axis, index], values)

    def _size(self, node: Node, tensor: Node, axis: int) -> Any:
        size = tensor.meta["val"].shape[axis]
        return (
            size
            if isinstance(size, int)
            else self.add(node, torch.ops.aten.sym_size.int, tensor, axis)
        )

    def _in_full(self, node: Node, values: Node, index: Node, axis: int) -> Node:
        """Expand `values` to the full shape, since the in-place kernel does not broadcast."""
        aten, shape = exir_ops.edge.aten, list(node.meta["val"].shape)
        given, counted = values.meta["val"], index.meta["val"]
        shape[axis : axis + 1] = counted.shape
        if given.dim() != len(shape) or not statically_known_true(sym_eq(list(given.shape), shape)):
            if counted.dim():
                shape[axis] = self._size(node, index, 0)
            # Expanding can only add axes.
            for _ in range(given.dim() - len(shape)):
                values = self.add(node, aten.squeeze_copy.dims, values, [0])
            values = self.add(node, aten.expand_copy.default, values, shape)
        return (
            values if counted.dim() else self.add(node, aten.unsqueeze_copy.default, values, axis)
        )


class PutsInPlace(Rewrite):
    """Replaces a write-back, and the `index_put`s that lead to it, with writes to the buffer.

    This pass runs in `to_executorch`, where the order of the calls is final. ExecuTorch's
    `run_reinplace_pass` is not used, since it takes every `index_put`, even one that the kernel
    refuses or whose old values are returned or read through a view.
    """

    def fits(self, node: Node) -> bool:
        return node.target == torch.ops.aten.copy_.default and bool(self._puts(node))

    def replacement(self, node: Node) -> Node:
        puts = self._puts(node)
        for put in puts:
            args: Any = put.args
            whole, indices, values = args[:3]
            with put.graph.inserting_before(put):
                indices = [
                    index and self._non_negative(put, index, size)
                    for index, size in zip(indices, put.meta["val"].shape, strict=False)
                ]
            put.target = exir_ops.edge.aten.index_put_.default
            put.args, put.kwargs = (whole, indices, values), {}
            # View the buffer itself: a view of the in-place result would be planned into memory
            # that nothing writes to.
            for view in list(put.users):
                if view.target == exir_ops.edge.aten.view_copy.default:
                    view.replace_input_with(put, node.all_input_nodes[0])
        return puts[0]

    def _puts(self, write_back: Node) -> list[Node]:
        """The updates from the last to the first; none unless all can be made in place."""
        args: Any = write_back.args
        buffer, value = args[:2]
        # What is returned must not change with the next write.
        if any(user.op == "output" for user in value.users):
            return []
        puts = []
        while self._suits_the_kernel(value) and overwrites_nothing_needed(value, value.args[0]):
            puts.append(value)
            value = value.args[0]
        return puts if value is buffer else []

    def _suits_the_kernel(self, node: Node) -> bool:
        if node.target != exir_ops.edge.aten.index_put.default or not has_one_vector(node):
            return False
        args: Any = node.args
        axis, index = next(pair for pair in enumerate(args[1]) if pair[1] is not None)
        whole, values, shape = (
            args[0].meta["val"],
            args[2].meta["val"],
            list(node.meta["val"].shape),
        )
        shape[axis : axis + 1] = index.meta["val"].shape
        is_full = values.dim() == whole.dim() == len(shape)
        return (
            is_full
            and statically_known_true(sym_eq(list(values.shape), shape))
            and all(
                list(dim_order_from_stride(each.stride())) == list(range(each.dim()))
                for each in (whole, values)
            )
        )

    def _non_negative(self, put: Node, index: Node, size: int) -> Node:
        """Wrap negative indices, which the kernel refuses. An index out of range stays so."""
        aten = exir_ops.edge.aten
        if self._is_never_negative(index):
            return index
        is_negative = self.add(put, aten.lt.Scalar, index, 0)
        wrapped = self.add(put, aten.add.Scalar, index, size)
        return self.add(put, aten.where.self, is_negative, wrapped, index)

    def _is_never_negative(self, value: Any) -> bool:
        """Whether an index is built only from ranges and numbers from zero up, as a slice's is."""
        aten = exir_ops.edge.aten
        made = value.meta["val"] if isinstance(value, Node) else value
        if not isinstance(made, torch.Tensor):
            return statically_known_true(made >= 0)
        counts = value.target in (aten.arange.start_step, aten.add.Scalar, aten.mul.Scalar)
        return (
            counts and "alpha" not in value.kwargs and all(map(self._is_never_negative, value.args))
        )


class WriteInPlace(Fix):
    """Runs `UpdatesForInPlace` on the edge graph, and `PutsInPlace` in `to_executorch`."""

    name = "write_in_place"
    exact = True
    changes = ("edge graph", "emit")
    advice = "The fix writes only the new part, in place."

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        yield cls()

    def works_on(self, record: Record) -> set[int]:
        updates = {op_id for each in record.constants for op_id in each.updates}
        return updates & super().works_on(record)

    def fits(self, node: Node, record: Record) -> bool:
        """Whether every update of the buffer that this op updates can be made in place."""
        own = next(each.updates for each in record.constants if marks.op_id(node) in each.updates)
        updates = [each for each in node.graph.nodes if is_op(each) and marks.op_id(each) in own]
        is_returned = pytree.tree_leaves(node.graph.output_node().args).count(updates[-1]) > 1
        return not is_returned and all(map(self._can_be_in_place, updates))

    def _can_be_in_place(self, update: Node) -> bool:
        is_choice = update.target == exir_ops.edge.aten.where.self
        whole = update.all_input_nodes[-1 if is_choice else 0]
        return UpdatesForInPlace().fits(update) and overwrites_nothing_needed(update, whole)

    def apply(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(
            recipe,
            extra_passes=(*recipe.extra_passes, Call(UpdatesForInPlace, pasted=True)),
            emit_passes=(*recipe.emit_passes, Call(PutsInPlace, pasted=True)),
        )
