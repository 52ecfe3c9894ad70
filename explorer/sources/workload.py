"""The model and its inputs, checked and put in one form."""

import copy
import dataclasses
import inspect
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.export import ExportedProgram

from explorer.arguments import Settings
from explorer.errors import MissingFile, WrongType, WrongValue, unknown
from explorer.fx import sizes
from explorer.fx.programs import Programs, module_of
from explorer.recipe.model_code import ModelCode
from explorer.recipe.recipe import Recipe
from explorer.sources import forms
from explorer.sources.calibration import Calibration, is_given
from explorer.sources.calls import as_tuple, check_tensors, like_example, planned
from explorer.sources.defaults import Defaults, suits_llm_ops, why_no_llm_ops
from explorer.sources.eager import EagerModel, Inputs
from explorer.sources.float_model import FloatModel
from explorer.sources.generation import Generation, runner_steps
from explorer.sources.lengths import Lengths
from explorer.sources.spooled import SpooledInputs

if TYPE_CHECKING:
    # It imports transformers, which is optional.
    from explorer.sources.hub.loading import Pretrained

_MODELS = "an nn.Module, an ExportedProgram, a {method: ExportedProgram} dict or a .pt2 path"
_WITH_LLM_OPS = "Attention uses ExecuTorch's custom_sdpa and update_cache"
_WITHOUT_LLM_OPS = "Attention is in plain ops, which are slower than ExecuTorch's own"
_HINTS = {
    ".etrun": "; open a saved run with explorer.load",
    ".pte": "; a .pte cannot be lowered again, and explorer.explore opens one",
}


