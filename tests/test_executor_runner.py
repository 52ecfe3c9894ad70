"""The user's own `executor_runner`, here and behind a stand-in `adb`.

The runner is a stand-in too, unless ET_EXPLORER_TEST_RUNNER names a real one. That must log, and
have XNNPACK, the optimized kernels and the event tracer.
"""

import contextlib
import dataclasses
import os
import shlex
import signal
import subprocess
from pathlib import Path

import board as boards
import executorch.exir
import psutil
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from processes import wait_until
from support import QUICK, Apply, case, explore, explore_case, plain_edge, statuses
from torch import nn

import explorer
from explorer.arguments import Settings
from explorer.backends.runtime import CannotRun
from explorer.devices import program_files
from explorer.devices.device import DeviceFault, RunFailed, RunTimedOut
from explorer.devices.standalone.device import StandaloneDevice
from explorer.measure import runtime_errors
from explorer.measure.etdump_calls import read_calls

STAND_INS = Path(__file__).with_name("stand_ins")
X = torch.arange(6.0).reshape(2, 3)
CALL = [("forward", [X])]
# Lines of shell that come before the runner starts, and so make another build of it.
SILENT, TO_LOGCAT = "exec 2>/dev/null", 'exec 2>"$PHONE/logs/$$"'


def without(flag):
    return f'[ "$1" = --help ] && {{ "$runner" --help | grep -v -e "-{flag} ("; exit 1; }}'


def aborting(*lines):
    logged = shlex.join(f"E 00:00:00.000100 executorch:method.cpp:1] {line}" for line in lines)
    return f"[ \"$1\" = --help ] || {{ printf '%s\\n' {logged} >&2; kill -ABRT $$; }}"


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


class SmallCache(nn.Module):
    """It takes five calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("at", torch.zeros(1, dtype=torch.long))
        self.register_buffer("table", torch.arange(5.0))

    def forward(self, x):
        found = self.table.index_select(0, self.at)
        self.at.add_(1)
        return x + found


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    if real := os.environ.get("ET_EXPLORER_TEST_RUNNER"):
        return Path(real)
    wheel, built = Path(executorch.exir.__file__).parents[1], tmp_path_factory.mktemp("r") / "run"
    parts = ("", "_threadpool", "_etdump", "_kernels_optimized", "_backend_xnnpack")
    command = [
        "c++", "-std=c++17", "-w", "-DC10_USING_CUSTOM_GENERATED_MACROS", f"-I{wheel}/include",
        f"-I{wheel}/include/executorch/runtime/core/portable_type/c10", STAND_INS / "runner.cpp",
        f"-L{wheel}/lib", f"-Wl,--no-as-needed,-rpath,{wheel}/lib", "-o", built,
        *(f"-lexecutorch{each}" for each in parts),
    ]  # fmt: skip
    subprocess.run(command, check=True)
    return built


@pytest.fixture
def build(runner, tmp_path):
    def wrapped(*lines, name="executor_runner"):
        script = ["#!/bin/sh", f"runner={shlex.quote(str(runner))}", *lines, 'exec "$runner" "$@"']
        (path := tmp_path / name).write_text("\n".join(script) + "\n")
        path.chmod(0o755)
        return path

    return wrapped


@pytest.fixture
def phone(tmp_path, monkeypatch):
    """The stand-in phone's folder. The test fails if it leaves a file or a process there."""
    root = tmp_path / "phone"
    for name in ("tmp", "logs"):
        (root / name).mkdir(parents=True)
    (root / "devices").write_text("device R58M\n")
    monkeypatch.setenv("PHONE", str(root))
    monkeypatch.setenv("PATH", f"{STAND_INS}{os.pathsep}{os.environ['PATH']}")
    yield root
    assert list((root / "tmp").iterdir()) == []
    # The shell around a runner that was killed still reads the log before it exits.
    wait_until(lambda: processes_on(root) == [], seconds=5)


def processes_on(phone):
    found = psutil.process_iter(["cwd", "cmdline"])
    return [each.info for each in found if (each.info["cwd"] or "").startswith(str(phone))]


def requests_on(phone):
    return sorted(each.name for each in phone.glob("tmp/*/request*"))


