"""The model and its inputs, checked and put in one form."""

import inspect
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from explorer.capture.exported import Programs
from explorer.capture.exporting import cloned
from explorer.measure.reference import Inputs

_MODELS = "an nn.Module, an ExportedProgram, a {method: ExportedProgram} dict or a .pt2 path"


class Subject:
    """`programs` is empty until a module has been exported."""

    def __init__(
        self, model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, check_inputs: Any
    ) -> None:
        self.module = model if isinstance(model, torch.nn.Module) else None
        self.programs: Programs = {} if self.module is not None else _programs(model)
        self.dynamic_shapes = dynamic_shapes
        if self.module is not None:
            self.title = type(model).__name__.removeprefix("Parametrized")
        else:
            self.title = (
                Path(model).stem
                if isinstance(model, str | os.PathLike)
                else title_of(self.programs)
            )
        if self.programs and dynamic_shapes is not None:
            raise ValueError("dynamic_shapes has no effect on a model that is already exported")
        methods = list(self.programs) or ["forward"]
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
        several = isinstance(model, Mapping)
        all_args = _by_method("args", args, methods, keyed=several and isinstance(args, Mapping))
        all_kwargs = _by_method("kwargs", kwargs or None, methods, keyed=len(methods) > 1)
        all_checks = _by_method(
            "check_inputs",
            None if _is_empty(check_inputs) else check_inputs,
            methods,
            keyed=isinstance(check_inputs, Mapping),
        )
        self.inputs = {
            m: self._inputs(m, all_args.get(m), all_kwargs.get(m), all_checks.get(m, ()))
            for m in methods
        }

    def _inputs(self, method: str, args: Any, kwargs: Any, checks: Any) -> list[Inputs]:
        if not isinstance(checks, list | tuple):
            raise TypeError(
                f"check_inputs must be a list of argument tuples, not {type(checks).__name__}"
            )
        if args is not None or kwargs:
            example = (_as_tuple("args", () if args is None else args), dict(kwargs or {}))
        elif self.module is not None:
            raise TypeError("args is needed to export a module: pass a tuple of example inputs")
        else:
            example = self.programs[method].example_inputs
        keywords = dict(example[1] or {}) if example else {}
        found = [
            *([(tuple(example[0]), keywords)] if example else []),
            *((_as_tuple("each of check_inputs", each), keywords) for each in checks),
        ]
        for number, (positional, named) in enumerate(found if self.module is not None else ()):
            try:
                inspect.signature(self.module.forward).bind(*positional, **named)  # type: ignore[union-attr]
            except TypeError as error:
                which = f"check_inputs[{number - 1}]" if number else "args"
                raise TypeError(f"{which} does not fit {self.title}.forward: {error}") from None
            except ValueError:
                continue  # A scripted or built-in forward has no signature to check.
        return cloned(found)  # type: ignore[no-any-return]


def title_of(programs: Programs) -> str:
    """The class of the module that was exported."""
    stacks = (
        node.meta.get("nn_module_stack") for node in next(iter(programs.values())).graph.nodes
    )
    roots = Counter(next(iter(stack.values()))[1] for stack in stacks if stack)
    kind = max(roots, key=roots.__getitem__, default="model")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple | Mapping) and not value)


def _as_tuple(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return (value,)
    if not isinstance(value, list | tuple):
        hint = "; pass keyword inputs as kwargs" if isinstance(value, Mapping) else ""
        raise TypeError(
            f"{name} must be a tuple of inputs, a list or one tensor, not "
            f"{type(value).__name__}{hint}"
        )
    return tuple(value)


def _by_method(name: str, value: Any, methods: list[str], *, keyed: bool) -> Mapping[str, Any]:
    if value is None:
        return {}
    if not keyed:
        if len(methods) > 1:
            raise TypeError(
                f"with several methods, {name} must be a dict by method: {', '.join(methods)}"
            )
        return {methods[0]: value}
    if strangers := [key for key in value if key not in methods]:
        raise ValueError(
            f"{name} names the method {strangers[0]!r}. Choose from: {', '.join(methods)}."
        )
    return dict(value)


def _programs(model: Any) -> Programs:
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"model: there is no file at {path}")
        if path.suffix != ".pt2":
            hint = "; open a saved run with explorer.load" * (path.suffix == ".etrun")
            raise ValueError(f"model must be {_MODELS}, not {path.name}{hint}")
        try:
            return {"forward": torch.export.load(path)}
        except Exception as error:
            raise ValueError(
                f"model: torch.export.load cannot read {path.name}: {error}"
            ) from error
    if isinstance(model, ExportedProgram):
        return {"forward": model}
    if (
        isinstance(model, Mapping)
        and model
        and all(isinstance(k, str) and isinstance(p, ExportedProgram) for k, p in model.items())
    ):
        return dict(model)
    raise TypeError(f"model must be {_MODELS}, not {type(model).__name__}")
