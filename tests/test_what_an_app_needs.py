"""`run.requirements` against the plain pipeline's files, and against what the runtime accepts."""

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from executorch.runtime import Runtime
from support import Apply, case, explore, plain_edge
from torch import nn
from torch.export import Dim

import explorer


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))

    def forward(self, x):
        return self.total.add_(x) * 2


def of_kind(run, kind):
    table = run.requirements
    return table[table.kind == kind]


def and_bare(tmp_path, *given, **arguments):
    """The run of a model, and the run of its file alone."""
    run = explore(*given, pte=tmp_path / "m.pte", **arguments)
    return run, explore(tmp_path / "m.pte")


def forward_of(tmp_path):
    return Runtime.get().load_program(tmp_path / "m.pte").load_method("forward")


def test_backends_kernels_and_data_files_are_those_of_the_plain_pipeline(tmp_path):
    model, args = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).eval(), (torch.ones(2, 4),)
    config = ExecutorchBackendConfig(external_constants=True)
    plain = plain_edge(model, args, "xnnpack").to_executorch(config)
    (plan,) = plain.executorch_program.execution_plan
    runs = and_bare(tmp_path, model, args, backend_config=config)
    for run in runs:
        assert set(of_kind(run, "backend").name) == {each.id for each in plan.delegates}
        assert set(of_kind(run, "data").name) == {f"{tag}.ptd" for tag in plain._tensor_data}
        (need,) = of_kind(run, "kernels").need
        assert [each.name.removeprefix("aten::") in need for each in plan.operators] == [True]
        assert of_kind(run, "output").empty
    assert explorer.compare(*runs).requirements.empty


@pytest.mark.expects_gaps
def test_a_ptd_that_was_not_found_is_still_needed(tmp_path):
    config = ExecutorchBackendConfig(external_constants=True)
    plain = plain_edge(nn.Linear(4, 4), (torch.ones(4),)).to_executorch(config)
    (tmp_path / "m.pte").write_bytes(plain.buffer)
    assert of_kind(explore(tmp_path / "m.pte"), "data").name.item() == "a .ptd that was not found"


def test_the_runtime_takes_the_inputs_as_listed_and_no_others(tmp_path):
    class Scaled(nn.Module):
        def forward(self, x, y, scale):
            return x * scale, y + y

    def inputs(length, scale=3, dtype=torch.float32):
        image = torch.ones(2 * length, 3, 4, 4).to(memory_format=torch.channels_last)
        return torch.ones(length, 4, dtype=dtype), image, scale

    length = Dim("length", min=3, max=16)
    shapes = ({0: length}, {0: 2 * length}, None)
    run, bare = and_bare(tmp_path, Scaled(), inputs(5), dynamic_shapes=shapes, backend="portable")
    assert of_kind(run, "input").need.tolist() == [
        "Pass float32[?, 4]; contiguous; axis 0 is 3 to 16",
        "Pass float32[?, 3, 4, 4]; channels-last; axis 0 is 2*x.shape[0]",
        "Pass 3",
    ]
    assert of_kind(bare, "input").need.tolist() == [
        "Pass float32[≤16, ≤4]; contiguous",
        "Pass float32[≤32, ≤3, ≤4, ≤4]; channels-last",
        "Pass 3",
    ]
    for accepted in (inputs(3), inputs(16)):
        assert forward_of(tmp_path).execute(accepted)[0].equal(accepted[0] * 3)
    for refused in (inputs(17), inputs(5, scale=4), inputs(5, dtype=torch.float64)):
        with pytest.raises(RuntimeError):
            forward_of(tmp_path).execute(refused)


@pytest.mark.parametrize("fixes", [(), ("init_buffers",)])
def test_state_is_listed_where_the_runtime_does_not_start_it_as_the_model_does(tmp_path, fixes):
    x = torch.ones(4)
    runs = and_bare(tmp_path, Counter(), (x,), backend="portable", fixes=fixes)
    starts_right = forward_of(tmp_path).execute([x])[0].equal(Counter()(x))
    assert starts_right == bool(fixes)
    assert [of_kind(run, "state").empty for run in runs] == [starts_right] * 2


@pytest.mark.parametrize(
    ("fixes", "names"),
    [
        ((), []),
        (("share_state",), ["share_memory_arenas"]),
        (("share_state", "init_buffers"), ["share_memory_arenas", "an order of loading"]),
    ],
)
def test_shared_state_says_how_to_load_the_program(tmp_path, fixes, names):
    run, bare = and_bare(tmp_path, case("state_two_methods").build()[0], fixes=fixes)
    assert of_kind(run, "load").name.tolist() == of_kind(bare, "load").name.tolist() == names
    assert tuple(of_kind(run, "load").fix) == fixes


def test_an_output_outside_the_memory_plan_needs_the_apps_memory(tmp_path):
    planner = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    config = ExecutorchBackendConfig(memory_planning_pass=planner)
    run, bare = and_bare(tmp_path, Apply(torch.sin), (torch.ones(4),), backend_config=config)
    assert not forward_of(tmp_path).metadata.output_tensor_meta(0).is_memory_planned()
    assert [of_kind(each, "output").position.tolist() for each in (run, bare)] == [[0], [0]]
    assert "keep its memory alive" in of_kind(run, "input").detail.item()
