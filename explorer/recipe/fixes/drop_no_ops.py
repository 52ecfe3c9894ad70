"""`drop_no_ops`: removes expands, casts and copies that change nothing."""

import torch
from executorch.exir.dialects._ops import ops as exir_ops
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from explorer.recipe.fixes.fix import Rewrite, RewriteFix, readers


class DropNoOps(Rewrite):
    """Removes each view, cast or copy whose result has its input's shape, dtype and layout."""

    names = (
        "expand_copy", "view_copy", "slice_copy", "alias_copy", "detach_copy", "repeat", "clone",
        "_clone_dim_order", "_to_copy", "_to_dim_order_copy",
    )  # fmt: skip

    def fits(self, node: Node) -> bool:
        name = getattr(node.target, "__name__", "").split(".")[1:2]
        if not name or name[0] not in self.names or self._needs_own_memory(node):
            return False
        given, made = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
        if not (isinstance(given, torch.Tensor) and isinstance(made, torch.Tensor)):
            return False
        same_shape = given.dim() == made.dim() and statically_known_true(
            sym_eq(given.shape, made.shape)
        )
        same_kind = (given.dtype, given.device) == (made.dtype, made.device)
        return same_shape and same_kind and given.dim_order() == made.dim_order()

    def _needs_own_memory(self, node: Node) -> bool:
        """Whether the result is returned or kept as state, or a custom op writes to either tensor.

        Buffers are written back one by one, so a new value must not be a view of another buffer.
        """
        source = node.all_input_nodes[0]
        while source.target == exir_ops.edge.aten.view_copy.default:
            source = source.all_input_nodes[0]
        ends = readers(node) if source.op == "placeholder" else node.users
        if any(each.op == "output" for each in ends):
            return True
        users = (*readers(source), *readers(node))
        return any("auto_functionalized" in getattr(u.target, "__name__", "") for u in users)

    def replacement(self, node: Node) -> Node:
        return node.all_input_nodes[0]


class DropNoOpsFix(RewriteFix):
    """Runs `DropNoOps` on the edge graph."""

    name, rewrite = "drop_no_ops", DropNoOps
    exact = only_removes_work = True
    advice = "The fix removes the expands, casts and copies that change nothing."
