"""The inputs that a bare program is run on, and any model that it is checked against."""

from collections.abc import Mapping
from typing import Any

import torch

from explorer.errors import WrongType
from explorer.fx.programs import cloned
from explorer.measure.reference import EagerModel, Inputs
from explorer.pipeline.bare.signature import Signature
from explorer.pipeline.calls.arguments import as_tuple, like_example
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


class FileReference(EagerModel):
    """The reference in eager mode, which may have only some of the file's methods, or none."""

    def __init__(self, workload: FileWorkload, signatures: Mapping[str, Signature]) -> None:
        super().__init__(workload.module, workload.programs)
        self._signatures = signatures
        self.methods = {"forward"} if self.module is not None else set(self.programs)
        if not self.methods:
            self.reference = Reference("none")

    def flat(self, method: str, inputs: Inputs) -> list[Any]:
        return self._signatures[method].flat(inputs)
