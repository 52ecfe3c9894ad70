"""The user's model, inputs and process are left as they were, and get the program they would."""

import copy
import logging
import random
import sys
import threading
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from executorch.exir import to_edge
from executorch.exir.pass_base import ExportPass
from executorch.exir.program._program import EdgeProgramManager
from support import Apply, explore, plain_edge, statuses
from test_tagging import ToyPartitioner
from torch import nn

import explorer

pytestmark = pytest.mark.usefixtures("shared_children")

X = torch.randn(4, 3)
Difference = Apply(lambda q, k: q - 2 * k)


def claims(run):
    return dict(zip(run.claims.claim, run.claims.status, strict=True))


@pytest.mark.parametrize(
    "args",
    [
        (X, X),
        (X, X.view(4, 3)),
        (torch.randn(4, 6)[:, ::2], torch.randn(9, 3)[5:]),
        (X.clone().requires_grad_(), X.clone().requires_grad_() * 2),
        (nn.Parameter(X.clone()), X),
    ],
    ids=["twice", "a view", "sliced", "requires_grad", "a parameter"],
)
def test_any_example_gives_the_users_own_bytes(tmp_path, args):
    run = explore(Difference, args, "verify", backend="portable", pte=tmp_path / "m.pte")
    assert (tmp_path / "m.pte").read_bytes() == plain_edge(Difference, args).to_executorch().buffer
    assert (run.failure and run.failure.kind) == ("input" if args[0] is args[1] else None)
    assert ("input_repeated" in set(run.findings.kind)) == (args[0] is args[1])


def test_a_tensor_passed_twice_is_warned_of_and_its_program_is_the_wrong_one():
    different = [(torch.ones(4, 3), torch.zeros(4, 3))]
    run = explore(Difference, (X, X), "verify", backend="portable", check_inputs=different)
    assert list(run.numerics.ok) == [True, False]
    with explorer.watch("verify", progress=False) as watched:
        plain_edge(Difference, (X, X)).to_executorch()
    assert "`inputs_0` and `inputs_1` differ. The example passed one tensor" in repr(run)
    assert "one tensor twice, as `inputs_0` and `inputs_1`" in repr(watched.run)
    assert claims(watched.run)["matches"] == "unchecked"


def test_pte_may_not_be_the_model_file(tmp_path):
    path = tmp_path / "m.pt2"
    torch.export.save(torch.export.export(nn.ReLU(), (X,)), path)
    (tmp_path / "link.pte").symlink_to(path)
    before = path.read_bytes()
    for pte in (path, tmp_path / "link.pte"):
        for start in (explorer.explore, explorer.Explorer):
            with pytest.raises(ValueError, match="would lose it"):
                start(path, pte=pte)
    with pytest.raises(ValueError, match="would lose it"):
        explore(path, until="export").save(path)
    assert path.read_bytes() == before


class Features(nn.Module):
    """It returns what its own hook stored, so a copy that shared the hook would find nothing."""

    def __init__(self):
        super().__init__()
        self.body, self.found = nn.Linear(3, 3), {}
        self.register_buffer("calls", torch.zeros(1))
        self.body.register_forward_hook(lambda _, __, out: self.found.update(body=out))

    def forward(self, x):
        self.calls.add_(1)
        self.last = self.body(x).relu()
        return self.last + self.found["body"] + self.calls


def test_a_model_with_a_hook_lowers_as_plainly_and_is_left_as_it_was(tmp_path):
    model = Features()
    state, attributes = copy.deepcopy(model.state_dict()), set(vars(model))
    run = explore(model, (X,), "benchmark", pte=tmp_path / "m.pte")
    assert claims(run)["matches"] == "yes"
    assert (model.found, set(vars(model))) == ({}, attributes)
    assert all(value.equal(state[name]) for name, value in model.state_dict().items())
    expected = plain_edge(model, (X,), "xnnpack").to_executorch().buffer
    assert (tmp_path / "m.pte").read_bytes() == expected


def test_a_hook_leaves_nothing_on_the_model_when_export_fails_either():
    model = Apply(lambda layer, x: layer(x) if layer(x).sum() > 0 else x, nn.Linear(3, 3))
    model.features = []
    model.layers[0].register_forward_hook(lambda _, __, out: model.features.append(out))
    assert explore(model, (X,)).failure.stage == "export"
    assert model.features == []


def test_no_random_generator_advances():
    def draws():
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)

    seed()
    expected = draws()
    seed()
    explore(Apply(lambda x: x + 0 * random.random() * numpy.random.rand()), X, "verify")
    assert draws() == expected


