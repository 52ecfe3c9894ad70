"""The plain pipeline, which gives the tests their expected values, and short ways to explore."""

import dataclasses
import functools
import importlib
from pathlib import Path

import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import LoweredBackendModule

import explorer
from explorer.analysis.tables import TABLES
from explorer.arguments import Arguments
from explorer.pipeline import preparing

ROOT = Path(__file__).parents[1]
QUICK = {"benchmark_seconds": 0.3, "progress": False}


def case(name):
    return importlib.import_module(f"cases.{name}")


def explore(model, args=None, until="emit", **arguments):
    return explorer.explore(model, args, until=until, **QUICK | arguments)


def prepare(model, args=None, **arguments):
    return preparing.prepare(Arguments(model, args, **arguments))


@functools.cache
def explore_case(name, until="emit", fixes=(), build="build"):
    module = case(name)
    model, args, shapes = getattr(module, build)()
    extra = [module.runtime_inputs()] if hasattr(module, "runtime_inputs") else []
    return explore(
        model,
        args,
        until,
        backend=module.BACKEND,
        dynamic_shapes=shapes,
        check_inputs=extra,
        fixes=fixes,
    )


def partitioner(name, *args, **kwargs):
    folder = "partition" if name == "xnnpack" else "partitioner"
    module = importlib.import_module(f"executorch.backends.{name}.{folder}.{name}_partitioner")
    return getattr(module, f"{name.capitalize()}Partitioner")(*args, **kwargs)


def plain_edge(model, args, *names, shapes=None):
    program = torch.export.export(model, args, dynamic_shapes=shapes)
    return to_edge_transform_and_lower(program, partitioner=[partitioner(name) for name in names])


def op_names(graph_module):
    calls = (node.target for node in graph_module.graph.nodes if node.op == "call_function")
    names = (getattr(target, "__name__", "") for target in calls)
    return sorted(name for name in names if name.count(".") == 2)


def plain_placement(edge):
    """The ops of each delegate, and those that are not delegated."""
    top = edge.exported_program().graph_module
    delegates = [each for each in top.children() if isinstance(each, LoweredBackendModule)]
    return sorted(op_names(each.original_module.graph_module) for each in delegates), op_names(top)


def placement(run):
    ops = run.ops[run.ops.op.str.count(r"\.") == 2]
    delegated = sorted(sorted(group.op) for _, group in ops.groupby("partition"))
    return delegated, sorted(ops[ops.backend.isna()].op)


def sheet(run, title):
    """The rows of a backend's table, each with its partition and its ops."""
    return [
        dict(zip(each.columns, row, strict=True), partition=each.partition, op_ids=op_ids)
        for each in run._index.record.sheets
        if each.title == title
        for row, op_ids in zip(each.rows, each.op_ids, strict=True)
    ]


def find(widget, description):
    if getattr(widget, "description", None) == description:
        return widget
    return next(
        filter(None, (find(child, description) for child in getattr(widget, "children", ()))), None
    )


def pasted(code, program, **own):
    assert "explorer" not in code.replace("from explorer.backends.skipping import", "")
    namespace = {}
    exec(code, namespace)
    return namespace["lower"](program, **own).buffer


def statuses(run):
    return dict(zip(run.stages.stage, run.stages.status, strict=True))


def line_of(module, text):
    lines = Path(module.__file__).read_text().splitlines()
    return next(
        number for number, line in enumerate(lines, 1) if text in line and "line_of" not in line
    )


class Apply(torch.nn.Module):
    """A model from a function of its layers and inputs."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, torch.nn.ModuleList(layers)
        self.eval()

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def quantized(model, args, batches=None, shapes=None, **config):
    """Through PT2E with XNNPACK's quantiser."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = xnnpack.XNNPACKQuantizer().set_global(
        xnnpack.get_symmetric_quantization_config(**config)
    )
    prepared = prepare_pt2e(
        torch.export.export(model, args, dynamic_shapes=shapes).module(), quantizer
    )
    for batch in [args] if batches is None else batches:
        prepared(*batch)
    return convert_pt2e(prepared)


def tables(run):
    """Every table of a run but for its times, and the changes that each pass made."""
    frames = {name: getattr(run, name).drop(columns="seconds", errors="ignore") for name in TABLES}
    histories = [
        (each.partition, each.start, [dataclasses.replace(p, seconds=0) for p in each.passes])
        for each in run._index.record.histories
    ]
    return {name: frame.to_csv() for name, frame in frames.items()} | {"histories": histories}
