"""The explorer's own runner: on this machine, and as aarch64 on a board behind ssh."""

import os
import signal
import subprocess
import sys

import board as boards
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from processes import wait_until
from support import QUICK, Apply, case, explore, explore_case, plain_edge, statuses
from torch import nn

import explorer
from explorer import samples
from explorer.cli import main
from explorer.devices.standalone.shell import Shell
from explorer.measure import verify
from explorer.recipe.fixes.expand_powers import ExpandPowers

pytestmark = pytest.mark.usefixtures("shared_children", "own_cache")
X = (torch.randn(2, 3),)
ON_THE_BOARD = [pytest.mark.slow, pytest.mark.network]


@pytest.fixture(scope="session")
def own_cache(tmp_path_factory):
    """One cache of runners for all workers, apart from the user's."""
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        shared = base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base
        patch.setenv("XDG_CACHE_HOME", str(shared / "cache"))
        yield


@pytest.fixture(scope="module")
def started_board(tmp_path_factory):
    with boards.started(tmp_path_factory.mktemp("board")) as started:
        yield started


@pytest.fixture
def board(started_board):
    yield started_board
    started_board.profile.write_text("")
    wait_until(lambda: not started_board.runners() and not list(started_board.temp.iterdir()))


@pytest.fixture(
    params=[
        pytest.param("local", marks=pytest.mark.both_pairs),
        pytest.param("board", marks=ON_THE_BOARD),
    ]
)
def device(request):
    return "local" if request.param == "local" else request.getfixturevalue("board").address


def verify_detail(run):
    assert (run.failure, statuses(run)["verify"]) == (None, "unavailable")
    assert run.claims.set_index("claim").status["runs"] == "unchecked"
    return run.stages.set_index("stage").detail["verify"]


def test_a_model_is_verified_timed_and_profiled_there(device):
    # XNNPACK counts whole microseconds, and a smaller picture takes less on a quick machine.
    size = 64 if device == "local" else 8
    run = explore(*samples.cnn(size), None, device=device, threads=1, contenders=["portable"])
    record = run._index.record
    assert run.failure is None
    assert run.numerics.ok.all()
    assert record.device.name == device
    assert record.device.system == f"Linux {os.uname().machine if device == 'local' else 'aarch64'}"
    assert list(run.benchmarks.contender) == ["xnnpack", "portable"]
    assert (run.benchmarks.load_ms > 0).all()
    assert all(each.peak_bytes > 1e6 and each.threads == 1 for each in record.timings)
    convolutions = run.ops[run.ops.op.str.contains("convolution")]
    assert (convolutions.time_ms > 0).all()
    assert convolutions.line.notna().all()


def test_a_wrong_op_is_found_there_at_the_same_line_as_in_the_python_runtime(device):
    run = explore(*case("conv_softmax_wrong_axis").build()[:2], "verify", device=device)
    on_host = explore_case("conv_softmax_wrong_axis", "verify").failure
    assert run.failure.kind == "wrong_numbers"
    assert "softmax" in run.failure.op
    assert (run.failure.op, run.failure.line) == (on_host.op, on_host.line)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.full((2, 3), 5.0))

    def forward(self, x, running):
        running.add_(x)
        return self.total.add_(x) * running


def test_state_is_carried_from_step_to_step_there(device):
    args = (*X, torch.ones(2, 3))
    steps = [explorer.Step(args, label="step")] * 3
    run = explore(Counting(), args, None, device=device, calls=steps, fixes=["init_buffers"])
    assert list(run.steps.ok) == [True] * 3
    assert list(run.benchmarks.label) == ["step"]
    # Without the fix, the file does not hold the buffer's starting value.
    assert explore(Counting(), args, "verify", device=device).failure.kind == "wrong_numbers"


def test_methods_share_state_only_in_a_program_that_was_planned_for_it():
    programs = case("state_two_methods").build()[0]
    unshared = explore(programs, None, "verify", device="local")
    assert unshared.failure.cause == "unshared_state"
    shared = explore(programs, None, None, device="local", fixes=["share_state"])
    assert shared.failure is None
    assert shared.steps.ok.all()
    assert set(shared.events.method) == set(programs)


