"""`conv1d_as_product`: a 1-D convolution as one matrix product over shifted copies of its input."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import Node

from explorer.backends.calls import Call
from explorer.recipe.fixes.fix import Fix, Rewrite, RewriteFix
from explorer.recipe.fixes.fold_constants import FoldConstantsFix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


class CancelTransposes(Rewrite):
    """Removes a pair of transposes that has only elementwise ops in between.

    ExecuTorch's `RemovePermutesAroundElementwiseOps` is not used, since it reshapes an operand of
    lower rank where it should transpose it.
    """

    def fits(self, node: Node) -> bool:
        if not self._is_transpose(node) or any(user.op == "output" for user in node.users):
            return False
        return self._is_transposed(node.all_input_nodes[0])

    def replacement(self, node: Node) -> Node:
        return self._untransposed(node.all_input_nodes[0])

    def _is_transpose(self, node: Node) -> bool:
        is_permute = node.target == exir_ops.edge.aten.permute_copy.default
        return bool(is_permute and node.args[1] == [0, 2, 1])

    def _is_transposed(self, node: Node) -> bool:
        """Whether `node` is a transposed matrix product, or an elementwise op on only such."""
        if self._is_transpose(node):
            view = node.all_input_nodes[0]
            if view.target != exir_ops.edge.aten.view_copy.default:
                return False
            aten = exir_ops.edge.aten
            return view.all_input_nodes[0].target in (aten.mm.default, aten.addmm.default)
        is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not is_elementwise or len(node.users) > 1 or node.kwargs.get("memory_format"):
            return False
        operands = [each for each in node.all_input_nodes if not self._is_scalar(each)]
        return bool(operands) and all(map(self._is_transposed, operands))

    def _is_scalar(self, node: Node) -> bool:
        shape = getattr(node.meta["val"], "shape", ())
        return all(isinstance(size, int) and size == 1 for size in shape)

    def _untransposed(self, node: Node) -> Node:
        if self._is_transpose(node):
            return node.all_input_nodes[0]
        given = {
            e: e if self._is_scalar(e) else self._untransposed(e) for e in node.all_input_nodes
        }
        return node.graph.node_copy(node, given.__getitem__)


class Conv1dAsProduct(Rewrite):
    """Replaces a plain float32 1-D convolution of fixed size with one matrix product."""

    # Each shifted copy of the input costs time and memory.
    most_copies = 8

    def fits(self, node: Node) -> bool:
        if node.target != exir_ops.edge.aten.convolution.default or node.meta["val"].dim() != 3:
            return False
        arguments: Any = node.args
        x, weight, _, [stride], _, [dilation], transposed, _, groups = arguments
        # In half precision the two kernels may sum in different dtypes.
        if node.meta["val"].dtype != torch.float32:
            return False
        sizes = (*x.meta["val"].shape, *weight.meta["val"].shape)
        is_fixed = all(isinstance(size, int) for size in sizes)
        is_plain = (dilation, groups, transposed) == (1, 1, False) and weight.op == "placeholder"
        return is_fixed and is_plain and weight.meta["val"].size(2) <= self.most_copies * stride

    def replacement(self, node: Node) -> Node:
        aten = exir_ops.edge.aten
        arguments: Any = node.args
        _, weight, bias = arguments[:3]
        batch, filters, steps = node.meta["val"].shape
        windows = self.add(node, aten.view_copy.default, self.windows(node), [batch * steps, -1])
        matrix = self.add(node, aten.permute_copy.default, weight, [2, 1, 0])
        matrix = self.add(node, aten.view_copy.default, matrix, [-1, filters])
        if bias is None:
            product = self.add(node, aten.mm.default, windows, matrix)
        else:
            product = self.add(node, aten.addmm.default, bias, windows, matrix)
        product = self.add(node, aten.view_copy.default, product, [batch, steps, filters])
        return self.add(node, aten.permute_copy.default, product, [0, 2, 1])

    def windows(self, node: Node) -> Node:
        """Build a tensor with a row for each output position, holding all the inputs it reads."""
        aten = exir_ops.edge.aten
        arguments: Any = node.args
        x, weight, _, [stride], [padding] = arguments[:5]
        batch, channels, length = x.meta["val"].shape
        steps, width = node.meta["val"].size(2), weight.meta["val"].size(2)
        starts = range(0, width, stride)
        rows = steps + len(starts) - 1
        missing = rows * stride - padding - length
        x = self.add(node, aten.permute_copy.default, x, [0, 2, 1])
        if padding or missing > 0:
            amounts = [0, 0, padding, max(missing, 0)]
            x = self.add(node, aten.constant_pad_nd.default, x, amounts, 0.0)
        if missing < 0:
            x = self.add(node, aten.slice_copy.Tensor, x, 1, 0, rows * stride)
        # A row now holds one stride, so that each copy is a run of whole rows.
        x = self.add(node, aten.view_copy.default, x, [batch, rows, stride * channels])
        copies = []
        for shift, start in enumerate(starts):
            copy = self.add(node, aten.slice_copy.Tensor, x, 1, shift, shift + steps)
            if start + stride > width:
                copy = self.add(
                    node, aten.slice_copy.Tensor, copy, 2, 0, (width - start) * channels
                )
            copies.append(copy)
        return self.add(node, aten.cat.default, copies, 2) if copies[1:] else copies[0]


class Conv1dAsProductFix(RewriteFix):
    """Runs `Conv1dAsProduct`, cancels the transposes that it leaves, and folds constants."""

    name, rewrite = "conv1d_as_product", Conv1dAsProduct
    exact = True
    advice = "The fix writes the convolution as a matrix product, which is quicker on some CPUs."

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        """Offered only for a profiled run, and not on Inductor, which chooses its own kernels."""
        if record.profiles and not record.codegen:
            yield cls()

    def works_on(self, record: Record) -> set[int]:
        return {op_id for partition in record.partitions for op_id in partition.op_ids}

    def apply(self, recipe: Recipe) -> Recipe:
        """Add both passes, and then constant folding, which stores the weight in its new shape."""
        passes = (*super().apply(recipe).extra_passes, Call(CancelTransposes, pasted=True))
        return FoldConstantsFix().apply(dataclasses.replace(recipe, extra_passes=passes))
