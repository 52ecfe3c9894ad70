"""The float model that a quantised one is judged against, and timed against."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.errors import WrongValue
from explorer.fx import nodes, quantized
from explorer.fx.model_state import ModelState
from explorer.fx.programs import Programs, cloned, module_of
from explorer.sources.eager import EagerModel, Inputs

# Outputs beyond these are computed again whenever they are needed.
_MOST_KEPT_BYTES = 64e6


class FloatModel:
    """The float model behind a quantised one, as a module, exported programs or both.

    `inputs` are by method, with the example first.
    """

    def __init__(
        self,
        module: torch.nn.Module | None,
        programs: Programs,
        inputs: Mapping[str, Sequence[Inputs]],
    ) -> None:
        self._module, self._inputs = module, inputs
        self._programs = dict(programs)
        self.eager = EagerModel(module, self._programs, list(inputs))
        self._outputs: dict[tuple[str, int], list[Any] | Exception] = {}
        self._kept_bytes = 0

    def outputs(self, method: str, number: int) -> list[Any] | None:
        """The flat outputs for the method's input of this number, or None if the model raises."""
        found = self._result(method, number)
        return None if isinstance(found, Exception) else found

    def _result(self, method: str, number: int) -> list[Any] | Exception:
        if (method, number) in self._outputs:
            return self._outputs[method, number]
        found: list[Any] | Exception
        try:
            found = self.eager.outputs(method, self._inputs[method][number])
        except Exception as error:
            found = error
        self._kept_bytes += nodes.byte_count(found)
        if number == 0 or self._kept_bytes <= _MOST_KEPT_BYTES:
            self._outputs[method, number] = found
        return found

    @cached_property
    def programs(self) -> Programs:
        """The exported programs. A module is exported on first use."""
        if self._module is not None and not self._programs:
            with ModelState(self._module).restored():
                self._programs |= {
                    method: torch.export.export(module_of(self._module, method), *cloned(inputs[0]))
                    for method, inputs in self._inputs.items()
                }
        return self._programs

    def check_against(self, model: EagerModel) -> None:
        """Raise unless this is a float model that takes the examples and has `model`'s shapes."""
        if any(map(is_quantized, (self._module, *self._programs.values()))):
            raise WrongValue("reference is itself quantised: pass the float model")
        for method in (name for name, inputs in self._inputs.items() if inputs):
            if not (method in self._programs or callable(getattr(self._module, method, None))):
                raise WrongValue(f"reference has no method {method!r}")
            theirs = self._result(method, 0)
            if isinstance(theirs, Exception):
                error = f"{type(theirs).__name__}: {theirs}"
                raise WrongValue(f"reference does not take the example: {error}") from theirs
            try:
                ours = model.outputs(method, self._inputs[method][0])
            except Exception:
                continue  # The run reports what is wrong with the model itself.
            if _shapes(theirs) != _shapes(ours):
                raise WrongValue(
                    f"reference returns {nodes.value_text(theirs)}, and the model "
                    f"{nodes.value_text(ours)}: it must be the same model, in float"
                )


def _shapes(outputs: list[Any]) -> list[Any]:
    return [getattr(each, "shape", None) for each in outputs]


def is_quantized(model: Any) -> bool:
    """Whether a module or a program is quantised, as far as can be told without exporting it."""
    if isinstance(model, ExportedProgram):
        return quantized.is_quantized(model.graph_module)
    if not isinstance(model, torch.nn.Module):
        return False
    graphs = (each for each in model.modules() if isinstance(each, torch.fx.GraphModule))
    kinds = {type(each).__module__.partition(".")[0] for each in model.parameters()}
    return "torchao" in kinds or any(map(quantized.is_quantized, graphs))


def eager_mode_module(model: torch.nn.Module) -> str | None:
    """The name of a module from torch's old eager-mode quantisation, which cannot be exported."""
    for name, module in model.named_modules():
        package = type(module).__module__
        if package.startswith("torch.ao.nn.") and ".quantized" in package:
            return str(name)
    return None
