"""`drop_no_ops`: removes expands, casts and copies that change nothing."""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from explorer.recipe.fixes.rewrite import Rewrite, RewriteFix


class DropNoOps(Rewrite):
    """Each of these gives its input back, if the shape, the dtype and the layout stay the same."""

    names = (
        "expand_copy", "view_copy", "slice_copy", "alias_copy", "detach_copy", "repeat", "clone",
        "_clone_dim_order", "_to_copy", "_to_dim_order_copy",
    )  # fmt: skip

    def fits(self, node: Node) -> bool:
        name = getattr(node.target, "__name__", "").split(".")[1:2]
        # An output must be a tensor of its own.
        if not name or name[0] not in self.names or any(u.op == "output" for u in node.users):
            return False
        given, made = node.all_input_nodes[0].meta.get("val"), node.meta.get("val")
        if not (isinstance(given, torch.Tensor) and isinstance(made, torch.Tensor)):
            return False
        same_shape = given.dim() == made.dim() and statically_known_true(
            sym_eq(given.shape, made.shape)
        )
        return same_shape and given.dtype == made.dtype and given.dim_order() == made.dim_order()

    def replacement(self, node: Node) -> Node:
        return node.all_input_nodes[0]


class DropNoOpsFix(RewriteFix):
    name, rewrite = "drop_no_ops", DropNoOps
    advice = "The fix removes the expands, casts and copies that change nothing."
