"""The inputs that a bare program is run on, and any model that it is checked against."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from explorer.capture.noise import silenced
from explorer.errors import WrongType
from explorer.fx.model_state import ModelState
from explorer.fx.programs import cloned
from explorer.measure.reference import EagerModel, Inputs
from explorer.pipeline.bare.signature import Signature
from explorer.pipeline.calls.arguments import as_tuple, check_tensors, like_example
from explorer.pipeline.workload import Workload, by_method, exported
from explorer.record.measurements import Reference


class FileWorkload(Workload):
    """Its module or its programs are the reference's. A method with no `args` gets made-up ones."""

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
        if not isinstance(kwargs, Mapping | None):
            raise WrongType(f"kwargs must be a dict, not {type(kwargs).__name__}")
        methods = list(signatures)
        several = len(methods) > 1
        all_args = by_method("args", args, methods, keyed=several and isinstance(args, Mapping))
        all_kwargs = by_method("kwargs", kwargs or None, methods, keyed=several)
        all_checks = by_method(
            "check_inputs", checks or None, methods, keyed=isinstance(checks, Mapping)
        )
        given = {*all_args, *all_kwargs}
        self.made_up = tuple(m for m in methods if m not in given and signatures[m].names)
        self.inputs = {}
        for method, signature in signatures.items():
            example: Inputs = (
                (as_tuple("args", all_args.get(method, ())), dict(all_kwargs.get(method, {})))
                if method in given
                else signature.made_up()
            )
            others = (
                like_example(f"check_inputs[{at}]", each, example, [])
                for at, each in enumerate(all_checks.get(method, ()))
            )
            self.inputs[method] = cloned([example, *others])
            for at, each in enumerate(self.inputs[method]):
                check_tensors(f"check_inputs[{at - 1}]" if at else "args", each)


class FileReference(EagerModel):
    """The reference in eager mode, which may have only some of the file's methods, or none."""

    def __init__(self, workload: FileWorkload, signatures: Mapping[str, Signature]) -> None:
        super().__init__(workload.module, workload.programs)
        self._signatures = signatures
        self._examples = {method: inputs[0] for method, inputs in workload.inputs.items()}
        self.methods = {"forward"} if self.module is not None else set(self.programs)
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
