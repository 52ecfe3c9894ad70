"""Runs the model in eager mode without changing it, to give the expected outputs."""

import contextlib
import copy
import pickle
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from explorer.devices.host import pickling
from explorer.fx import stored_weights
from explorer.fx.buffers import state_of, with_own_state
from explorer.fx.model_state import Attributes, ModelState
from explorer.fx.programs import Programs, cloned, stored_tensors, with_stored
from explorer.record.measurements import Reference

# Positional and keyword arguments.
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


@contextlib.contextmanager
def _as_exported() -> Iterator[None]:
    """Run a model as export does: no grad, and no fused transformer path, which zeroes padding."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)


@dataclass(frozen=True)
class Method:
    """One method of a module, to call. Methods of one module share its state."""

    module: Any
    name: str = "forward"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call it. `forward` goes through the module, and so through its hooks."""
        function = self.module if self.name == "forward" else getattr(self.module, self.name)
        return function(*args, **kwargs)


def _module(program: ExportedProgram, like: ExportedProgram, state: Collection[str] = ()) -> Any:
    """The program as a module. It is a copy of `like`, whose dequantised weights it uses."""
    weights = stored_weights.dequantized(like, state)
    return stored_weights.with_dequantized(program.module(), weights)


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided


def _memory_of(value: Any) -> int:
    return int(value.untyped_storage()._cdata) if _is_plain(value) else id(value)


def _is_expanded(tensor: torch.Tensor) -> bool:
    """Whether several elements share one place, so that torch refuses to write to it."""
    axes = zip(tensor.shape, tensor.stride(), strict=True) if _is_plain(tensor) else ()
    return any(size > 1 and not stride for size, stride in axes)


class _Graph:
    """An exported program as a module, with its own copies of the tensors that it may write to."""

    def __init__(self, program: ExportedProgram) -> None:
        unchanged = stored_weights.only_read(program.graph)
        stored = {**program.state_dict, **program.constants}
        written = (name for node, (name, _) in stored_tensors(program) if node not in unchanged)
        # One buffer may be a view of another.
        memory = {_memory_of(stored[name]) for name in written}
        self._originals = {n: each for n, each in stored.items() if _memory_of(each) in memory}
        # One deep copy keeps tied weights tied, and it refuses a tensor with a history.
        self._own = copy.deepcopy(
            {
                name: each if each.is_leaf else each.detach()
                for name, each in self._originals.items()
            }
        )
        by_id = {id(self._originals[name]): each for name, each in self._own.items()}
        own = with_stored(program, lambda _, value: by_id.get(id(value), value))
        self._module = _module(own, like=program)

    def reset(self) -> Any:
        """The module, as it was before any call."""
        with torch.no_grad():
            for name, own in self._own.items():
                if not _is_expanded(own):
                    own.copy_(self._originals[name])
        return self._module


class EagerModel:
    """The user's module in eager mode; or its exported graphs, where no module can be run.

    Attributes:
        programs: The exported programs, before any fix.
        methods: The names of the model's methods; by default those of `programs`.
        reference: Whether `outputs` has used the module or a graph.
        changed_attributes: The module's Python attributes that a call was seen to change.
    """

    def __init__(
        self, module: torch.nn.Module | None, programs: Programs, methods: Collection[str] = ()
    ) -> None:
        self.module, self.programs = module, programs
        self.methods = list(methods or programs or ["forward"])
        self.reference = Reference("program" if module is None else "model")
        self.changed_attributes: list[str] = []
        self._graphs: dict[str, _Graph] = {}
        # Inside `on_one_copy`: the copy of the model, once it is made.
        self._copies: list[Any] | None = None

    def flat(self, method: str, inputs: Inputs) -> list[Any]:
        """The inputs in the order that the program takes them."""
        from torch.fx._pytree import tree_flatten_spec

        try:
            return list(tree_flatten_spec(inputs, self.programs[method].call_spec.in_spec))
        except (KeyError, IndexError, RuntimeError, AssertionError):
            # They are not of the exported structure, which `inputs.mismatches` then reports.
            return pytree.tree_leaves(inputs)

    def nested(self, method: str, flat: list[Any]) -> Inputs:
        """Flat inputs as the args and kwargs that the model takes."""
        args, kwargs = pytree.tree_unflatten(flat, self.programs[method].call_spec.in_spec)
        return tuple(args), kwargs

    def outputs(self, method: str, inputs: Inputs) -> list[Any]:
        """The flat outputs of one call, which changes neither the model nor the inputs."""
        args, kwargs = cloned(inputs)
        is_first_on_its_copy = not self._copies
        with _as_exported(), self._disposable(method) as model:
            is_watched = self.reference.kind == "model" and is_first_on_its_copy
            attributes = Attributes(model.module) if is_watched else None
            # An output may be one of the model's own tensors, which are about to be put back.
            outputs = list(cloned(pytree.tree_leaves(model(*args, **kwargs))))
            if attributes:
                changed = (*self.changed_attributes, *attributes.changed())
                self.changed_attributes = list(dict.fromkeys(changed))
            return outputs

    @contextlib.contextmanager
    def in_sequence(
        self, *, shared: bool = True, by_name: Collection[str] = ()
    ) -> Iterator[dict[str, Method]]:
        """Yield the methods, which keep their state from call to call.

        The model is unchanged afterwards. The arguments are those of `with_own_state`.
        """
        with _as_exported():
            if self.module is not None:
                with self._disposable(self.methods[0]) as first:
                    if self.reference.kind == "model":
                        yield {method: Method(first.module, method) for method in self.methods}
                        return
            programs = with_own_state(self.programs, shared=shared, by_name=by_name)
            state = state_of(self.programs)
            yield {
                method: Method(_module(program, like=self.programs[method], state=state))
                for method, program in programs.items()
            }

    @contextlib.contextmanager
    def on_one_copy(self) -> Iterator[None]:
        """Let the block's calls of `outputs` share a copy of a model that has no state."""
        self._copies = []
        try:
            yield
        finally:
            self._copies = None

    @contextlib.contextmanager
    def _disposable(self, method: str) -> Iterator[Method]:
        """Yield a copy of the model; or the model itself, with its state restored afterwards."""
        if self._copies:
            yield Method(self._copies[0], method)
        elif self.module is not None and (state := ModelState(self.module)).is_tied_to_original:
            with state.restored(values=True):
                yield Method(self.module, method)
        else:
            yield self._fresh(method)

    def _fresh(self, method: str) -> Method:
        if self.reference.kind == "model":
            try:
                duplicate = copy.deepcopy(self.module)
            except Exception as error:
                why = f"the model cannot be copied ({type(error).__name__}: {error})"
                self.reference = Reference("stand_in", why)
            else:
                if self._copies is not None:
                    self._copies.append(duplicate)
                return Method(duplicate, method)
        if method not in self._graphs:
            self._graphs[method] = _Graph(self.programs[method])
        return Method(self._graphs[method].reset())

    def release(self) -> None:
        """Let go of the modules that were made of its graphs, with their dequantised weights."""
        self._graphs.clear()

    def save_module(self, folder: Path) -> dict[str, Path]:
        """Pickle the module for a child process to load, and return its path by method.

        A file is written weight by weight, where bytes would hold a copy of them all.
        """
        path = folder / "module.pt"
        torch.save(self.module, path, pickling, pickle.HIGHEST_PROTOCOL)
        return dict.fromkeys(self.methods, path)