@pytest.fixture
def connect(runner, phone):
    with contextlib.ExitStack() as stack:

        def connected(path=runner, device="adb", **settings):
            opened = StandaloneDevice(Settings(device=device, runner=path, **settings))
            return stack.enter_context(contextlib.closing(opened))

        yield connected


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """Makes a program's files by the plain pipeline, with no delegate."""

    def lowered(model, *args, shapes=None, **config):
        model = model if isinstance(model, nn.Module) else Apply(model)
        edge = to_edge(torch.export.export(model, args, dynamic_shapes=shapes))
        emitted = edge.to_executorch(ExecutorchBackendConfig(**config))
        return program_files.write(emitted, tmp_path_factory.mktemp("program"))

    return lowered


@pytest.fixture(scope="module")
def double(plain):
    return plain(lambda x: x * 2, X)


@pytest.fixture(scope="module")
def dynamic(plain):
    return plain(lambda x: x.T * 2, X, shapes=[({1: torch.export.Dim("n", max=3)},)])


@pytest.fixture(scope="module")
def small_cache(plain):
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    return plain(SmallCache(), X, passes=[InitializedMutableBufferPass(["at"])])


def claims(run):
    return dict(zip(run.claims.claim, run.claims.status, strict=True))


def test_a_model_is_verified_timed_and_profiled_on_a_phone_that_logs_to_logcat(build, phone):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU()).eval()
    run = explore(model, (X,), "benchmark", device="adb", runner=build(TO_LOGCAT), threads=1)
    record = run._index.record
    assert (claims(run)["runs"], claims(run)["matches"]) == ("yes", "yes")
    [timing] = record.timings
    assert min(timing.load_ms, timing.first_call_ms, *timing.samples_ms) > 0
    assert timing.threads == 1
    assert record.profiles
    assert record.device.name == "adb"
    assert "always traces" in record.device.runner
    commands = (phone / "commands").read_text()
    assert sum("cat > ./" in line and ".pte" in line for line in commands.splitlines()) == 1


def test_a_wrong_op_is_placed_as_on_the_host(runner, phone):
    model, args, _ = case("conv_softmax_wrong_axis").build()
    found = explore(model, args, "verify", device="adb://R58M", runner=runner).failure
    on_host = explore_case("conv_softmax_wrong_axis", "verify").failure
    assert "softmax" in found.op
    assert (found.op, found.file, found.line) == (on_host.op, on_host.file, on_host.line)
    assert found.summary == on_host.summary


def test_a_failure_keeps_its_code_and_its_line(build, phone):
    def look_up(x, at):
        return x.index_select(0, at)

    run = explore(
        Apply(look_up), (X, torch.tensor([1])), "verify", check_inputs=[(X, torch.tensor([7]))],
        device="adb", runner=build(TO_LOGCAT),
    )  # fmt: skip
    assert run.failure.message.startswith("InvalidArgument (0x12): ")
    assert run.failure.line == look_up.__code__.co_firstlineno + 1


@pytest.mark.parametrize(("lacks", "status"), [("nothing", "yes"), ("server_mode", "unchecked")])
def test_state_is_checked_only_through_server_mode(build, lacks, status):
    run = explore(Total(), (X,), "verify", device="local", runner=build(without(lacks)))
    assert run.failure is None
    assert claims(run)["state"] == status


def test_two_methods_are_checked_alone_and_their_state_is_unchecked(runner):
    programs = case("state_two_methods").build()[0]
    run = explore(programs, None, "verify", device="local", runner=runner, generated_inputs=0)
    assert run.failure is None
    assert (claims(run)["runs"], claims(run)["state"]) == ("yes", "unchecked")
    assert "in a row" not in run._index.record.stage("verify").detail
    assert "one method at a time" in run.claims.set_index("claim").detail["state"]


def test_other_sizes_are_not_claimed_without_the_flag(build):
    run = explore(
        Apply(lambda x: x * 2), (X,), "verify", check_inputs=[(X[:, :2].clone(),)],
        dynamic_shapes=[({1: torch.export.Dim("n", max=3)},)], generated_inputs=0,
        device="local", runner=build(without("input_shapes")),
    )  # fmt: skip
    details = run.claims.set_index("claim").detail
    assert run.failure is None
    assert claims(run)["matches"] == "unchecked"
    assert "--input_shapes" in details["matches"]
    assert details["runs"].startswith("on 1 input")


