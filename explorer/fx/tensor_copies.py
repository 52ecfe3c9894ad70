"""Programs' weights and example inputs, kept as they were while their owner goes on."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from explorer.fx.programs import Programs, all_detached, lowered_modules


class TensorCopies:
    def __init__(self) -> None:
        # By the original's id. The original is kept too, so that its id is not used again.
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def take(self, programs: Programs) -> None:
        for program in programs.values():
            for tensor in pytree.tree_leaves(_tensors_of(program)):
                if isinstance(tensor, torch.Tensor) and id(tensor) not in self._pairs:
                    duplicate = tensor.detach().clone()
                    if isinstance(tensor, torch.nn.Parameter):
                        duplicate = torch.nn.Parameter(duplicate, tensor.requires_grad)
                    self._pairs[id(tensor)] = (tensor, duplicate)

    def put_in(self, programs: Programs) -> Programs:
        """These programs, with each tensor as it was taken."""
        copies = all_detached(programs)
        for duplicate in copies.values():
            held = pytree.tree_map_only(torch.Tensor, self._as_it_was, _tensors_of(duplicate))
            duplicate._state_dict, duplicate._constants, duplicate._example_inputs = held
        return copies

    def put_in_delegates(self, programs: Programs) -> Programs:
        """As `put_in`, and in their delegates' graphs too. The programs' graphs must be ours."""
        for lowered in (each for program in programs.values() for each in lowered_modules(program)):
            lowered._original_exported_program = self.put_in({"": lowered.original_module})[""]
        return self.put_in(programs)

    def changed_weights(self, edge_programs: Programs) -> Iterator[str]:
        """The names of those with other values now, but for state that the model itself writes."""
        for program in edge_programs.values():
            state = set(program.graph_signature.buffers_to_mutate.values())
            for name, now in {**program.state_dict, **program.constants}.items():
                is_weight = type(now) in (torch.Tensor, torch.nn.Parameter) and name not in state
                if is_weight and not bytes_of(now).equal(bytes_of(self._as_it_was(now))):
                    yield name

    def _as_it_was(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._pairs[id(tensor)][1] if id(tensor) in self._pairs else tensor


def _tensors_of(program: ExportedProgram) -> tuple[Any, Any, Any]:
    return program.state_dict, program.constants, program.example_inputs


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike its values, these equal themselves even where they hold a NaN."""
    return tensor.detach().contiguous().flatten().view(torch.uint8)
