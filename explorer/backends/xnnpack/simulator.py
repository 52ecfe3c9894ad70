"""Runs XNNPACK's graphs in eager."""

from typing import Any

from executorch.backends.xnnpack._passes.fuse_activation_pass import FuseActivationPass
from torch.fx import Node

from explorer.backends.simulator import Simulator
from explorer.backends.xnnpack import targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.pass_hooks import OnPass, PassCall


class XnnpackSimulator(Simulator):
    after_passes = targets.NODE_VISITORS
    meta_keys = (FuseActivationPass.FUSED_ACTIVATION_TAG,)

    def catch_passes(self, hooks: Hooks, on_pass: OnPass) -> None:
        def transform(call: UpstreamCall) -> Any:
            program, the_pass = call.args
            return on_pass(PassCall(the_pass, program, call, program))

        hooks.wrap(targets.TRANSFORM, transform)

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A fused activation is no longer a node, only a note on the op before it."""
        result = super().call(node, args, kwargs)
        if limits := FuseActivationPass.get_fused_activation(node):
            return result.clamp(float(limits.output_min), float(limits.output_max))
        return result
