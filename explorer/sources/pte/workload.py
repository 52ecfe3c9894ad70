"""The inputs that a bare program is run on, and any model that it is checked against."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from explorer.capture.log_capture import silenced
from explorer.fx.model_state import ModelState
from explorer.fx.programs import cloned
from explorer.record.measurements import Reference
from explorer.sources.calls import check_tensors
from explorer.sources.eager import EagerModel, Inputs
from explorer.sources.pte.signature import Signature
from explorer.sources.workload import Workload, exported


class FileWorkload(Workload):
    """The inputs for a bare `.pte`, made up for a method that was given none.

    `module` and `programs` are those of the reference model, if there is one.
    """

    def __init__(
        self,
        signatures: Mapping[str, Signature],
        args: Any,
        kwargs: Any,
        checks: Any,
        reference: Any,
    ) -> None:
        self.module = reference if isinstance(reference, torch.nn.Module) else None
        is_exported = reference is not None and self.module is None
        self.programs = exported(reference, "reference") if is_exported else {}
        self.steps, self.generation, self.reference = [], None, None
        self.dynamic_shapes, self.stand_in = {}, None
        self._signatures = signatures
        self.made_up: tuple[str, ...] = ()
        self._take_inputs(list(signatures), args, kwargs, checks, by_name=len(signatures) > 1)

    def _example(self, method: str, args: Any, kwargs: Any) -> Inputs | None:
        if args is not None or kwargs:
            return super()._example(method, args, kwargs)
        if self._signatures[method].names:
            self.made_up += (method,)
        return self._signatures[method].made_up()

    def _parameters(self, method: str) -> list[str]:
        return []

    def _fitting(self, name: str, method: str, inputs: Inputs) -> Inputs:
        """Check only the tensors, since the file and not the reference decides what fits."""
        check_tensors(name, inputs)
        return inputs


class FileReference(EagerModel):
    """The reference in eager mode, which may have only some of the file's methods, or none."""

    def __init__(self, workload: FileWorkload, signatures: Mapping[str, Signature]) -> None:
        super().__init__(workload.module, workload.programs)
        self._signatures = signatures
        self._examples = {method: inputs[0] for method, inputs in workload.inputs.items()}
        self.methods = ["forward"] if self.module is not None else list(self.programs)
        if not self.methods:
            self.reference = Reference("none")

    def flat(self, method: str, inputs: Inputs) -> list[Any]:
        return self._signatures[method].flat(inputs)

    def nested(self, method: str, flat: list[Any]) -> Inputs:
        example = self._examples[method]
        leaves, spec = pytree.tree_flatten(example)
        # The file may take the keywords in another order than the example gives them.
        places = self.flat(method, pytree.tree_unflatten(range(len(leaves)), spec))
        by_place = dict(zip(places, flat, strict=True))
        inputs: Inputs = pytree.tree_unflatten([by_place[at] for at in range(len(leaves))], spec)
        return inputs

    def functional_graph(self, method: str, inputs: Inputs) -> ExportedProgram | None:
        """The reference as a graph that writes to nothing, if it can be exported."""
        try:
            with silenced():
                if self.module is None:
                    program = self.programs[method]
                else:
                    with ModelState(self.module).restored():
                        program = torch.export.export(self.module, *cloned(inputs))
                functional: ExportedProgram = program.run_decompositions({})
                return functional
        except Exception:
            return None