def test_other_sizes_dtypes_scalars_and_layouts_arrive_as_they_were_given():
    def mixed(conv, image, mask, scale, flag):
        chosen = conv(image).flatten(1) * scale
        return chosen, mask & (chosen[:, :2] > 0), chosen.argmax(-1), chosen.half(), image.size(0)

    image = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    batch = torch.export.Dim("batch", max=9)
    run = explore(
        Apply(mixed, nn.Conv2d(3, 2, 1)),
        (image, torch.tensor([[True, False]] * 2), 0.5, True),
        "verify",
        dynamic_shapes=(({0: batch}, {0: batch}, None, None),),
        device="local",
    )
    assert run.failure is None
    assert list(run.numerics.ok) == [True] * 5
    assert run.generated_inputs.purpose.str.contains("9").any()
    assert run.generated_inputs.ok.all()


def test_a_bare_file_runs_with_several_ptd_files_and_outputs_that_are_not_planned(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 2)).eval()
    config = ExecutorchBackendConfig(
        external_constants=lambda node: node.name.replace("_", ""),
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False),
    )
    pte = tmp_path / "it's a $model.pte"
    explore(model, X, backend="portable", backend_config=config, pte=pte)
    assert len(list(tmp_path.glob("*.ptd"))) == 4
    run = explore(pte, X, None, reference=model, device="local")
    assert (run.failure, list(run.numerics.ok)) == (None, [True])
    assert len(run.events)


def test_an_error_in_the_runtime_has_its_op_and_the_runtimes_words():
    model, beyond = nn.Embedding(4, 2), (torch.tensor([1, 9]),)
    arguments = {"check_inputs": [beyond], "generated_inputs": 0}
    failure = explore(model, (torch.tensor([1, 2]),), "verify", device="local", **arguments).failure
    on_host = explore(model, (torch.tensor([1, 2]),), "verify", **arguments).failure
    assert (failure.op, failure.headline) == ("aten.embedding.default", on_host.headline)


def test_a_call_that_takes_too_long_is_stopped():
    slow = Apply(lambda x: (x @ x).sin().cos().erf().cumsum(0))
    args = (torch.randn(2000, 2000),)
    run = explore(slow, args, "verify", backend="portable", device="local", timeout=0.01)
    assert run.failure.cause == "hung"


def test_a_runner_without_the_backend_says_so():
    detail = verify_detail(explore(nn.ReLU(), X, "verify", backend="vulkan", device="local"))
    assert "the runner on local was built without VulkanBackend" in detail


def test_optimize_times_its_candidates_there(monkeypatch):
    monkeypatch.setattr("explorer.devices.host.device.HostDevice.load", None)
    cube = Apply(lambda x: x.sigmoid() ** 3.0), (torch.randn(50, 50),)
    result = explorer.optimize(*cube, device="local", **QUICK)
    assert [run._index.record.device.name for run in result.runs] == ["local"] * len(result.runs)
    assert list(result.trials.added[1]) == ["expand_powers"]
    assert result.trials.gain[1] > 0


@pytest.mark.slow
def test_a_sweep_reduce_and_the_explorer_take_a_device():
    swept = explorer.sweep({"linear": (nn.Linear(3, 3), X)}, device="local", **QUICK)
    assert list(swept.table.device) == ["local"]
    live = explorer.Explorer(nn.Linear(3, 3), X, device="local", **QUICK)
    assert list(live.start().benchmarks.device) == ["local"]
    reduced = explorer.reduce(*case("conv_softmax_wrong_axis").build()[:2], device="local", **QUICK)
    assert reduced.confirmed
    assert reduced.run.info["device"]["name"] == "local"
    assert "in the explorer's runner" in reduced.script


def test_a_watched_script_runs_there():
    with explorer.watch(device="local", **QUICK) as watched:
        plain_edge(nn.Linear(3, 3), X, "xnnpack").to_executorch()
    assert list(watched.run.benchmarks.contender) == ["xnnpack"]
    assert watched.run.numerics.ok.all()


@pytest.mark.expects_gaps
def test_with_no_compiler_or_a_library_that_does_not_load_the_model_is_not_blamed(
    tmp_path, monkeypatch
):
    (library := tmp_path / "lib; touch x.so").write_text("no library" * 20)
    run = explore(nn.ReLU(), X, "verify", device="local", libraries=library)
    assert "lib; touch x.so: invalid ELF header" in verify_detail(run)
    monkeypatch.setattr("explorer.devices.standalone.building.shutil.which", lambda _: None)
    assert "needs a C++ compiler" in verify_detail(explore(nn.ReLU(), X, "verify", device="local"))


