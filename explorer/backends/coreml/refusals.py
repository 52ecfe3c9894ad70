"""Why Core ML's partitioner declined an op."""

import dataclasses
import re
from typing import Any

from coremltools.converters.mil.frontend.torch import is_torch_fx_node_supported
from torch.export import ExportedProgram
from torch.fx import Node

from explorer.backends import Hooks, Listener, Op, Refusal, UpstreamCall, units
from explorer.backends.coreml import targets

_ARGUMENTS = re.compile(r" (?:with|on) (.+?) is not supported")
_ASIDE = re.compile(r"\s+Overriding (op )?support\.")


class CoremlListener(Listener):
    """Tells an op with no converter from one that ExecuTorch withholds, or that a user skips."""

    traces_checks = False

    def install(self, hooks: Hooks) -> None:
        def override(call: UpstreamCall, node: Node) -> Any:
            def log(inner: UpstreamCall, message: str) -> Any:
                self.hear(node, _ASIDE.sub("", message))
                return inner()

            # The reason is logged once for each kind of op, and does not name its node.
            with Hooks(self.record, "tag") as listening:
                listening.wrap(targets.LOG_REASON, log)
                return call()

        super().install(hooks)
        hooks.wrap(targets.OVERRIDE_SUPPORT, override)

    def explain_declined(self, op: Op, node: Node, program: ExportedProgram) -> Refusal:
        if op.op.lower() in self.partitioner.skip_ops_for_coreml_delegation:
            return self.derived(op, "option", "it is in `skip_ops_for_coreml_delegation`")
        if not is_torch_fx_node_supported(node):
            detail = f"coremltools has no converter for {units.short_op(op.op)}"
            return self.derived(op, "no_support", detail)
        if found := _ARGUMENTS.search(" ".join(self.words.get(node, ()))):
            return dataclasses.replace(self.refusal(op, node, "argument", ""), values=found[1])
        if self.words.get(node):
            detail = "coremltools has a converter for it, which ExecuTorch does not trust"
            return self.derived(op, "no_support", detail)
        return super().explain_declined(op, node, program)
