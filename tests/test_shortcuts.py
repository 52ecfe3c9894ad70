"""The shortcuts change nothing but the time, and stay out of a script and of unknown versions."""

import copy
import gc
import hashlib
import inspect
import logging
import pickle
import random
import threading
from collections import Counter

import generated
import pytest
import torch
from executorch.backends.xnnpack.partition.graphs import bilinear_2d
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.backend import backend_api
from executorch.exir.dialects.edge._ops import EdgeOpOverload
from executorch.exir.pass_base import ExportPass, PassResult
from functorch.experimental import control_flow
from hypothesis import example, given, settings
from hypothesis import strategies as st
from processes import python
from support import ROOT, Apply, explore, op_names, partitioner, plain_edge, tables
from torch import nn
from torch._export import utils as export_utils
from torch.fx import Graph, GraphModule
from torch.library import _scoped_library

import explorer
from explorer.backends import registry
from explorer.backends.xnnpack import patterns
from explorer.capture.hooks import Hooks
from explorer.cli import main
from explorer.devices import machine
from explorer.lower import retracing, shortcuts
from explorer.pipeline import checkup
from explorer.recipe.from_arguments import make_recipe

X = (torch.ones(2, 3),)
BESIDE_USERS_CODE = (
    "composite_ops_once", "shared_history", "cached_custom_ops", "sorted_in_place",
    "cycles_by_sets",
)  # fmt: skip
GENERAL = {*BESIDE_USERS_CODE, "deferred_code", "known_results", "no_graph_log"}
pytestmark = pytest.mark.usefixtures("shared_children")


def check_alike(folder, model, args, backends, shapes=None):
    arguments = {"backend": backends or "portable", "dynamic_shapes": shapes}
    quick = explore(model, args, pte=folder / "m.pte", **arguments)
    slow = explore(model, args, shortcuts=False, **arguments)
    assert set(quick.info["shortcuts"]) == GENERAL.union(
        *({f"{name}_setup", "settled_graphs"} for name in backends)
    )
    assert slow.info["shortcuts"] == ()
    plain = plain_edge(model, args, *backends, shapes=shapes).to_executorch().buffer
    assert (folder / "m.pte").read_bytes() == plain
    assert tables(quick) == tables(slow)


def generated_model(names):
    model, args = generated.model(names)
    return model, (torch.cat(args * 2),)


@settings(max_examples=4)
@given(generated.NAMES, st.sampled_from([["xnnpack"], ["vulkan"], []]))
@example(["linear", "integer", "pool"], ["vulkan", "xnnpack"])
@pytest.mark.slow
def test_generated_models_get_the_same_pte_and_tables(tmp_path_factory, names, backends):
    check_alike(tmp_path_factory.mktemp("pte"), *generated_model(names), backends)


@pytest.mark.both_pairs
def test_so_does_one_with_a_dynamic_axis_and_fused_weights(tmp_path):
    shapes = ({0: torch.export.Dim("batch", max=8)},)
    check_alike(
        tmp_path, *generated_model(["conv", "batch_norm", "cumsum", "linear"]), ["xnnpack"], shapes
    )


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 3).requires_grad_(False)
        self.register_buffer("cache", torch.zeros(4, 3))

    def forward(self, x, position):
        self.cache.index_copy_(0, position, self.project(x))
        return (x @ self.cache.T).softmax(-1) @ self.cache


def branching(project, x):
    x = project(x)
    chosen = torch.cond(x.sum() > 0, lambda y: (y + y).relu(), lambda y: (y * y).sigmoid(), (x,))
    return control_flow.map(lambda row: row.tanh() + 1, chosen)


def attending(project, x):
    heads = project(x).view(1, 2, 1, 3).transpose(1, 2)
    mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, torch.zeros(2, 2))
    return nn.functional.interpolate(mixed, scale_factor=2, mode="bilinear")


