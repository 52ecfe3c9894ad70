"""Why an `AotiPartitioner` left an op. By itself it takes every one."""

from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture.refusals import Listener
from explorer.record.graph import Op, Refusal


class AotiListener(Listener):
    def explain_declined(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        # `keep_off_aoti` gives the partitioner a `partition` of its own.
        if "partition" in vars(self.partitioner):
            return self.derived(op, "option", "`operator_blocklist` or `keep_on_cpu` excludes it")
        return super().explain_declined(op, node, program)
