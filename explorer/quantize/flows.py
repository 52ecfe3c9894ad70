"""Quantises every method of a model, by the PT2E flow or by torchao's.

`recipe/script.py` writes the same steps as code, and tests hold the two to the same bytes.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e
from torchao.quantization.pt2e.quantizer import ComposableQuantizer
from torchao.quantization.pt2e.quantizer.embedding_quantizer import EmbeddingQuantizer

from explorer.backends.calls import evaluate
from explorer.fx import buffers
from explorer.fx.programs import Programs, cloned, module_of
from explorer.recipe import flows
from explorer.recipe.quantizing import Quantizing
from explorer.recipe.reexport import exported_like

# A method's name, its quantised program, and the `dynamic_shapes` which that was exported with.
Quantized = tuple[str, ExportedProgram, Any]


def by_pt2e(
    programs: Programs, scheme: Quantizing, batches: Callable[[str], Iterable[Any]]
) -> Iterator[Quantized]:
    """Prepare, calibrate, convert and export each method, on the state that the last one left."""
    names = buffers.state_of(programs)
    # Calibration writes to the model's own state, and the program must start as the model does.
    state = [(buffer, buffer.clone()) for each in programs.values() for buffer in each.buffers()]
    try:
        for method, program in programs.items():
            quantizer = evaluate(scheme.quantizer)
            module = program.module(check_guards=scheme.check_guards)
            if scheme.embeddings:
                quantizer = ComposableQuantizer([EmbeddingQuantizer(), quantizer])
            flows.keep_integers(module)
            flows.keep_float(module, scheme.kept_float)
            prepared = prepare_pt2e(module, quantizer)
            _calibrate(prepared, program, batches(method))
            yield method, *exported_like(program, flows.convert_with_state(prepared, names))
    finally:
        with torch.no_grad():
            for buffer, start in state:
                if not buffer.equal(start):
                    buffer.copy_(start)


def made_float(programs: Programs, scheme: Quantizing) -> Iterator[Node]:
    """The integer arithmetic whose number the quantiser would turn into a tensor of floats."""
    for program in programs.values():
        module = program.module(check_guards=scheme.check_guards)
        if calls := list(filter(flows.has_integer_scalar, module.graph.nodes)):
            evaluate(scheme.quantizer).transform_for_annotation(module)
            yield from (each for each in calls if type(each.args[1]) is not int)


def _calibrate(prepared: Any, program: ExportedProgram, batches: Iterable[Any]) -> None:
    signature: Any = program.module_call_graph[0].signature
    with torch.no_grad():
        for batch in batches:
            call = flows.as_call(batch, signature.forward_arg_names or (), program.example_inputs)
            args, kwargs = cloned(call)
            prepared(*args, **kwargs)


def by_torchao(
    programs: Programs, model: torch.nn.Module | None, scheme: Quantizing, *, strict: bool
) -> Iterator[Quantized]:
    """Quantise a copy of the model, or else each graph, and export as `programs` were."""
    config = evaluate(scheme.config)
    if model is not None:
        model = copy.deepcopy(model)
        flows.quantize_modules(model, config, scheme.left_in_float(model), scheme.embeddings)
    for method, program in programs.items():
        if model is not None:
            yield method, *exported_like(program, module_of(model, method), strict)
            continue
        module = program.module()
        flows.quantize_graph(
            module, config, scheme.kept_float, scheme.multiple_of, scheme.embeddings
        )
        yield method, *exported_like(program, module)
