"""`simplify_attention`: attention as two products and an ordinary softmax."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.export import ExportedProgram

from explorer.recipe.fixes.fix import Fix
from explorer.recipe.recipe import Recipe
from explorer.record.run import Record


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
    """Attention with an ordinary softmax. A row that is masked whole gives NaN, not zeros."""
    if enable_gqa:
        key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)
        value = value.repeat_interleave(query.size(-3) // value.size(-3), -3)
    factor = query.size(-1) ** -0.5 if scale is None else scale
    scores = query @ key.transpose(-2, -1) * factor
    if is_causal:
        attn_mask = torch.ones(query.size(-2), key.size(-2), dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(scores.dtype)
    weights = (scores if attn_mask is None else scores + attn_mask).softmax(-1)
    return (torch.dropout(weights, dropout_p, True) if dropout_p else weights) @ value


def simplify_attention(program: ExportedProgram) -> ExportedProgram:
    attention = torch.ops.aten.scaled_dot_product_attention.default
    simplified: ExportedProgram = program.run_decompositions({attention: plain_attention})
    return simplified


class SimplifyAttention(Fix):
    name = "simplify_attention"

    @classmethod
    def candidates(cls, recipe: Recipe, record: Record) -> Iterator[Fix]:
        if any(call.op == "aten.scaled_dot_product_attention.default" for call in record.aten):
            yield cls()

    def apply(self, recipe: Recipe) -> Recipe:
        return dataclasses.replace(recipe, rewrites=(*recipe.rewrites, simplify_attention))
