"""The model in eager mode: the outputs to compare with, always computed on a copy."""

import copy
import io
from typing import Any

import cloudpickle
import torch
from torch.export import ExportedProgram
from torch.fx._pytree import tree_flatten_spec
from torch.utils import _pytree as pytree

from explorer.capture.exported import Programs, detached
from explorer.capture.exporting import cloned

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Reference:
    """With no module, each method's exported graph stands in for it."""

    def __init__(self, module: torch.nn.Module | None, programs: Programs) -> None:
        self.module, self.programs = module, programs

    def flat(self, method: str, inputs: Inputs) -> list[Any]:
        """The inputs in the order that the program takes them."""
        try:
            return list(tree_flatten_spec(inputs, self.programs[method].call_spec.in_spec))
        except (KeyError, IndexError, RuntimeError, AssertionError):
            return pytree.tree_leaves(inputs)

    def outputs(self, method: str, inputs: Inputs) -> list[Any]:
        args, kwargs = cloned(inputs)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return pytree.tree_leaves(self._fresh(method)(*args, **kwargs))

    def _fresh(self, method: str) -> Any:
        if self.module is not None:
            try:
                return copy.deepcopy(self.module)
            except Exception:
                pass
        return own_copy(self.programs[method]).module()

    def pickled(self) -> dict[str, bytes]:
        return {"forward": cloudpickle.dumps(self.module)}

    def saved_graphs(self) -> dict[str, bytes]:
        return {method: saved(program) for method, program in self.programs.items()}


def own_copy(program: ExportedProgram) -> ExportedProgram:
    """A program with weights of its own, since running it may write to them."""
    twin = detached(program)
    twin._state_dict = copy.deepcopy(twin._state_dict)
    twin._constants = cloned(twin._constants)
    return twin


def saved(program: ExportedProgram) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()
