"""Runs XNNPACK's graphs in eager."""

from typing import Any

from executorch.backends.xnnpack._passes.fuse_activation_pass import FuseActivationPass
from torch.fx import Node

from explorer.backends.runtime import Simulator
from explorer.backends.xnnpack import targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.pass_hooks import OnPass, PassCall


class XnnpackSimulator(Simulator):
    """Computes XNNPACK's nodes as ATen does, with their fused activations."""

    after_passes = targets.NODE_VISITORS
    meta_keys = (FuseActivationPass.FUSED_ACTIVATION_TAG,)

    def catch_passes(self, hooks: Hooks, on_pass: OnPass) -> None:
        def transform(call: UpstreamCall) -> Any:
            program, the_pass = call.args
            return on_pass(PassCall(the_pass, program, call, program))

        hooks.wrap(targets.TRANSFORM, transform)

    def call(self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compute the node, and then any activation that was fused into its `meta`."""
        result = super().call(node, args, kwargs)
        if limits := FuseActivationPass.get_fused_activation(node):
            return result.clamp(float(limits.output_min), float(limits.output_max))
        return result
