"""Why an `AotiPartitioner` did not delegate an op. By itself it takes every op."""

from torch.export import ExportedProgram
from torch.fx import Node

from explorer.capture.refusals import Listener
from explorer.record.graph import Op, Refusal


class AotiListener(Listener):
    """Blames the blocklist or `keep_on_cpu` for each op that is not delegated."""

    def explain_declined(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        """Why the partitioner's support check said no to this op."""
        # `keep_off_aoti` gives the partitioner a `partition` of its own.
        if "partition" in vars(self.partitioner):
            return self.derived(op, "option", "`operator_blocklist` or `keep_on_cpu` excludes it")
        return super().explain_declined(op, node, program)
