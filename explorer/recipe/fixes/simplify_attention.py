"""`simplify_attention`: writes attention as two matrix products and an ordinary softmax."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from explorer.recipe.editing import called_ops, without_views
from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.recipe.reexport import with_guards_of
from explorer.record.run import Record


def batched_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, without the expands that `matmul` leaves where nothing is broadcast."""
    if a.dim() == b.dim() > 2 and statically_known_true(sym_eq(a.shape[:-2], b.shape[:-2])):
        return torch.bmm(a.flatten(0, -3), b.flatten(0, -3)).view(*a.shape[:-1], b.size(-1))
    return a @ b


def plain_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` as two matrix products and an ordinary softmax.

    A fully masked row still gives zeros. Such rows are found from the mask, not from the scores.
    """
    # torch's own decomposition computes half precision in float32.
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if enable_gqa:
        key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)
        value = value.repeat_interleave(query.size(-3) // value.size(-3), -3)
    factor = query.size(-1) ** -0.5 if scale is None else scale
    scores = batched_product(query * factor, key.transpose(-2, -1))
    has_keys = None
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        attn_mask = attn_mask.to(wide)
        has_keys = attn_mask.amax(-1, keepdim=True) > -torch.inf
        scores = scores + torch.where(has_keys, attn_mask, 0.0)
    elif is_causal:
        seen = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool, device=key.device).tril()
        scores = scores + torch.where(seen, 0.0, -torch.inf).to(wide)
    weights = scores.softmax(-1)
    if dropout_p:
        weights = torch.dropout(weights, dropout_p, True)
    result = batched_product(weights, value)
    return (result if has_keys is None else result * has_keys.to(wide)).to(dtype)


def simplify_attention(program: ExportedProgram) -> ExportedProgram:
    """Replace each `scaled_dot_product_attention` with `plain_attention`."""
    attention = torch.ops.aten.scaled_dot_product_attention.default
    if attention not in called_ops(program):
        return program
    table = {attention: plain_attention}
    return with_guards_of(program, without_views(program).run_decompositions(table))


class SimplifyAttention(Fix):
    """Runs `simplify_attention` on the exported graph."""

    name = "simplify_attention"
    exact = only_removes_work = True
    changes = ("exported graph",)

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        if any(call.op == "aten.scaled_dot_product_attention.default" for call in record.aten):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, rewrites=(*recipe.rewrites, simplify_attention))