def test_the_models_code_finds_a_whole_stdout():
    def talks(x):
        for stream in (sys.stdout, sys.stderr):
            stream.buffer.write("é".encode(stream.encoding, stream.errors))
            stream.writelines(["said ", str(stream.isatty())])
        return x + 1

    run = explore(Apply(talks), X, "export")
    assert run.failure is None
    assert "said" in run.log


def test_sys_exit_in_forward_is_a_failure():
    failure = explore(Apply(lambda x: sys.exit("unsupported shape")), X).failure
    assert (failure.stage, failure.headline) == ("export", "SystemExit: unsupported shape")


def hooked_things():
    return (
        sys.stdout,
        sys.stderr,
        warnings.showwarning,
        logging.Logger.callHandlers,
        torch.fx.proxy.TracerBase.create_node,
        [cell.cell_contents for cell in EdgeProgramManager.to_executorch.__closure__],
    )


def test_explores_on_two_threads_leave_nothing_hooked():
    before = hooked_things()
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda n: explore(nn.Linear(3, n), X, "tag"), range(1, 7)))
    assert hooked_things() == before
    assert [run.ops.out_shape.iloc[-1][-1] for run in runs] == list(range(1, 7))


def test_watches_on_two_threads_may_end_in_any_order_and_each_sees_its_own():
    before, second_began, first_ended = hooked_things(), threading.Event(), threading.Event()

    def second():
        with explorer.watch("emit", progress=False) as watched:
            second_began.set()
            first_ended.wait(60)
            to_edge(torch.export.export(nn.Tanh(), (X,)))
        return watched

    with ThreadPoolExecutor(1) as pool:
        with explorer.watch("emit", progress=False) as first:
            later = pool.submit(second)
            second_began.wait(60)
            to_edge(torch.export.export(nn.ReLU(), (X,)))
        first_ended.set()
    titles = [[run.info["title"] for run in each.runs] for each in (first, later.result())]
    assert titles == [["ReLU"], ["Tanh"]]
    assert hooked_things() == before


class Accumulates(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_watch_verifies_against_the_tensors_as_they_were_lowered():
    model, accumulates, example = nn.Linear(3, 3), Accumulates(), X.clone()
    with explorer.watch("verify", progress=False) as watched:
        for backends in (["xnnpack"], []):
            plain_edge(model, (example,), *backends).to_executorch()
            model.load_state_dict(nn.Linear(3, 3).state_dict())
        edge = plain_edge(accumulates, (torch.ones(3),))
        accumulates(torch.ones(3))
        edge.to_executorch()
        example.fill_(torch.nan)
    assert [claims(run)["matches"] for run in watched.runs] == ["yes"] * 3
    assert all(run.numerics.nan_mismatches[0] == 0 for run in watched.runs)


def test_watch_does_not_judge_a_program_whose_weights_changed_while_it_was_lowered():
    model = nn.Linear(3, 3)
    with explorer.watch(progress=False) as watched:
        edge = plain_edge(model, (X,))
        model.weight.data.mul_(2)
        edge.to_executorch()
    assert watched.run.failure is None
    assert "changed weight between" in watched.run.claims.set_index("claim").detail["matches"]


class InHouse(ExportPass):
    """Our secret trick."""


class Asserts(ExportPass):
    def call(self, graph_module):
        raise NotImplementedError from None


def saved_text(run, path, source):
    with zipfile.ZipFile(run.save(path, source=source)) as file:
        return file.read("record.json").decode()


@pytest.mark.parametrize(
    ("arguments", "secret"),
    [
        ({"transform_passes": [InHouse()]}, "secret trick"),
        ({"transform_passes": [Asserts()]}, "NotImplementedError from None"),
        ({"backend": ToyPartitioner()}, "size > 8"),
    ],
)
def test_source_false_leaves_out_the_text_of_the_users_passes_too(tmp_path, arguments, secret):
    run = explore(nn.Tanh(), X, "tag", **arguments)
    assert secret in saved_text(run, tmp_path / "r.etrun", True)
    shared = saved_text(run, tmp_path / "r.etrun", False)
    assert secret not in shared
    assert "Remove unused parameters" in shared or run.failure


def test_backend_and_stage_names_work_in_any_case():
    options = {"Xnnpack": {"per_op_mode": True}}
    run = explore(nn.ReLU(), X, "TAG", backend=["XNNPACK", "Portable"], options=options)
    assert run.info["options"]["xnnpack.per_op_mode"] == "true"
    assert (statuses(run)["tag"], statuses(run)["emit"]) == ("ok", "skipped")
    live = explorer.Explorer(nn.ReLU(), X, backend="Portable")
    assert live.start("Tag", backend="XNNPACK").info["backends"] == ("xnnpack",)