def test_a_bare_file_runs_with_its_data(runner, phone, tmp_path):
    model = nn.Linear(3, 4).eval()
    config = ExecutorchBackendConfig(external_constants=True)
    emitted = plain_edge(model, (X,)).to_executorch(config)
    (pte := tmp_path / "a b;$(c).pte").write_bytes(emitted.buffer)
    emitted.write_tensor_data_to_file(str(tmp_path))
    run = explorer.explore(
        pte, (X,), data=list(tmp_path.glob("*.ptd")), reference=model, until="verify",
        device="adb", runner=runner, **QUICK,
    )  # fmt: skip
    assert claims(run)["matches"] == "yes"


def test_a_missing_kernel_is_not_the_models_failure(runner):
    model, args, _ = case("sort_kernel_missing").build()
    run = explore(model, args, "verify", device="local", runner=runner)
    assert run.failure is None
    assert statuses(run)["verify"] == "unavailable"
    assert "has no kernel for aten::sort.values" in run.claims.set_index("claim").detail["runs"]


def test_a_missing_backend_is_named(connect, tmp_path):
    emitted = plain_edge(nn.Linear(3, 4).eval(), (X,), "xnnpack").to_executorch()
    files = program_files.write(emitted, tmp_path)
    files.pte.path.write_bytes(emitted.buffer.replace(b"XnnpackBackend", b"UnknownBackend"))
    with pytest.raises(CannotRun, match="was built without UnknownBackend"):
        connect().load(files).run(CALL)


def test_scalars_and_memory_orders_go_both_ways(connect, plain):
    def function(x, flat, n, scale, flag, nothing):
        return x + x, flat * n * scale, flat > 1, n + 1, nothing

    args = (torch.randn(1, 2, 3, 4).to(memory_format=torch.channels_last), X, 3, 0.5, True, None)
    loaded = connect().load(plain(function, *args))
    torch.testing.assert_close(loaded.run([("forward", list(args))])[0].outputs, function(*args))
    with pytest.raises(RunFailed, match="0x12") as raised:
        loaded.run([("forward", [*args[:2], 4, *args[3:]])])
    assert "same value" in raised.value.output


def test_a_mutated_input_carries_from_call_to_call(connect, plain, phone):
    cache = torch.ones(2, 3)
    loaded = connect().load(plain(lambda x, own: own.add_(x) * 2, X, cache.clone()))
    results = loaded.run([("forward", [X, cache])] * 3)
    torch.testing.assert_close([e.inputs[1] for e in results], [1 + X * n for n in (1, 2, 3)])
    torch.testing.assert_close(results[-1].outputs, [(1 + 3 * X) * 2])
    assert requests_on(phone) == []


@pytest.mark.parametrize("given", [X.int(), X.reshape(3, 2), X.flatten(), 1.0])
def test_an_input_that_an_app_could_not_pass_is_refused(connect, double, given):
    with pytest.raises(RunFailed, match=r"Input 0 of forward is .*; it takes float32"):
        connect().load(double).run([("forward", [given])])


def test_a_dynamic_outputs_shape_is_the_one_that_the_runner_prints(connect, plain):
    x = torch.tensor([0.0, 1, 0, 2, 0, 3])
    loaded = connect().load(plain(torch.nonzero, x))
    for result in loaded.run([("forward", [x])] * 2):
        torch.testing.assert_close(result.outputs, [x.nonzero()])
    with pytest.raises(CannotRun, match="only tensors of a fixed shape"):
        loaded.run([("forward", [x]), ("forward", [x + 1])])


def test_a_smaller_input_goes_through_input_shapes(connect, dynamic, runner):
    if b"-input_shapes" not in subprocess.run([runner, "--help"], capture_output=True).stdout:
        pytest.skip("this runner has no --input_shapes")
    small = X[:, :2].clone()
    [result] = connect().load(dynamic).run([("forward", [small])])
    torch.testing.assert_close(result.outputs, [small.T * 2])


