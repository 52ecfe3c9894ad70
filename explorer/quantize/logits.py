"""Compares a quantised language model's predictions with the float model's, token by token."""

import math
import statistics
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.fx import nodes, quantized
from explorer.fx.programs import user_inputs

# A smaller table is one of classes or of segments.
_SMALLEST_VOCABULARY = 256
# What a token counts for if its logits are NaN, or rule out a token that the float model allows.
_WORST_KL = 50.0


class Divergence:
    """Accumulates the KL divergence of each position, and the likelihood of any known text."""

    def __init__(self) -> None:
        self._kl: list[float] = []
        # The negative log-likelihood of each next token: in float, and quantised.
        self._losses: tuple[list[float], list[float]] = ([], [])

    def add(self, wanted: torch.Tensor, got: torch.Tensor, text: torch.Tensor | None) -> None:
        """Add the float and the quantised logits. `text` has the tokens that they follow."""
        p, q = (each.float().flatten(0, -2).log_softmax(-1) for each in (wanted, got))
        kl = torch.where(p == -torch.inf, 0, p.exp() * (p - q)).sum(-1)
        self._kl += kl.nan_to_num(_WORST_KL).clamp(0, _WORST_KL).tolist()
        for losses, scores in zip(self._losses, (p, q), strict=True) if text is not None else ():
            chosen = scores[:-1].gather(1, text.reshape(-1, 1)[1:])  # type: ignore[union-attr]
            losses += (-chosen[:, 0]).nan_to_num(_WORST_KL).clamp(max=_WORST_KL).tolist()

    def figures(self) -> dict[str, Any]:
        """The fields of an `Accuracy` that this gives."""
        if not (count := len(self._kl)):
            return {}
        error = statistics.pstdev(self._kl) / math.sqrt(count)
        names = ("float_perplexity", "perplexity")
        known = {
            n: math.exp(statistics.fmean(e)) for n, e in zip(names, self._losses, strict=True) if e
        }
        return {"kl": statistics.fmean(self._kl), "kl_error": error, "tokens": count, **known}


def vocabularies(program: ExportedProgram) -> set[int]:
    """The number of rows of each table in which a program looks up the tokens of an input."""
    found, inputs = set(), user_inputs(program)
    for node in program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.embedding.default
    ):
        table, indices = node.all_input_nodes[:2]
        while indices.all_input_nodes and _keeps_values(indices):
            indices = indices.all_input_nodes[0]
        rows, width = table.meta["val"].shape
        # A table of positions may be as long as the model is wide.
        if (
            indices in inputs
            and indices.meta["val"].dim() > 1
            and _SMALLEST_VOCABULARY <= rows != width
        ):
            found.add(int(rows))
    return found


def _keeps_values(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False)
    return is_view or nodes.moves_data(node) or quantized.short_name(node) == "to"


def last_position_cut(program: ExportedProgram) -> Node | None:
    """The slice by which a language model runs its head on the last position alone."""
    slices = program.graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor)
    return next((each for each in reversed(slices) if each.args[1:3] == (1, -1)), None)