class Workload:
    """A model with the inputs to run it on. It takes `explore`'s arguments of the same names.

    Attributes:
        module: The `nn.Module`, or None for a model that came already exported.
        programs: The exported programs by method. Empty until a module has been exported.
        examples: The example inputs by method. They are the caller's own tensors, since their
            strides, `requires_grad` and aliasing all change what is exported.
        inputs: For each method, copies of the example and then of the check inputs.
        calibration: The batches of each method that was given any.
        reference: The float model, for a model that came quantised.
        steps: Copies of `calls`.
        dynamic_shapes: By method, for those that were given any.
        last_exported: The method whose export began last, and so the one that failed, if any did.
        code: How a script makes the model, where its source is known.
        generation: How a language model is made to write text.
        chosen, defaults: For a model given by name: a description of how it was set up, and what
            it adds to a recipe.
        stand_in: A module that is exported in place of `module`, and computes the same.
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        kwargs: Any = None,
        dynamic_shapes: Any = None,
        check_inputs: Any = (),
        calibration: Any = (),
        reference: Any = None,
        calls: Any = (),
        methods: Mapping[str, Any] | None = None,
    ) -> None:
        self.module = model if isinstance(model, torch.nn.Module) else None
        self.programs: Programs = {} if self.module is not None else exported(model)
        self.title = _title(model, self.programs)
        if self.programs and dynamic_shapes is not None:
            raise WrongValue("dynamic_shapes has no effect on a model that is already exported")
        names = list(self.programs) or ["forward"]
        if methods:
            names, (args, kwargs) = list(methods), self._examples_of(methods, args, kwargs)
        is_keyed = names[1:] or (isinstance(dynamic_shapes, Mapping) and [*dynamic_shapes] == names)
        self.dynamic_shapes = _by_method(
            "dynamic_shapes", dynamic_shapes, names, keyed=bool(is_keyed)
        )
        by_name = bool(methods) or isinstance(model, Mapping)
        self._take_inputs(names, args, kwargs, check_inputs, by_name=by_name)
        self.steps = planned(() if calls is None else calls, names, self._form)
        self.last_exported = names[0]
        self.code: ModelCode | None = None
        self.generation: Generation | None = None
        self.chosen, self.example_is_made_up, self.defaults = "", False, Defaults()
        self.steps_are_made_up = False
        self.stand_in: torch.nn.Module | None = None
        self._pretrained: Pretrained | None = None
        self.calibration = self._calibration(calibration)
        self.reference = None if reference is None else self._reference(reference)
        self._own_float_model: FloatModel | None = None

    @classmethod
    def of_pretrained(cls, found: "Pretrained", *more: Any) -> "Workload":
        """The workload of a Hugging Face model. `more` are the arguments from `check_inputs` on."""
        workload = cls(
            found.module, None, None, found.dynamic_shapes, *more, methods=found.examples
        )  # type: ignore[misc]
        workload.title, workload.chosen, workload.code = found.title, found.chosen, found.code
        workload.example_is_made_up, workload.defaults = found.is_made_up, found.defaults
        workload._pretrained, workload.generation = found, found.generation
        if not workload.steps:
            workload.steps, workload.steps_are_made_up = found.steps, found.is_made_up
        elif found.generation:
            workload.generation = dataclasses.replace(found.generation, tokens=())
        return workload

    @property
    def to_export(self) -> torch.nn.Module | None:
        """The module that is exported."""
        return self.module if self.stand_in is None else self.stand_in

    def set_up_for(self, recipe: Recipe, settings: Settings) -> None:
        """Choose the form in which a language model is exported for this recipe."""
        if (found := self._pretrained) is None or (fused := found.with_llm_ops) is None:
            return
        stand_in, remark = None, ""
        if suits_llm_ops(recipe):
            why_not = why_no_llm_ops(settings) or fused.why_not
            stand_in = None if why_not else fused.module
            remark = f" {_WITHOUT_LLM_OPS}: {why_not}." if why_not else f" {_WITH_LLM_OPS}."
        if stand_in is not self.stand_in:
            self.stand_in, self.programs, self._own_float_model = stand_in, {}, None
        self.chosen = found.chosen + remark

    def code_for(self, recipe: Recipe, settings: Settings) -> ModelCode | None:
        """How a script makes the module that this recipe exports."""
        fused = self._pretrained and self._pretrained.with_llm_ops
        if (
            self.code
            and fused
            and suits_llm_ops(recipe)
            and not (fused.why_not or why_no_llm_ops(settings))
        ):
            return dataclasses.replace(
                self.code,
                lines=fused.code.lines,
                pasted=fused.code.pasted,
                kernels=fused.code.kernels,
            )
        return self.code

    def step_as_a_runner(self, metadata: Mapping[str, Any]) -> None:
        """Give a model with the LLM runner's metadata and no `calls` its usual steps."""
        if not self.steps and (example := self.examples.get("forward")):
            self.generation, self.steps = runner_steps(example, metadata) or (None, [])
            self.steps_are_made_up = True

    def alone(self, method: str) -> "Workload":
        """A workload, to be exported afresh, whose `forward` is this method of the module."""
        assert self.module is not None
        return self.variant(
            module=module_of(self.module, method),
            examples={"forward": self.examples[method]},
            inputs={"forward": self.inputs[method]},
            dynamic_shapes={"forward": self.dynamic_shapes.get(method)},
            steps=[],
        )

    def variant(self, **changes: Any) -> "Workload":
        """A copy with these attributes changed. Unless given `programs`, it is exported afresh."""
        duplicate = copy.copy(self)
        vars(duplicate).update({"programs": {}, "calibration": {}} | changes)
        return duplicate

    def float_model(self, *, quantizing: bool) -> FloatModel | None:
        """The float model: this one if the run is `quantizing` it, and otherwise any reference."""
        if quantizing and self._own_float_model is None:
            self._own_float_model = FloatModel(self.module, self.programs, self.inputs)
        return self._own_float_model if quantizing else self.reference

    def lengths(self, method: str) -> Lengths | None:
        """The dynamic axes of an exported method, if it has any and an example."""
        if not self.inputs.get(method) or method not in self.programs:
            return None
        flat, declared = EagerModel(None, self.programs).flat, {}
        if self.module is not None and (shapes := self.dynamic_shapes.get(method)):
            example, module = self.examples[method], module_of(self.module, method)
            declared = dict(sizes.declared_ranges(module, example, flat(method, example), shapes))
        found = sizes.DynamicSizes(self.programs[method], declared)
        point = found.point_of(flat(method, self.inputs[method][0]))
        return Lengths(found, point) if point else None

    def error_on_example(self) -> str | None:
        """The first line of the error that the module raises on its example, if it raises one."""
        model = EagerModel(self.module, {})
        try:
            model.outputs("forward", self.examples["forward"])
        except (Exception, SystemExit) as error:
            # A model that cannot be copied was not called.
            if model.reference.kind == "model":
                return f"{type(error).__name__}: {error}".partition("\n")[0]
        return None

    def module_names(self) -> list[str]:
        """The dotted name of every submodule."""
        if self.module is not None:
            return [name for name, _ in self.module.named_modules(remove_duplicate=False) if name]
        entries = (entry for each in self.programs.values() for entry in each.module_call_graph)
        return [entry.fqn for entry in entries if entry.fqn]

    def _examples_of(self, methods: Mapping[str, Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Check `methods`, and return the `args` and `kwargs` that it stands for."""
        if self.module is None:
            raise WrongValue("methods is for an nn.Module; this model is already exported")
        if args is not None:
            raise WrongValue("with methods, leave out args: give forward's example in methods too")
        for name in methods:
            if isinstance(function := getattr(self.module, name, None), torch.nn.Module):
                raise WrongValue(f"{name} is a submodule. Give the model a method that calls it.")
            if not callable(function):
                own = set(dir(type(self.module))) - set(dir(torch.nn.Module)) | {"forward"}
                raise unknown(
                    f"method of {self.title}:", name, sorted(n for n in own if n[0] != "_")
                )
        has_several = len(methods) > 1
        further = _by_method("kwargs", kwargs or None, list(methods), keyed=has_several)
        named = {
            m: {**(e if isinstance(e, Mapping) else {}), **further.get(m, {})}
            for m, e in methods.items()
        }
        placed = {m: () if isinstance(each, Mapping) else each for m, each in methods.items()}
        return placed, named if has_several else next(iter(named.values()))

    def _take_inputs(
        self, methods: list[str], args: Any, kwargs: Any, check_inputs: Any, *, by_name: bool
    ) -> None:
        """Set `examples` and `inputs`. With `by_name`, `args` may be a dict by method."""
        if not isinstance(kwargs, Mapping | None):
            raise WrongType(f"kwargs must be a dict, not {type(kwargs).__name__}")
        args_are_keyed = by_name and isinstance(args, Mapping)
        all_args = _by_method("args", args, methods, keyed=args_are_keyed)
        all_kwargs = _by_method("kwargs", kwargs or None, methods, keyed=len(methods) > 1)
        checks = None if _is_empty(check_inputs) else check_inputs
        if isinstance(checks, Mapping) and any(map(torch.is_tensor, checks.values())):
            checks = [checks]
        all_checks = _by_method("check_inputs", checks, methods, keyed=isinstance(checks, Mapping))
        examples = {m: self._example(m, all_args.get(m), all_kwargs.get(m)) for m in methods}
        self.examples = {method: example for method, example in examples.items() if example}
        self.inputs = {m: self._inputs(m, all_checks.get(m, ())) for m in methods}

    def _calibration(self, given: Any) -> dict[str, Calibration]:
        methods = list(self.inputs)
        keyed = isinstance(given, Mapping) and (len(methods) > 1 or set(given) == set(methods))
        batches_of = _by_method(
            "calibration", given if is_given(given) else None, methods, keyed=keyed
        )
        is_fixed = not self.dynamic_shapes and not any(
            program.range_constraints for program in self.programs.values()
        )
        return {
            method: Calibration(
                batches, self.examples[method], self._parameters(method), sizes_are_fixed=is_fixed
            )
            for method, batches in batches_of.items()
            if method in self.examples
        }

    def _parameters(self, method: str) -> list[str]:
        if self.module is not None:
            return _named_parameters(getattr(self.module, method))
        signature = self.programs[method].module_call_graph[0].signature
        return list((signature and signature.forward_arg_names) or ())

    def _reference(self, given: Any) -> FloatModel:
        module = given if isinstance(given, torch.nn.Module) else None
        programs = {} if module is not None else exported(given, "reference")
        reference = FloatModel(module, programs, self.inputs)
        reference.check_against(EagerModel(self.module, self.programs))
        return reference

    def _inputs(self, method: str, checks: Any) -> Sequence[Inputs]:
        if not isinstance(checks, Iterable) or isinstance(checks, torch.Tensor | Mapping | str):
            raise WrongType(
                "check_inputs must be a list or another iterable of argument tuples or keyword "
                f"dicts, not {type(checks).__name__}"
            )
        example = self.examples.get(method)
        first = [self._fitting("args", method, example)] if example else []
        rest = (self._form(f"check_inputs[{at}]", method, e) for at, e in enumerate(checks))
        inputs = SpooledInputs(itertools.chain(first, rest))
        if isinstance(checks, Iterator) and len(inputs) == len(first):
            raise WrongValue("check_inputs gave no input; a generator can be used only once")
        return inputs

    def _form(self, name: str, method: str, given: Any) -> Inputs:
        example = self.examples.get(method)
        inputs = like_example(name, given, example, self._parameters(method))
        return self._fitting(name, method, inputs)

    def _fitting(self, name: str, method: str, inputs: Inputs) -> Inputs:
        check_tensors(name, inputs)
        if self.module is not None:
            _check_fit(name, inputs, getattr(self.module, method), f"{self.title}.{method}")
        return inputs

    def _example(self, method: str, args: Any, kwargs: Any) -> Inputs | None:
        if args is not None or kwargs:
            return as_tuple("args", () if args is None else args), dict(kwargs or {})
        if self.module is not None:
            raise WrongType("args is needed to export a module: pass a tuple of example inputs")
        stored = self.programs[method].example_inputs
        return (tuple(stored[0]), dict(stored[1] or {})) if stored else None


def _named_parameters(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return []  # A scripted or built-in forward has no signature.


def _check_fit(name: str, inputs: Inputs, function: Any, title: str) -> None:
    try:
        inspect.signature(function).bind(*inputs[0], **inputs[1])
    except TypeError as error:
        raise WrongType(f"{name} does not fit {title}: {error}") from None
    except ValueError:
        pass  # A scripted or built-in forward has no signature to check.


def _title(model: Any, programs: Programs) -> str:
    if isinstance(model, torch.nn.Module):
        return type(model).__name__.removeprefix("Parametrized")
    if isinstance(model, str | os.PathLike):
        return Path(model).stem
    return _exported_class(programs)


def _exported_class(programs: Programs) -> str:
    """The class of the module that was exported."""
    stacks = (
        node.meta.get("nn_module_stack") for node in next(iter(programs.values())).graph.nodes
    )
    roots = Counter(next(iter(stack.values()))[1] for stack in stacks if stack)
    kind = max(roots, key=roots.__getitem__, default="model")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple | Mapping) and not value)


def _by_method(name: str, value: Any, methods: list[str], *, keyed: bool) -> Mapping[str, Any]:
    if value is None:
        return {}
    if not (keyed and isinstance(value, Mapping)):
        if len(methods) > 1:
            raise WrongType(
                f"with several methods, {name} must be a dict by method: {', '.join(methods)}"
            )
        return {methods[0]: value}
    if unexpected := [key for key in value if key not in methods]:
        raise WrongValue(
            f"{name} names the method {unexpected[0]!r}. Choose from: {', '.join(methods)}."
        )
    return dict(value)


def exported(model: Any, name: str = "model") -> Programs:
    """The programs by method, from a program, a dict of them or a `.pt2`. `name` is for errors."""
    if isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        if not path.is_file():
            raise MissingFile(f"{name}: there is no file at {path}{forms.hint(str(model))}")
        if path.suffix != ".pt2":
            hint = _HINTS.get(path.suffix, "")
            raise WrongValue(f"{name} must be {_MODELS}, not {path.name}{hint}")
        try:
            return {"forward": torch.export.load(path)}
        except Exception as error:
            raise WrongValue(
                f"{name}: torch.export.load cannot read {path.name}: {error}"
            ) from error
    if isinstance(model, ExportedProgram):
        return {"forward": model}
    if (
        isinstance(model, Mapping)
        and model
        and all(isinstance(k, str) and isinstance(p, ExportedProgram) for k, p in model.items())
    ):
        return dict(model)
    raise WrongType(f"{name} must be {_MODELS}, not {type(model).__name__}")