@pytest.mark.parametrize("logging", ["", SILENT, TO_LOGCAT])
def test_a_cache_that_fills_is_timed_within_its_size(connect, build, small_cache, phone, logging):
    device = connect(build(logging))
    loaded = device.load(small_cache)
    results = loaded.run([("forward", [X * n]) for n in range(3)])
    torch.testing.assert_close([e.outputs[0] for e in results], [X * n + n for n in range(3)])
    assert loaded.warm_up(CALL, 0, has_state=True).load_ms > 0
    samples = loaded.time(10, 9)
    # The first of its five calls is a warm-up.
    assert (len(samples), loaded.most_on_one_load()) == (4, 5)
    assert min(samples) > [0]
    assert len(read_calls(loaded.trace(CALL * 3)["forward"].data, "dump")) == 3
    device.unload()
    assert requests_on(phone) == []


def test_a_sequence_that_fails_keeps_its_earlier_results(connect, small_cache, phone):
    with pytest.raises(RunFailed) as raised:
        connect().load(small_cache).run([("forward", [X * n]) for n in range(7)])
    assert len(raised.value.results) == 5
    assert runtime_errors.summary(raised.value).startswith("InvalidArgument (0x12)")
    assert requests_on(phone) == []


def test_programs_are_timed_in_turn(connect, double, small_cache, phone):
    first, second = connect().time_in_turn([double, small_cache], CALL, 0)
    assert len(first) == len(second) >= 7
    assert requests_on(phone) == []


def test_a_call_takes_three_commands(connect, double, phone):
    loaded = connect().load(double)
    loaded.run(CALL)
    (phone / "commands").write_text("")
    torch.testing.assert_close(loaded.run(CALL)[0].outputs, [X * 2])
    assert len((phone / "commands").read_text().splitlines()) == 3
    assert requests_on(phone) == []


def test_what_a_build_cannot_do_has_its_reason(connect, build, double, plain):
    device = connect(build(SILENT, without("etdump_path")))
    assert "traces" not in device.describe().runner
    loaded = device.load(double)
    with pytest.raises(CannotRun, match="no --etdump_path"):
        loaded.trace(CALL)
    with pytest.raises(CannotRun, match="logs no times and writes no ETDump"):
        loaded.warm_up(CALL, 0, has_state=False)
    with pytest.raises(CannotRun, match="not a sequence"):
        loaded.warm_up(CALL * 2, 0, has_state=False)
    files = dataclasses.replace(double.pte, data=(Path("a.ptd"), Path("b.ptd")))
    with pytest.raises(CannotRun, match=r"takes one \.ptd file"):
        device.load(dataclasses.replace(double, files=files)).run(CALL)
    unplanned = MemoryPlanningPass(alloc_graph_output=False)
    with pytest.raises(CannotRun, match="not in the memory plan"):
        device.load(plain(lambda x: x * 2, X, memory_planning_pass=unplanned)).run(CALL)


def test_a_kernel_that_outgrows_the_temporary_pool_is_not_at_fault(connect, plain):
    x = torch.rand(100_000)
    with pytest.raises(CannotRun, match="enlarge temp_allocator_pool"):
        connect().load(plain(lambda x: x.topk(2).values, x)).run([("forward", [x])])


FULL_POOL = (
    "Memory allocation failed: 4800000B requested (adjusted for alignment), 4194304B available",
    "Loading of method forward failed with status 0x21",
)


@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        (aborting(*FULL_POOL), CannotRun, "enlarge method_allocator_pool"),
        (aborting("Backend VulkanBackend is not available."), CannotRun, "not available there"),
        ('[ "$1" = --help ] || kill -ABRT $$', CannotRun, "aborted and logged nothing"),
        ('[ "$1" = --help ] || kill -SEGV $$', RunFailed, "killed by SIGSEGV"),
        ('[ "$1" = --help ] || { : > request0-0.bin; exit 0; }', DeviceFault, "out of disk space"),
        ("echo usage: other", None, ""),
        ("echo usage: other; exit 0", DeviceFault, "is not an executor_runner"),
        (without("inputs"), DeviceFault, "too old an executor_runner"),
        ("exec /system/bin/linker64", DeviceFault, "does not start on adb: .* built for that"),
        ("echo 'CANNOT LINK EXECUTABLE \"r\": library \"libc++_shared.so\" not found' >&2; exit 1",
         DeviceFault, r"does not start .*libc\+\+_shared.*`libraries`"),
    ],
    ids=[
        "pool", "driver", "silent", "crash", "disk", "chatty", "other", "old", "system", "library"
    ],
)  # fmt: skip
def test_each_fault_has_its_own_message(connect, build, double, phone, line, error, words):
    with pytest.raises(error, match=words) if error else contextlib.nullcontext():
        connect(build(line)).load(double).run(CALL)
    assert requests_on(phone) == []


