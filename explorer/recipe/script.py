"""Writes a recipe as plain ExecuTorch code that gives the same `.pte`.

The code defines `lower`. Where the model's source is known, it is a whole program too.
"""

import functools
import itertools
import keyword
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree
from torchao.quantization import FqnToConfig, IntxWeightOnlyConfig, PerAxis, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

from explorer.backends.calls import Call, evaluate
from explorer.fx.programs import with_forward
from explorer.recipe import flows
from explorer.recipe.model_code import ModelCode
from explorer.recipe.quantizing import Quantizing
from explorer.recipe.recipe import Recipe
from explorer.recipe.shared_state import with_shared_state_marked
from explorer.recipe.writer import Code, Writer, block, laid_out, root_of

# The script's own variables, which a `Dim` must not be called.
_TAKEN = {"args", "batch", "kwargs", "model", "name", "path", "program", "shapes", "state", "torch"}


@dataclass(frozen=True)
class Facts:
    """What a run showed of its model, so that its script holds only the steps that have an effect.

    Attributes:
        model: The float module, where there is one.
        declared_shapes: Each method's `dynamic_shapes`, as the model was first exported.
        quantized_shapes: The same, for the export after quantising.
        kernels: The modules that register the kernels which the program calls.
        batch_forms: The types of the calibration batches: `tuple`, `dict` or `Tensor`.
        state: The buffers that any method writes to.
        unseen_state: Those of them that `convert_pt2e` would take for constants.
    """

    model: torch.nn.Module | None = None
    declared_shapes: Mapping[str, Any] = field(default_factory=dict)
    quantized_shapes: Mapping[str, Any] = field(default_factory=dict)
    kernels: Sequence[str] = ()
    has_args: bool = True
    has_kwargs: bool = False
    batch_forms: frozenset[type] = frozenset()
    has_integer_scalars: bool = False
    state: Sequence[str] = ()
    unseen_state: Sequence[str] = ()
    has_data_files: bool = False


def script(
    recipe: Recipe,
    methods: Sequence[str],
    facts: Facts | None = None,
    code: ModelCode | None = None,
) -> str:
    """The source of a module that defines `lower(program, ...)` for this recipe.

    With `code` it also defines `main`, which loads and exports the model and writes the `.pte`.
    The user's own objects, such as a partitioner or a config, are parameters.
    """
    writer = Writer(writes_data=code is not None)
    text = _Script(recipe, methods, writer, facts or Facts(), code)
    parts = text.whole(code) if code else [text.lower()]
    head = [_docstring(code, runs=len(parts) > 2)] if code else []
    imports = "\n\n".join((*head, writer.import_block()))
    return "\n\n\n".join((imports, *writer.definitions, *parts)) + "\n"


def lower_function(recipe: Recipe, methods: Sequence[str], writer: Writer) -> str:
    """The definition of `lower` alone. Its imports and helpers are left in `writer`."""
    return _Script(recipe, methods, writer, Facts(), None).lower()


def _docstring(code: ModelCode, *, runs: bool) -> str:
    title = "".join(each for each in code.title if each.isprintable() and each not in '"\\')
    usage = "Run it as: python export.py OUT.pte" if runs else "Call `main` with your own objects."
    return f'"""{textwrap.fill(f"Exports {title} to ExecuTorch.", 97)}\n\n{usage}\n"""'


