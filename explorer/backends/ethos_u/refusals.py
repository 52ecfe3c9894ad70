"""Why Arm's partitioner left an op off the NPU."""

import re
from dataclasses import replace

from torch.export import ExportedProgram
from torch.fx import Node

from explorer.backends import Listener, Op, Refusal, Suggestion, units

_NOT_QUANTISED = re.compile(r"not (marked as )?quantized|had fp dtype|float\d* (in|out)put")
_ON_INT64 = re.compile(r"int64")
_NOT_IN_A_LIST = "Not included in BaseTOSASupportList"
_INTEGERS_ONLY = "the NPU computes only in integers"
_QUANTISE = Suggestion(
    "Quantise the model with Arm's `EthosUQuantizer`.",
    "quantize:int8",
    "The fix quantises the model to int8. Give it real inputs as `calibration`.",
)
_WITH_INT32 = Suggestion("Make that value int32, as with `.to(torch.int32)` or an int32 input.")
_ON_A_U85 = Suggestion("Write that line with other ops, or try an Ethos-U85, which supports more.")


class EthosUListener(Listener):
    """Sorts the reasons that the partitioner reports, and explains those that it leaves unsaid."""

    def hear(self, node: Node, reason: str) -> None:
        # One of several lists says this of every op that it lacks, even if another has the op.
        if _NOT_IN_A_LIST not in reason:
            super().hear(node, reason)

    def explain_declined(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        words = " ".join(self.words.get(node, ()))
        # The quantiser rewrites many of the ops that the partitioner does not know.
        if not self._is_quantised and "float" in (op.out_dtype or ""):
            return self.refusal(op, node, "dtype", f"{_INTEGERS_ONLY}, and the model is in float")
        if _ON_INT64.search(words):
            return self.refusal(op, node, "dtype", "the NPU has no 64-bit integers")
        if _NOT_QUANTISED.search(words):
            why = f"the quantiser left {self._in_the_model(op)} in float"
            return self.refusal(op, node, "dtype", f"{_INTEGERS_ONLY}, and {why}")
        if "unresolved tensor shapes" in words:
            return replace(self.refusal(op, node, "argument", ""), values="a dynamic size")
        if not words:
            detail = f"{units.short_op(op.op)} is not among the ops that Arm lowers for this NPU"
            return self.derived(op, "no_support", detail)
        return super().explain_declined(op, node, program)

    def explain(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        # The partitioner takes back some ops that passed its check, and says why of most.
        if self.accepted.get(node) and self.words.get(node):
            return self.explain_declined(op, node, program)
        return super().explain(op, node, program)

    def why_dropped(self, node: Node, program: ExportedProgram) -> str:
        if "quantize" in str(node.target):
            return "it converts to or from float, and the NPU takes and gives only integers"
        return super().why_dropped(node, program)

    def suggest(self, refusal: Refusal, node: Node) -> Suggestion | None:
        if refusal.obstacle != "dtype":
            return _ON_A_U85 if "u55" in refusal.words.lower() else None
        if not self._is_quantised and refusal.detail.startswith(_INTEGERS_ONLY):
            return _QUANTISE
        if _ON_INT64.search(refusal.words):
            return _WITH_INT32
        op = self._in_the_model(self.record.ops[refusal.op_id])
        return Suggestion(f"Write {op} with ops that Arm's quantiser has a rule for.")

    @property
    def _is_quantised(self) -> bool:
        return "quantize" in self.record.stages or any(op.converts for op in self.record.ops)

    def _in_the_model(self, op: Op) -> str:
        """The op's name as the quantiser saw it, before it was decomposed."""
        return units.short_op(op.op if op.origin is None else self.record.aten[op.origin].op)
