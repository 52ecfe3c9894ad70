"""Joins XNNPACK's ETDump events to the nodes that it serialised."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from explorer.record.passes import DelegateNode

_POINTWISE = ("kernel_height", "kernel_width", "subsampling_height", "subsampling_width", "groups")
# XNNPACK's events carry only its name for the operator. These are the serialised nodes that each
# can come from, where the two names differ; it may run a 1x1 convolution as a matrix product.
_UNARY = (
    "abs|ceiling|clamp|convert|cos|sin|elu|exp|floor|gelu|hardswish|leakyrelu|log|negate|sigmoid|"
    "square|squareroot|reciprocalsquareroot|tanh"
)
_NODES_BY_EVENT = {
    "convolution": ("conv2d|depthwiseconv2d", "conv2d|depthwiseconv2d|pointwiseconv2d"),
    "fullyconnected": ("fullyconnected", "fullyconnected|pointwiseconv2d"),
    "divide": ("div",),
    "deconvolution": ("convtranspose2d",),
    "binaryelementwise": ("add|subtract|multiply|div|minimum|maximum|prelu",),
    "unaryelementwise": (_UNARY,),
    "averagepooling": ("avgpooling2d",),
    "mean": ("globalavgpooling2d",),
    "copy": (r"staticreshape|concatenate\d|copy",),
}


def node_kind(kind: str, fields: Mapping[str, Any]) -> str:
    """A serialised node's kind for `kernel_ops`: its type, with 1x1 convolutions set apart."""
    is_pointwise = kind == "XNNConv2d" and all(fields[name] == 1 for name in _POINTWISE)
    return "XNNPointwiseConv2d" if is_pointwise else kind


def kernel_ops(labels: Sequence[str], nodes: Sequence[DelegateNode]) -> list[tuple[int, ...]]:
    """The ids of the ops behind each kernel's event.

    Kernels and serialised nodes of one kind pair off in order, if there are as many of each.
    Otherwise a kernel belongs to all the nodes of its kind.
    """
    kinds = [re.sub(r"\(.*|[^a-z]", "", label.lower()) for label in labels]
    result: list[tuple[int, ...]] = [() for _ in labels]
    for kind in set(kinds):
        places = [at for at, each in enumerate(kinds) if each == kind]
        for pattern in _NODES_BY_EVENT.get(kind, (f"(static)?{kind}(2d)?",)):
            sources = [n.op_ids for n in nodes if re.fullmatch(f"xnn({pattern})", n.kind.lower())]
            if len(sources) == len(places):
                break
        if len(sources) != len(places):
            shared = tuple(dict.fromkeys(op_id for op_ids in sources for op_id in op_ids))
            sources = [shared] * len(places)
        for at, op_ids in zip(places, sources, strict=True):
            result[at] = op_ids
    return result
