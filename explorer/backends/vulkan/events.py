"""Joins Vulkan's ETDump events to the calls that it serialised.

A shader's event is named with JSON that describes the operator which was last built before it. Its
times are the GPU's, in nanoseconds. The other events are phases of the call, timed on the CPU.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from explorer.backends.base import EventLabel
from explorer.record.passes import DelegateNode

_TOTALS = ("ETVK_EXECUTE", "ETVK_COMPUTE_GRAPH_EXECUTE")
_STAGING = re.compile(r"^nchw_to_|_to_nchw")
_GPU_TICKS = 1e9


@dataclass(frozen=True)
class _Shader:
    """The fields of a shader event's label.

    Attributes:
        node_id: The id of the serialised call. Runtimes before 1.5 do not log it.
        count: How many operators and outputs the whole process had built by then.
    """

    kernel: str
    operator: str | None = None
    node_id: int | None = None
    count: int | None = None

    @property
    def is_staging(self) -> bool:
        """Whether it copies an input or an output. It then has a neighbouring operator's name."""
        return bool(_STAGING.search(self.kernel))


def _shader(label: str) -> _Shader | None:
    if not label.startswith("{"):
        return None
    try:
        fields = json.loads(label)
    except ValueError:  # A blit's name is not quoted.
        return _Shader(label.removeprefix("{").partition(",")[0])
    operator = fields.get("operator", {})
    return _Shader(
        kernel=fields.get("kernel_name", label),
        operator=operator.get("name"),
        node_id=operator.get("delegate_node_id"),
        count=fields.get("operator_id"),
    )


def read_label(label: str) -> EventLabel:
    """Tell a shader, which the GPU times, from a phase of the call, which the CPU times."""
    if shader := _shader(label):
        return EventLabel(shader.kernel, "overhead" if shader.is_staging else "kernel", _GPU_TICKS)
    if label in _TOTALS:
        return EventLabel(label, "total")
    return EventLabel(label, "overhead" if label.startswith("ETVK_") else "kernel")


def converts_layout(label: str) -> bool:
    """Whether the event is a clone, which is how Vulkan changes a tensor's storage or packing."""
    shader = _shader(label)
    return bool(shader and "clone" in (shader.operator or ""))


def kernel_ops(labels: Sequence[str], nodes: Sequence[DelegateNode]) -> list[tuple[int, ...]]:
    """The ids of the ops behind each event. Staging copies and phases have none."""
    shaders = [_shader(label) for label in labels]
    first_counts = _first_counts([each for each in shaders if each], nodes)
    return [
        _ops(each, nodes, first_counts) if each and not each.is_staging else () for each in shaders
    ]


def _ops(shader: _Shader, nodes: Sequence[DelegateNode], first_counts: set[int]) -> tuple[int, ...]:
    """The ops behind a shader. Where it could be from several calls, it gets the ops of all."""
    if shader.node_id is not None:
        # Upstream numbers the calls in order.
        places = [shader.node_id]
    elif shader.count is not None:
        places = sorted(shader.count - first for first in first_counts)
    else:
        return ()
    calls = (nodes[at] for at in places if _fits(shader, nodes, at))
    return tuple(dict.fromkeys(op_id for call in calls for op_id in call.op_ids))


def _first_counts(shaders: list[_Shader], nodes: Sequence[DelegateNode]) -> set[int]:
    """Each `count` that the first call can have had, given the names of all the others."""
    counted = [(each, each.count) for each in shaders if each.count is not None]
    if counted and counted[0][0].kernel.startswith("nchw_to_"):
        # Inputs are staged just before the first call is built.
        return {counted[0][1] + 1}
    working = [(shader, count) for shader, count in counted if not shader.is_staging]
    if not working:
        return set()
    possible = (working[0][1] - at for at in range(len(nodes)))
    return {
        first
        for first in possible
        if all(_fits(shader, nodes, count - first) for shader, count in working)
    }


def _fits(shader: _Shader, nodes: Sequence[DelegateNode], at: int) -> bool:
    return 0 <= at < len(nodes) and shader.operator in (None, nodes[at].kind)
