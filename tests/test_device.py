"""A run reaches its program only through `Device`, in plain data. Eager gives expected outputs."""

import contextlib
import copy
import pickle

import pytest
import torch
from cases import conv_softmax_wrong_axis
from support import explore, statuses
from torch import nn

from explorer.devices.device import Device, Loaded, RunFailed, Timed
from explorer.devices.host.device import HostDevice
from explorer.devices.host.worker import Worker
from explorer.devices.program_files import ProgramFiles

HANDLES = {"load": Loaded, "load_eager": Timed}


class Log(list):
    """Each request, as its name, arguments and result. `is_open` says that one is under way."""

    is_open = False

    def named(self, name):
        return [(args, result) for each, args, result in self if each == name]


class Recorded:
    """Has only the members of `interface`. What crosses a loaded program's is pickled each way."""

    def __init__(self, inner, interface, log):
        self._inner, self._interface, self._log = inner, interface, log

    def __getattr__(self, name):
        if isinstance(getattr(self._interface, name), property):
            return getattr(self._inner, name)

        def request(*args, **kwargs):
            args, kwargs = self._sent((args, kwargs))
            self._log.is_open = True
            try:
                result = self._sent(getattr(self._inner, name)(*args, **kwargs))
            finally:
                self._log.is_open = False
            self._log.append((name, args, result))
            return Recorded(result, HANDLES[name], self._log) if name in HANDLES else result

        return request

    def _sent(self, value):
        return value if self._interface is Device else pickle.loads(pickle.dumps(value))


@pytest.fixture
def log(monkeypatch, host_devices):
    """The requests of the test's runs. Reaching a child in any other way fails the test."""
    log, request = Log(), Worker._request

    def open_device(settings):
        inner = host_devices(settings.timeout, settings.threads)
        return contextlib.nullcontext(Recorded(inner, Device, log))

    def only_from_the_device(*args):
        if not log.is_open:
            pytest.fail("a child was asked behind the device's back")
        return request(*args)

    monkeypatch.setattr("explorer.pipeline.results.open_device", open_device)
    monkeypatch.setattr(Worker, "_request", only_from_the_device)
    return log


class RunningSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("total", torch.zeros(1, 4))

    def forward(self, x):
        self.total.add_(x)
        return self.linear(self.total)


def test_a_model_with_state_is_verified_timed_and_profiled_through_the_device(log):
    model = RunningSum().eval().requires_grad_(False)
    calls = [(torch.full((1, 4), value),) for value in (1.0, -3.0, 0.5)]
    run = explore(model, calls[0], "benchmark", calls=calls, fixes=["init_buffers"])
    assert run.failure is None
    assert (statuses(run)["verify"], statuses(run)["benchmark"]) == ("ok", "ok")
    assert set(run.benchmarks.contender) == {"xnnpack", "eager"}
    assert len(run.events)
    assert {name for name, *_ in log} == {
        "start", "load", "registered", "run", "wait_until_idle", "unload", "load_eager",
        "warm_up", "time", "most_on_one_load", "trace", "report_to", "check_connected",
    }  # fmt: skip
    [sequence] = [results for _, results in log.named("run") if len(results) > 1]
    eager = copy.deepcopy(model)
    torch.testing.assert_close([each.outputs for each in sequence], [[eager(*e)] for e in calls])


def test_the_search_for_a_wrong_op_runs_its_variants_through_the_device(log):
    model, args, _ = conv_softmax_wrong_axis.build()
    run = explore(model, args, "verify")
    assert "softmax" in run.failure.op
    # The program itself, then one with no delegate, then one that returns its intermediates.
    # Any further runs are tries of a cure.
    own, undelegated, exposed = (results[0].outputs for _, results in log.named("run")[:3])
    expected = model(*args).detach()
    assert not torch.allclose(own[0], expected, atol=1e-3)
    torch.testing.assert_close(undelegated, [expected])
    assert len(exposed) > 1


def counting_runner():
    """A runner whose method returns how many instances were alive just before its own load."""

    class Instance:
        alive = 0

        def __init__(self):
            self.others = Instance.alive
            Instance.alive += 1

        def __del__(self):
            Instance.alive -= 1

        def __call__(self, inputs):
            return [self.others // inputs[0]]

    class Runner:
        def load(self, methods):
            return dict.fromkeys(methods, Instance())

        def trace(self, calls):
            return Instance.alive

    return Runner()


def test_the_host_holds_no_loaded_program_between_batches():
    program = ProgramFiles(
        counting_runner(), "its own runtime", frozenset(), "cpu", False, (), {"forward": 1}, {}
    )
    works, raises = [("forward", [1])], [("forward", [0]), ("forward", [1])]
    with contextlib.closing(HostDevice(60, 1)) as device:
        loaded = device.load(program)
        with pytest.raises(RunFailed, match="ZeroDivisionError"):
            loaded.run(raises)
        assert [loaded.run(works)[0].outputs for _ in range(2)] == [[0], [0]]
        assert loaded.trace(works) == 0
