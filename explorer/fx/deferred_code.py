"""Puts off writing a graph module's Python until something reads or runs it.

A lowering recompiles its graphs after every pass, and then only interprets them. Torch's own lazy
module is a subclass, which ExecuTorch never makes. This works on the class that torch makes for
each module, so a module that outlives the block still works.
"""

import keyword
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import CodeGen
from torch.fx.node import map_aggregate

# What `recompile` sets; and the two methods that copy that before they call it.
_NEEDS_CODE = (
    "forward", "_code", "_lineno_map", "_prologue_start", "__reduce__", "__reduce_package__"
)  # fmt: skip
_LITERALS = {
    Node, int, float, bool, str, types.NoneType, types.EllipsisType,
    torch.dtype, torch.device, torch.layout, torch.memory_format, torch._ops.OpOverload,
}  # fmt: skip


def recompile_later(module: GraphModule, recompile: Callable[[GraphModule], Any]) -> Any:
    """Arrange for `recompile(module)` to run when the module's code is first needed."""
    code = _Code(module, recompile)
    if type(module).__base__ is not GraphModule or not _surely_compiles(module.graph):
        return code.write()
    for name in _NEEDS_CODE:
        setattr(type(module), name, _OnDemand(name, code))
        if name != "forward":
            vars(module).pop(name, None)
    module._recompile_submodules()
    return code


class _Code:
    """Stands in for the `PythonCode` that `recompile` returns."""

    def __init__(self, module: GraphModule, recompile: Callable[[GraphModule], Any]) -> None:
        # The module's class holds this, and caches of types must not keep the weights alive.
        self._module, self._recompile = weakref.ref(module), recompile

    def write(self) -> Any:
        module = self._module()
        if module is None:
            raise AttributeError("its graph module is gone")
        for name in _NEEDS_CODE:
            if isinstance(vars(type(module)).get(name), _OnDemand):
                delattr(type(module), name)
        return self._recompile(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.write(), name)


class _OnDemand:
    def __init__(self, name: str, code: _Code) -> None:
        self._name, self._code = name, code

    def __get__(self, module: GraphModule | None, kind: type) -> Any:
        self._code.write()
        return getattr(kind if module is None else module, self._name)


def _surely_compiles(graph: Graph) -> bool:
    """Any other graph is compiled at once, so that an error comes where it does in a script."""
    if type(graph._codegen) is not CodeGen or graph._codegen._body_transformer:
        return False
    parameters, names, kinds = ["self"], set(), set()
    for node in graph.nodes:
        if node.op == "placeholder" and not node.args:
            parameters.append(node.target)
        elif node.op == "get_attr":
            names.update(node.target.split("."))
        elif node.op in ("call_function", "call_module", "output"):
            names.update(node.kwargs, node.target.split(".") if node.op == "call_module" else ())
            map_aggregate((node.args, node.kwargs), lambda each: kinds.add(type(each)))
        else:
            return False
    are_names = all(n.isidentifier() and not keyword.iskeyword(n) for n in (*parameters, *names))
    return are_names and len(set(parameters)) == len(parameters) and kinds <= _LITERALS