def test_a_call_that_hangs_is_stopped_and_a_slow_load_is_not(connect, build, double, phone):
    hangs = build('case "$*" in *num_executions=1*) exec sleep 60;; esac', name="hangs")
    with pytest.raises(RunTimedOut, match=r"within 0\.3 s"):
        connect(hangs, timeout=0.3).load(double).run(CALL)
    assert not any("sleep" in each["cmdline"] for each in processes_on(phone))
    slow = build('[ "$1" = --help ] || sleep 0.5')
    assert connect(slow, timeout=0.3).load(double).run(CALL)


@pytest.mark.parametrize("calls", [CALL, [*CALL, ("forward", [-X])]], ids=["call", "sequence"])
def test_ctrl_c_ends_the_runner_and_removes_its_files(connect, build, double, phone, calls):
    interrupts = f"sleep 0.1; kill -{signal.SIGINT:d} {os.getpid()}; exec sleep 60"
    loaded = connect(build(f'case "$*" in *--inputs*) {interrupts};; esac')).load(double)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            loaded.run(calls)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not any("sleep" in each["cmdline"] for each in processes_on(phone))
    assert requests_on(phone) == []


def test_a_file_that_is_not_a_program_is_not_run(connect, phone, tmp_path):
    (notes := tmp_path / "notes.txt").write_text(f"touch {phone}/made\n")
    with pytest.raises(DeviceFault, match=r"notes\.txt is not an executor_runner"):
        connect(notes).describe()
    assert not (phone / "made").exists()


@pytest.mark.parametrize(
    ("devices", "address", "words"),
    [
        ("", "adb", "no devices/emulators found"),
        ("device A\ndevice B\n", "adb", "more than one device/emulator"),
        ("device A\n", "adb://B", "device 'B' not found"),
        ("unauthorized A\n", "adb", "device unauthorized"),
        ("offline A\n", "adb://A", "device offline"),
    ],
)
def test_an_unusable_phone_gives_adbs_reason(connect, phone, devices, address, words):
    (phone / "devices").write_text(devices)
    with pytest.raises(DeviceFault, match=f"{address} cannot be reached: adb: {words}"):
        connect(device=address).describe()


def test_a_phone_that_is_unplugged_is_not_the_models_fault(connect, double, phone):
    loaded = connect().load(double)
    (phone / "devices").write_text("")
    with pytest.raises(DeviceFault, match="connection to adb was lost"):
        loaded.run(CALL)


def test_names_stay_text_and_a_library_is_preloaded(connect, build, double, phone, tmp_path):
    serial, name = "a;touch${IFS}made'\"", "$(touch made) `touch made`; a:b='\""
    (phone / "devices").write_text(f"device other\ndevice {serial}\n")
    source = f'#include <stdio.h>\nstatic auto file = fopen("{phone}/loaded", "w");'
    library = tmp_path / f"lib{name}.so"
    compiling = ["c++", "-xc++", "-shared", "-fPIC", "-", "-o", library]
    subprocess.run(compiling, input=source, text=True, check=True)
    device = connect(build(name=name), device=f"adb://{serial}", libraries=[library])
    torch.testing.assert_close(device.load(double).run(CALL)[0].outputs, [X * 2])
    assert (phone / "loaded").exists()
    assert [*tmp_path.rglob("made"), *Path().glob("made")] == []


def test_a_library_that_does_not_load_is_a_fault(connect, tmp_path):
    (library := tmp_path / "libbroken.so").write_text("not a library")
    with pytest.raises(DeviceFault, match=r"does not start .*libbroken\.so"):
        connect(libraries=[library]).describe()


@pytest.mark.slow
def test_it_runs_over_ssh_too(runner, tmp_path):
    with boards.started(tmp_path) as board:
        # This runner is for this machine, so the board stops pretending to be another.
        board.profile.write_text("unset ET_EXPLORER_PREFIX; PATH=/usr/bin:/bin")
        run = explorer.explore(nn.Linear(3, 4), (X,), device=board.address, runner=runner, **QUICK)
        assert run.claims.set_index("claim").status["matches"] == "yes"
        assert list(run.benchmarks.device.unique()) == [board.address]
        assert list(board.temp.iterdir()) == []