@pytest.mark.parametrize(
    ("model", "args", "backend"),
    [
        (Cached().eval(), (*X, torch.tensor([1, 2])), "xnnpack"),
        (Cached().eval(), (*X, torch.tensor([1, 2])), "vulkan"),
        (Apply(branching, nn.Linear(3, 3)), X, "xnnpack"),
        (Apply(attending, nn.Linear(3, 3)), X, "xnnpack"),
    ],
    ids=["state", "state on vulkan", "control flow", "xnnpack's patterns"],
)
@pytest.mark.slow
def test_so_do_models_with_state_control_flow_and_patterns(tmp_path, model, args, backend):
    check_alike(tmp_path, model, args, [backend])


ORACLE = """
import hashlib, json, torch, generated
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
import sys
assert "explorer" not in sys.modules
digests = []
for case in {cases!r}:
    program = generated.blocks(*case)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    digests.append(hashlib.sha256(lowered.to_executorch().buffer).hexdigest())
print(json.dumps(digests))
"""


def block_cases():
    """Each scheme, with dynamic sizes and without, on blocks of layers that a seed draws."""
    chance = random.Random(0)
    features = [("state", "cond"), ("state",), ("cond",), ("item",), ("state", "item"), ()]
    return [
        (chance.sample(sorted(generated.ON_ROWS), 4), scheme, at % 3 != 2, features[at])
        for at, scheme in enumerate([None, "int8", "8da4w", "8da4w", "int8_dynamic", "int8"])
    ]


@pytest.mark.slow
@pytest.mark.both_pairs
def test_repeated_blocks_get_the_pte_of_a_process_that_never_imports_the_explorer(
    tmp_path, on_three_cores
):
    cases, digests = block_cases(), []
    for case in cases:
        quick = explore(generated.blocks(*case), pte=tmp_path / "m.pte")
        assert quick.failure is None, case
        if "state" in case[3]:
            assert tables(quick) == tables(explore(generated.blocks(*case), shortcuts=False)), case
        digests.append(hashlib.sha256((tmp_path / "m.pte").read_bytes()).hexdigest())
    assert digests == python(ORACLE.format(cases=cases), cwd=ROOT / "tests")
    assert len(on_three_cores) > len(cases)
    assert all(on_three_cores)


@pytest.mark.both_pairs
def test_most_retraces_and_fake_ops_are_spared(monkeypatch):
    counts = Counter()
    for owner, name in ((ExportPass, "call_submodule"), (EdgeOpOverload, "__call__")):
        original = getattr(owner, name)

        def counting(*args, _name=name, _original=original, **kwargs):
            counts[_name] += 1
            return _original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)
    program = generated.blocks(["linear", "gelu", "cumsum"], None, True, ())
    explore(program, shortcuts=False)
    counts.clear()
    explore(program, shortcuts=False)
    plain = counts.copy()
    counts.clear()
    explore(program)
    assert counts["call_submodule"] < plain["call_submodule"] / 2
    assert counts["__call__"] < plain["__call__"] / 5


def test_a_pass_that_edits_a_graph_still_gets_new_metadata():
    class Widening(ExportPass):
        def call(self, module):
            if self.edits:
                module.graph.find_nodes(op="call_function", target=cat)[0].kwargs = {"dim": 1}
            return super().call(module)

    cat, widening = torch.ops.aten.cat.default, Widening()
    module = torch.export.export(Apply(lambda x: torch.cat([x, x]).sin() * 2), X).graph_module
    shapes = []
    with deferring(), Hooks() as hooks:
        retracing._skip_settled_graphs(hooks)
        for widening.edits in (False, False, True):
            module, before = widening(module).graph_module, module
            shapes.append(
                (module is before, module.graph.output_node().args[0][0].meta["val"].shape)
            )
    assert shapes == [(False, (4, 3)), (True, (4, 3)), (False, (2, 6))]