class TestOnTheBoard:
    pytestmark = ON_THE_BOARD

    def test_each_file_is_sent_once_over_one_connection(self, board, monkeypatch):
        sent, put = [], Shell._put

        def noting(shell, path, name, **rest):
            sent.append(name)
            put(shell, path, name, **rest)

        monkeypatch.setattr(Shell, "_put", noting)
        log = board.folder / "sshd.log"
        logins = log.read_text().count("Accepted publickey")
        assert explore(nn.Linear(3, 3), X, None, device=board.address).failure is None
        assert len(sent) == len(set(sent))
        assert sum(name.endswith(".pte") for name in sent) == 1
        assert log.read_text().count("Accepted publickey") == logins + 1

    @pytest.mark.expects_gaps
    def test_a_device_that_cannot_be_reached_or_trusted_says_why(self, board):
        def detail(device):
            return verify_detail(explore(nn.ReLU(), X, "verify", device=device))

        closed = f"ssh://127.0.0.1:{boards.free_port()}"
        assert f"{closed} cannot be reached" in (refused := detail(closed))
        assert "Connection refused" in refused
        assert "Host key verification failed" in detail("ssh://stranger")

    @pytest.mark.expects_gaps
    def test_a_full_disk_and_another_architecture_each_have_their_message(self, board):
        run = explore(nn.ReLU(), X, "verify", device=board.address, libraries=sys.executable)
        assert f"built for {os.uname().machine}, and {board.address} is aarch64" in verify_detail(
            run
        )
        board.profile.write_text("ulimit -f 100")
        run = explore(nn.ReLU(), X, "verify", device=board.address)
        assert "is out of disk space" in verify_detail(run)

    @pytest.mark.expects_gaps
    def test_a_connection_that_is_lost_after_the_example_passed_is_no_pass(
        self, board, monkeypatch
    ):
        further = verify._check_further

        def after_losing_it(harness):
            board.drop_connections()
            further(harness)

        monkeypatch.setattr(verify, "_check_further", after_losing_it)
        run = explore(nn.Linear(3, 3), X, None, device=board.address)
        assert (run.failure, statuses(run)["verify"]) == (None, "unavailable")
        assert f"the connection to {board.address} was lost" in repr(run)
        assert run.claims.set_index("claim").status["matches"] == "unchecked"

    @pytest.mark.expects_gaps
    def test_a_search_that_loses_the_device_keeps_what_it_has_and_blames_no_fix(
        self, board, monkeypatch
    ):
        replacement = ExpandPowers.replacement

        def after_losing_it(*arguments):
            board.drop_connections()
            return replacement(*arguments)

        cube = Apply(lambda x: x.sigmoid() ** 3.0), (torch.randn(50, 50),)
        monkeypatch.setattr(
            "explorer.optimizer.choices.worth_trying",
            lambda _, **__: (
                monkeypatch.setattr(ExpandPowers, "replacement", after_losing_it)
                or ["expand_powers"]
            ),
        )
        result = explorer.optimize(*cube, device=board.address, **QUICK)
        assert (result.best, list(result.trials.outcome)) == (result.baseline, ["baseline"])
        assert f"the connection to {board.address} was lost" in result.verdict
        unreachable = explorer.optimize(*cube, device="ssh://stranger", **QUICK)
        assert unreachable.best is None
        assert unreachable.verdict.startswith("No program was checked")

    @pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
    def test_nothing_is_left_there_when_the_command_is_ended(self, board, tmp_path, number):
        slow = Apply(lambda x: (x @ x @ x @ x).sin())
        explore(slow, (torch.ones(1500, 1500),), backend="portable", pte=tmp_path / "m.pte")
        command = [sys.executable, "-m", "explorer", "report", "m.pte", "--device", board.address]
        with subprocess.Popen(
            command,
            cwd=tmp_path,
            start_new_session=True,
            # A shell's background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            wait_until(lambda: any(each.cpu_times().user > 1.5 for each in board.runners()))
            # The terminal signals the whole group, and `kill` the one process.
            (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert process.returncode == (130 if number == signal.SIGINT else -number)

    def test_doctor_checks_it(self, board, capsys):
        assert main(["doctor", "--device", board.address]) == 0
        assert f"ok  device    {board.address} is Linux aarch64" in capsys.readouterr().out