class _Script:
    """Writes the functions of one script."""

    def __init__(
        self,
        recipe: Recipe,
        methods: Sequence[str],
        writer: Writer,
        facts: Facts,
        code: ModelCode | None,
    ) -> None:
        self._recipe, self._methods, self._writer, self._facts = recipe, methods, writer, facts
        self._source = writer.source
        self._has_several = list(methods) != ["forward"]
        self._program = "programs" if self._has_several else "program"
        scheme = recipe.quantizing
        # torchao works on the model, so a script that has the model exports it only once.
        self._quantizes_first = bool(code and code.examples and scheme and scheme.config)
        self._takes_calibration = bool(
            scheme and scheme.quantizer and (code is None or facts.batch_forms)
        )

    def whole(self, code: ModelCode) -> list[str]:
        """`lower` and `main`; and the lines that call `main`, if it needs only the path."""
        writer, lower = self._writer, self.lower()
        given = list(writer.objects)
        for each in code.pasted:
            writer.pasted(each)
        writer.imports |= dict.fromkeys(code.imports)
        writer.kernels |= dict.fromkeys(code.kernels)
        body = [*code.lines, *self._exporting(code)]
        if self._takes_calibration:
            body += code.calibration
            given.append("calibration")
        body += ["", f"lowered = lower({', '.join((self._program, *given))})"]
        body += block('with open(path, "wb") as file:', ["lowered.write_to_file(file)"])
        if self._facts.has_data_files:
            body.append(f"lowered.write_tensor_data_to_file({writer.imported(Path)}(path).parent)")
        needed = [
            *writer.objects,
            *["calibration"] * (self._takes_calibration > bool(code.calibration)),
        ]
        main = laid_out(block(f"def main({', '.join(('path', *needed))}):", body))
        if needed:
            return [lower, main]
        writer.imports["import sys"] = None
        usage = block(
            "if len(sys.argv) != 2:", ['sys.exit(f"usage: python {sys.argv[0]} OUT.pte")']
        )
        # The argument is taken away, since the model's own file may read the command line.
        return [
            lower,
            main,
            laid_out(block('if __name__ == "__main__":', [*usage, "main(sys.argv.pop())"])),
        ]

    def _exporting(self, code: ModelCode) -> list[str]:
        if not code.examples:
            return []
        lines, strict = [], ", strict=True" if self._recipe.strict else ""
        if scheme := self._recipe.quantizing if self._quantizes_first else None:
            lines += self._torchao_on_the_model(scheme)
        shapes = code.shapes
        if shapes is None or self._quantizes_first:
            facts = self._facts
            given = facts.quantized_shapes if self._quantizes_first else facts.declared_shapes
            lines += self._dims(given)
            shapes = {method: self._source(each) for method, each in given.items() if each}
        calls = {
            method: self._export(self._module(method), example, shapes.get(method), strict)
            for method, example in code.examples.items()
        }
        return [*lines, self._assigned(calls)]

    def _module(self, method: str) -> str:
        if method == "forward":
            return "model"
        return f"{self._writer.pasted(with_forward)}(model, {self._source(method)})"

    def _export(self, module: str, example: str, shapes: str | None, strict: str = "") -> str:
        self._writer.imports["import torch"] = None
        dynamic = f", dynamic_shapes={shapes}" if shapes else ""
        return f"torch.export.export({module}, {example}{dynamic}{strict})"

    def _assigned(self, calls: Mapping[str, str]) -> str:
        values = {method: Code(call) for method, call in calls.items()}
        return (
            f"{self._program} = {self._source(values if self._has_several else values['forward'])}"
        )

    def _dims(self, shapes: Mapping[str, Any]) -> list[str]:
        """The lines that define these shapes' named axes, under the user's names where known."""

        def roots(given: Any) -> dict[str, Dim]:
            dims = (root_of(each) for each in pytree.tree_leaves(given) if isinstance(each, Dim))
            return {each.__name__: each for each in dims}

        declared = roots(dict(self._facts.declared_shapes))
        by_range = {(each.min, each.max): name for name, each in declared.items()}
        lines, variables = [], self._writer.dims
        for key, dim in roots(dict(shapes)).items():
            stem = key if key in declared else by_range.get((dim.min, dim.max), "size")
            names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(1)))
            taken = {*_TAKEN, *keyword.kwlist, *variables.values()}
            variables[key] = name = next(each for each in names if each not in taken)
            ends = {"min": dim.min, "max": dim.max}
            given = {end: size for end, size in ends.items() if isinstance(size, int) and size}
            lines.append(f"{name} = {self._source(Call(Dim, (name,), given))}")
        return lines

    def lower(self) -> str:
        """The definition of `lower`."""
        recipe, writer, methods = self._recipe, self._writer, self._methods
        writer.kernels |= dict.fromkeys((*recipe.modules, *self._facts.kernels))
        writer.imports[f"from executorch.exir import {recipe.entry}"] = None
        preparing = self._preparing()
        keywords = (f"{k}={self._source(v)}" for k, v in recipe.entry_arguments(methods).items())
        calls = [f"edge = {recipe.entry}({', '.join((self._program, *keywords))})"]
        for call in recipe.manager_calls(methods):
            calls.append(f"edge = edge.{call.name}({', '.join(map(self._source, call.args))})")
        if contexts := ", ".join(map(self._source, recipe.contexts())):
            calls = block(f"with {contexts}:", calls)
        config = recipe.emit_config()
        emitting = [f"return edge.to_executorch({self._source(config) if config else ''})"]
        if recipe.emits_without_grad:
            writer.imports["import torch"] = None
            emitting = block("with torch.no_grad():", emitting)
        body = [*preparing, *[""] * (len(preparing) > 2), *calls, *emitting]
        return laid_out(block(f"def lower({', '.join(self._parameters())}):", body))

    def _parameters(self) -> Iterator[str]:
        """A parameter for each of the user's objects. From the first None on, all are optional."""
        yield self._program
        is_optional = False
        for name, value in self._writer.objects.items():
            is_optional = is_optional or value is None
            yield f"{name}=None" if is_optional else name
        if self._takes_calibration:
            yield "calibration=None"

    def _preparing(self) -> list[str]:
        """The steps before lowering. torchao comes before the rewrites, and PT2E after them."""
        recipe, pasted = self._recipe, self._writer.pasted
        scheme = None if self._quantizes_first else recipe.quantizing
        lines = self._torchao(scheme) if scheme and scheme.config else []
        for rewrite in map(functools.partial, recipe.rewrites):
            call = Call(rewrite.func, (Code("program"),), rewrite.keywords, pasted=True)
            step = self._writer.source(call)
            for_each = f"programs = {{name: {step} for name, program in programs.items()}}"
            lines.append(for_each if self._has_several else f"program = {step}")
        if recipe.folds and self._methods[1:]:
            lines.append(f"programs = {pasted(with_shared_state_marked)}(programs)")
        return [*lines, *self._pt2e(scheme)] if scheme and scheme.quantizer else lines

    def _torchao(self, scheme: Quantizing) -> list[str]:
        """Quantise the model, which is then a parameter; or else each graph."""
        if self._facts.model is None:
            settings = {
                "keep_float": list(scheme.kept_float),
                "multiple_of": scheme.multiple_of > 1 and scheme.multiple_of,
                "embeddings": scheme.embeddings,
            }
            call = _call_of(flows.quantize_graph, Code("module"), scheme.config, **settings)
            steps = ["module = program.module()", self._source(call)]
            return self._for_each_program(steps, "module", "*program.example_inputs")
        self._writer.objects["model"] = ...
        self._writer.imports["import copy"] = None
        lines = ["model = copy.deepcopy(model)", *self._torchao_on_the_model(scheme)]
        shapes = self._facts.quantized_shapes
        lines += self._dims(shapes)
        calls = {}
        for method in self._methods:
            program = f"programs[{self._source(method)}]" if self._has_several else "program"
            calls[method] = self._export(
                self._module(method),
                f"*{program}.example_inputs",
                shapes.get(method) and self._source(shapes[method]),
                ", strict=True" if self._recipe.strict else "",
            )
        return [*lines, self._assigned(calls)]

    def _torchao_on_the_model(self, scheme: Quantizing) -> list[str]:
        module, model = self._facts.model, Code("model")
        assert module is not None
        in_float = scheme.left_in_float(module)
        if in_float or isinstance(evaluate(scheme.config), FqnToConfig):
            settings = {"keep_float": in_float, "embeddings": scheme.embeddings}
            return [
                self._source(_call_of(flows.quantize_modules, model, scheme.config, **settings))
            ]
        calls = [Call(quantize_, (model, scheme.config))]
        if scheme.embeddings:
            self._writer.imports["import torch"] = None
            is_table = Code("lambda module, name: isinstance(module, torch.nn.Embedding)")
            calls.insert(
                0,
                Call(
                    quantize_,
                    (
                        model,
                        Call(IntxWeightOnlyConfig, (torch.int8, Call(PerAxis, (0,)))),
                        is_table,
                    ),
                ),
            )
        return list(map(self._source, calls))

    def _pt2e(self, scheme: Quantizing) -> list[str]:
        facts, module, quantizer = self._facts, Code("module"), scheme.quantizer
        if scheme.embeddings:
            quantizer = Call(ComposableQuantizer, ([Call(EmbeddingQuantizer), quantizer],))
        marking = [_call_of(flows.keep_integers, module)] if facts.has_integer_scalars else []
        if scheme.kept_float:
            marking.append(_call_of(flows.keep_float, module, list(scheme.kept_float)))
        made = f"program.module({'' if scheme.check_guards else 'check_guards=False'})"
        steps = [f"module = {made}", *map(self._source, marking)] if marking else []
        preparing = Call(prepare_pt2e, (module if marking else Code(made), quantizer))
        has_kwargs = facts.has_kwargs or self._has_several
        steps += [
            f"prepared = {self._source(preparing)}",
            f"args, {'kwargs' if has_kwargs else '_'} = program.example_inputs",
            *block("with torch.no_grad():", self._calibrating(has_kwargs)),
        ]
        converting = Call(convert_pt2e, (Code("prepared"),))
        if facts.unseen_state:
            converting = _call_of(flows.convert_with_state, Code("prepared"), [*facts.unseen_state])
        example = "args, kwargs" if has_kwargs else "args"
        lines = self._for_each_program(steps, self._source(converting), example)
        if not facts.state:
            return lines
        holders = (
            "each in programs.values() for buffer in each"
            if self._has_several
            else "buffer in program"
        )
        return [
            "# Calibration writes to the model's state, which must start as it was.",
            f"state = [(buffer, buffer.clone()) for {holders}.buffers()]",
            *lines,
            *block("for buffer, start in state:", ["buffer.data.copy_(start)"]),
        ]

    def _calibrating(self, has_kwargs: bool) -> list[str]:
        """The lines that run `prepared` on the batches, in the form that they were given."""
        facts, keywords = self._facts, ", **kwargs" if has_kwargs else ""
        if not self._takes_calibration:
            return [f"prepared(*args{keywords})"]
        if not facts.batch_forms or (facts.batch_forms == {tuple} and facts.has_args):
            example, calls = "args", [f"prepared(*batch{keywords})"]
        elif facts.batch_forms == {torch.Tensor} and facts.has_args and not self._has_several:
            example, calls = "args[0]", [f"prepared(batch{keywords})"]
        elif facts.batch_forms == {dict} and not facts.has_args:
            example, calls = "kwargs", ["prepared(**{**kwargs, **batch})"]
        else:
            names = "program.module_call_graph[0].signature.forward_arg_names"
            call = f"{self._writer.pasted(flows.as_call)}(batch, names, program.example_inputs)"
            example, calls = (
                "args",
                [f"names = {names}", f"given, named = {call}", "prepared(*given, **named)"],
            )
        batches = f"[{example}] if calibration is None else calibration"
        if self._has_several:
            batches = f"(calibration or {{}}).get(name, [{example}])"
        return block(f"for batch in {batches}:", calls)

    def _for_each_program(self, steps: list[str], module: str, example: str) -> list[str]:
        """Lines that take each `program` through `steps`, and export `module` in its place."""
        shapes = {m: each for m, each in self._facts.quantized_shapes.items() if each}
        lines, written = self._dims(shapes), None
        if shapes:
            lines.append(
                f"shapes = {self._source(shapes if self._has_several else shapes['forward'])}"
            )
            written = "shapes.get(name)" if self._has_several else "shapes"
        again = self._export(module, example, written)
        if not self._has_several:
            return [*steps, *lines, f"program = {again}"]
        loop = block(
            "for name, program in programs.items():", [*steps, f"programs[name] = {again}"]
        )
        return [*lines, "programs = dict(programs)", *loop]


def _call_of(function: Callable[..., Any], *args: Any, **settings: Any) -> Call:
    """A call of a pasted function, without the settings that are off or empty."""
    return Call(
        function, args, {name: each for name, each in settings.items() if each}, pasted=True
    )