@pytest.fixture
def count_compiles(monkeypatch):
    """How often a function has a graph's Python written, once upstream's caches are filled."""
    plain_edge(nn.Linear(3, 3), X, "xnnpack")
    written, python_code = [], Graph.python_code

    def counting(graph, *args, **kwargs):
        written.append(1)
        return python_code(graph, *args, **kwargs)

    def count(work):
        written.clear()
        work()
        return len(written)

    monkeypatch.setattr(Graph, "python_code", counting)
    return count


@pytest.mark.both_pairs
def test_they_are_taken_in_our_lowerings_on_known_versions_alone(count_compiles, monkeypatch):
    def script():
        plain_edge(nn.Linear(3, 3), X, "xnnpack").to_executorch()

    def watched():
        with explorer.watch(until="emit", progress=False):
            script()
            assert gc.get_freeze_count() == frozen

    frozen, plain = gc.get_freeze_count(), count_compiles(script)
    assert count_compiles(lambda: explore(nn.Linear(3, 3), X)) < plain / 3
    assert count_compiles(watched) >= plain
    assert count_compiles(lambda: explore(nn.Linear(3, 3), X, shortcuts=False)) >= plain
    monkeypatch.setattr(machine, "PAIRS", {"0.1": "1.0"})
    with pytest.warns(RuntimeWarning, match="untested"):
        assert count_compiles(lambda: explore(nn.Linear(3, 3), X)) >= plain


@pytest.mark.parametrize(
    ("torch_version", "expected"),
    [("2.14.1+cpu", True), ("2.14.0.dev20260701+cpu", False), ("2.14.0a0+git1f2e", False)],
)
def test_a_nightly_is_not_a_known_version(monkeypatch, torch_version, expected):
    monkeypatch.setattr(machine, "version", {"executorch": "1.5.1", "torch": torch_version}.get)
    assert shortcuts.versions_are_known() is expected


@pytest.mark.both_pairs
def test_xnnpacks_patterns_all_hold_the_ops_without_which_they_are_left_out():
    for (module, name), needed in patterns.NEEDED_OPS.items():
        found = getattr(module, name)()
        assert found
        assert all(needed <= set(op_names(pattern)) for pattern in found)


def test_a_pass_gets_its_patterns_only_for_a_graph_that_has_their_ops():
    def asked_for(model):
        graph_module = plain_edge(model, (torch.ones(1, 1, 2, 2),)).exported_program().graph_module
        with shortcuts.in_lowering(make_recipe("xnnpack")):
            return len(bilinear_2d.get_graphs_dict()) if graph_module else None

    assert asked_for(nn.UpsamplingBilinear2d(scale_factor=2)) == len(bilinear_2d.get_graphs())
    assert asked_for(nn.ReLU()) == 0


def test_a_users_pass_that_forgets_to_recompile_runs_the_old_code_as_in_a_script():
    results = []

    class Forgetful(ExportPass):
        def call(self, module):
            [node] = [each for each in module.graph.nodes if each.op == "call_function"]
            node.target, before = torch.ops.aten.neg.default, node.target
            results.append(module(*X)[0].tolist())
            node.target = before
            return PassResult(module, False)

    to_edge_transform_and_lower(torch.export.export(nn.ReLU(), X), transform_passes=[Forgetful()])
    explore(nn.ReLU(), X, backend="portable", transform_passes=[Forgetful()])
    assert results == [X[0].tolist()] * 2


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"backend": "xnnpack", "options": {"operator_blocklist": ["aten.relu.default"]}}, False),
        ({"backend": "aoti", "options": {"custom_passes": [print]}}, True),
        ({"backend": partitioner("xnnpack")}, True),
    ],
)
def test_the_users_code_is_known_wherever_it_is_given(arguments, expected):
    assert make_recipe(**arguments).runs_users_code is expected


def test_the_debug_log_still_holds_the_partitioned_graph(caplog):
    caplog.set_level(logging.DEBUG)
    program = torch.export.export(nn.ReLU(), X)
    to_edge_transform_and_lower(program, partitioner=[partitioner("xnnpack")])
    assert "def forward" in caplog.text
    assert "def forward" in explore(program).log


