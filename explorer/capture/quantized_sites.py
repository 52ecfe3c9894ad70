"""Keeps the line and the module of an op that a quantiser rewrites, as Arm's does layer norm.

Watches `Node.replace_all_uses_with`, `Node.replace_input_with` and `convert_pt2e`. It assumes that
a rewrite builds its new nodes on the inputs of the one that it replaces.
"""

from typing import Any

from torch.fx import Node

from explorer.capture import targets
from explorer.capture.hooks import Hooks, UpstreamCall
from explorer.capture.source import site_of

_MODULES = "nn_module_stack"
# A quantiser may choose by module, so the modules wait under this key until it has chosen.
_HELD_BACK = "explorer_modules"


def install(hooks: Hooks) -> None:
    """Give the nodes that replace another its source, where they have none of their own."""
    hooks.wrap(targets.REPLACE_USES, lambda call, new: _replace(call, call.receiver, new))
    hooks.wrap(targets.REPLACE_INPUT, _replace)
    hooks.wrap(targets.CONVERT, _convert)


def _replace(call: UpstreamCall, old: Node, replacement: Any) -> Any:
    modules, own = old.meta.get(_HELD_BACK) or old.meta.get(_MODULES), site_of(old)
    seen, waiting = {old, *old.all_input_nodes}, [replacement]
    while waiting:
        node = waiting.pop()
        if not isinstance(node, Node) or node.op != "call_function" or node in seen:
            continue
        seen.add(node)
        site = site_of(node)
        # A rewrite gives some of its nodes the old one's source, or its module, and others none.
        is_its_own = site.frames == own.frames[: len(site.frames)]
        if is_its_own and site.module in ("", own.module):
            waiting += node.all_input_nodes
            if site.frames != own.frames:
                node.meta["stack_trace"] = old.meta["stack_trace"]
            if modules and not site.module:
                node.meta[_HELD_BACK] = modules
    return call()


def _convert(call: UpstreamCall, module: Any) -> Any:
    for node in module.graph.nodes:
        if modules := node.meta.pop(_HELD_BACK, None):
            node.meta[_MODULES] = modules
    return call()
