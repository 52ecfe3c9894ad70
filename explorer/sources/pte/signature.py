"""A method's inputs and outputs, as a file describes them."""

import re
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type
from torch.utils import _pytree as pytree

from explorer.capture import program_files
from explorer.record.graph import Input
from explorer.sources.eager import Inputs


class Signature:
    """A serialised method's inputs, and how they nest into arguments.

    The file keeps the nesting, but a container class of the model's own cannot be rebuilt.

    Attributes:
        names: The names of the flat inputs. The file holds only those of keyword arguments.
        output_count: The number of outputs, without the mutated inputs that precede them.
    """

    def __init__(self, plan: Any) -> None:
        self._method, self._values = plan.name, [plan.values[each].val for each in plan.inputs]
        nesting, count = plan.container_meta_type, len(self._values)
        spec = _loaded(nesting.encoded_inp_str)
        self._spec = spec if spec and spec.num_leaves == count else None
        returned = _loaded(nesting.encoded_out_str)
        self.output_count = returned.num_leaves if returned else len(plan.outputs)
        self.names = [f"input {at}" for at in range(count)]
        for keyword, places in self._nested(list(range(count)))[1].items():
            if isinstance(places, int):
                self.names[places] = keyword

    def inputs(self) -> list[Input]:
        """The record's description of each flat input."""
        return [self._input(at, value) for at, value in enumerate(self._values)]

    def flat(self, inputs: Inputs) -> list[Any]:
        """`(args, kwargs)` as the flat list that the method takes, with keywords in its order."""
        if self._spec and set(inputs[1]) == set(self._spec.child(1).context):
            keywords = {name: inputs[1][name] for name in self._spec.child(1).context}
            inputs = (inputs[0], keywords)
        return pytree.tree_leaves(inputs)

    def made_up(self) -> Inputs:
        """Inputs that fit the method: random floats, and ones for integers.

        Ones are valid both as indices and as a mask.
        """
        generator = torch.Generator().manual_seed(0)

        def like(value: Any) -> Any:
            if not isinstance(value, schema.Tensor):
                return next(iter(vars(value).values()), None)
            dtype = get_scalar_type(value.scalar_type)
            tensor = torch.empty_permuted(value.sizes, list(value.dim_order), dtype=dtype)
            if not dtype.is_floating_point:
                return tensor.fill_(1)
            return tensor.copy_(torch.randn(value.sizes, generator=generator))

        return self._nested(list(map(like, self._values)))

    def _nested(self, leaves: list[Any]) -> Inputs:
        args, kwargs = pytree.tree_unflatten(leaves, self._spec) if self._spec else (leaves, {})
        return tuple(args), kwargs

    def _input(self, at: int, value: Any) -> Input:
        if not isinstance(value, schema.Tensor):
            return Input(self._method, at, self.names[at], None, program_files.value_text(value))
        order = tuple(axis for axis in value.dim_order if value.sizes[axis] != 1)
        shape, dtype = program_files.shape_of(value), program_files.dtype_of(value)
        return Input(self._method, at, self.names[at], shape, dtype, order)


def _loaded(text: str) -> Any:
    """The `TreeSpec` in this text, if it has only tuples, lists and dicts; otherwise None.

    Loading any other kind may import a module that the file names.
    """
    kinds = set(re.findall(r'"type": *"([^"]*)"', text))
    if (
        not kinds <= {"builtins.tuple", "builtins.list", "builtins.dict"}
        or "\\u" in text
        or "__enum__" in text
    ):
        return None
    try:
        return pytree.treespec_loads(text)
    except (ValueError, KeyError, TypeError):
        return None