def negation(parameter="x", **kwargs):
    graph = Graph()
    graph.output(graph.call_function(torch.neg, (graph.placeholder(parameter),), kwargs))
    return GraphModule(nn.Module(), graph)


def deferring():
    return shortcuts.in_lowering(make_recipe("portable"))


@pytest.mark.both_pairs
@pytest.mark.parametrize(
    "read",
    [
        lambda module: module(torch.ones(1)).item(),
        lambda module: module.code,
        lambda module: f"{module}",
        lambda module: str(inspect.signature(type(module).forward)),
        lambda module: copy.deepcopy(module).code,
        lambda module: pickle.loads(pickle.dumps(module)).code,
        lambda module: module.recompile().src,
    ],
)
def test_a_deferred_module_acts_as_any_other_in_the_block_and_after_it(read):
    with deferring():
        inside, later = read(negation()), negation()
        assert "_code" not in vars(later)
    assert inside == read(later) == read(negation())


@pytest.mark.parametrize("arguments", [{"parameter": "0.weight"}, {"from": 1}, {"out": object()}])
def test_a_graph_that_does_not_compile_fails_at_once_as_in_a_script(arguments):
    with pytest.raises(SyntaxError):
        negation(**arguments)
    with deferring(), pytest.raises(SyntaxError):
        negation(**arguments)


def test_another_threads_modules_are_left_alone():
    made = []
    with deferring():
        thread = threading.Thread(target=lambda: made.append(negation()))
        thread.start()
        thread.join()
    assert "_code" in vars(made[0])


def test_objects_that_the_user_froze_stay_frozen_and_no_others():
    thresholds = gc.get_threshold()
    explore(nn.ReLU(), X, "export")
    assert gc.get_threshold() == thresholds
    assert gc.get_freeze_count() == 0
    gc.freeze()
    try:
        explore(nn.ReLU(), X, "export")
        assert gc.get_freeze_count() > 1000
    finally:
        gc.unfreeze()


@pytest.mark.both_pairs
def test_a_composite_op_that_is_registered_during_a_lowering_is_still_found():
    with deferring(), _scoped_library("late", "DEF") as library:
        before = export_utils._collect_all_valid_cia_ops()
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
        torch.ops.late  # noqa: B018
        found = export_utils._collect_all_valid_cia_ops()
        assert [op.name() for op in found - before] == ["late::twice"]


def test_the_run_says_which_were_taken_on_its_page_and_when_it_is_saved(tmp_path, saved):
    run = explore(nn.ReLU(), X, backend=partitioner("xnnpack"))
    taken = ("xnnpack_setup", "settled_graphs", *BESIDE_USERS_CODE)
    assert explorer.load(run.save(tmp_path / "r.etrun")).info["shortcuts"] == taken
    assert ", ".join(taken) in repr(run._page())
    assert explore(nn.ReLU(), X, "export").info["shortcuts"] == ()
    assert explorer.load(saved["xnnpack"]).info["shortcuts"] is None


def test_one_whose_function_has_changed_is_left_out_and_doctor_says_so(monkeypatch, capsys):
    monkeypatch.delattr(backend_api, "_create_partitions_in_graph_module")
    assert set(explore(nn.ReLU(), X, backend="portable").info["shortcuts"]) == GENERAL - {
        "no_graph_log"
    }
    assert main(["doctor"]) == 1
    assert "no_graph_log: _create_partitions_in_graph_module is gone" in capsys.readouterr().out


@pytest.mark.both_pairs
def test_doctor_tries_them_and_sees_one_that_changes_the_result(monkeypatch):
    assert checkup.shortcuts().works

    def spoil(hooks, kept):
        hooks.set(nn.Softplus, "forward", lambda _, x: x.relu())

    monkeypatch.setattr(type(registry.named("xnnpack")), "reuse_setup", staticmethod(spoil))
    found = checkup.shortcuts()
    assert not found.works
    assert "change the .pte" in found.detail
