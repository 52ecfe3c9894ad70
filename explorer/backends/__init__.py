"""One package for each backend, and the public names that any backend is written with.

`docs/adding-a-backend.md` describes the names. Importing this imports neither torch nor ExecuTorch:
the few names that need them are imported on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from explorer.backends.base import Ability, Backend, EventLabel
from explorer.backends.blobs import Blob, BlobNode, BlobTensor, ReadBytes
from explorer.backends.calls import Call, UserObject
from explorer.backends.inductor.base import InductorBackend
from explorer.backends.options import Option, edge_op
from explorer.backends.runtime import CannotRun, OwnRuntime, Runner, Simulator, StandIn
from explorer.capture.adapter import Preprocessing, SheetRow
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.targets import Target
from explorer.errors import WrongValue
from explorer.record.compiled import DelegateNeed, Estimate, EstimatedLayer, SramShortage
from explorer.record.delegates import DelegateFault, Driver
from explorer.record.graph import Op, Partition, Refusal, Suggestion
from explorer.record.measurements import Event, Profile
from explorer.record.passes import DelegateNode, Line
from explorer.record.quantization import Layer, Objection
from explorer.record.run import Failure, Record
from explorer.util import units

if TYPE_CHECKING:
    from explorer.capture.pass_hooks import OnPass, PassCall
    from explorer.capture.refusals import Listener
    from explorer.fx.marks import served_op_ids

__all__ = [
    "Ability", "Backend", "Blob", "BlobNode", "BlobTensor", "Call", "CannotRun", "DelegateFault",
    "DelegateNeed", "DelegateNode", "Driver", "Estimate", "EstimatedLayer", "Event", "EventLabel",
    "Failure", "Hooks", "InductorBackend", "Layer", "Line", "Listener", "Objection", "OnPass", "Op",
    "Option", "OwnRuntime", "Partition", "PassCall", "Preprocessing", "Profile", "ReadBytes",
    "Record", "Refusal", "Runner", "SheetRow", "Simulator", "SramShortage", "StandIn", "Suggestion",
    "Target", "UpstreamCall", "UserObject", "WrongValue", "edge_op", "served_op_ids", "units",
]  # fmt: skip

# The module of each name that needs torch.
_LAZY = {
    "Listener": "explorer.capture.refusals",
    "OnPass": "explorer.capture.pass_hooks",
    "PassCall": "explorer.capture.pass_hooks",
    "served_op_ids": "explorer.fx.marks",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
