"""The programs and eager models that a child process holds, runs and times.

Child processes import this module, so it stays light.
"""

import gc
import importlib
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from explorer.devices.device import EagerFiles, MethodCall, Prompt, Result, Samples, WarmUp
from explorer.devices.host.pte_runner import PteRunner, runtime
from explorer.devices.in_turn import medians_in_turn

if TYPE_CHECKING:
    from explorer.backends.runtime import Runner


@dataclass(frozen=True)
class ChildSetup:
    """What a child process needs: a thread count, the code that registers ops, and variables."""

    threads: int
    libraries: tuple[str, ...]
    modules: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)

    def set_up(self) -> None:
        """Apply these settings to the current process."""
        os.environ.update(self.environment)
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(False)
        for module in self.modules:
            importlib.import_module(module)
        runtime()  # Kernel libraries register with it, so it must be loaded first.
        for library in self.libraries:
            torch.ops.load_library(library)


class Contender:
    """A program or an eager model whose methods can be called and timed.

    The unit of timing is a *cycle*: one call, or the steps of a sequence in order.
    """

    def __init__(self, setup: ChildSetup) -> None:
        setup.set_up()

    def load(self, methods: Collection[str]) -> dict[str, Callable[[Any], Any]]:
        """Load one instance, and return each method as a function of its inputs."""
        raise NotImplementedError

    def reload(self, methods: Collection[str]) -> dict[str, Callable[[Any], Any]]:
        """Load an instance whose state has its starting values."""
        return self.load(methods)

    def load_only(self, *methods: str) -> None:
        """Load these methods without calling them."""
        self.load(methods)

    def warm_up(self, cycle: Sequence[MethodCall], seconds: float, has_state: bool) -> WarmUp:
        """Load, time the cycle once, and repeat it for `seconds`."""
        self._has_state = has_state
        started = time.perf_counter()
        self._functions = self.load(dict(cycle))
        load_ms = (time.perf_counter() - started) * 1000
        self._cycle, self._since_load, self._most_on_one_load = cycle, 0, 0
        inputs = pytree.tree_leaves([inputs for _, inputs in cycle])
        pristine = list(map(_copied, inputs))
        self._restore: list[tuple[Any, Any]] = []
        first_ms = self._time_cycle()
        pairs = zip(inputs, pristine, strict=True)
        self._restore = [
            (a, b) for a, b in pairs if isinstance(a, torch.Tensor) and not torch.equal(a, b)
        ]
        self.sample(seconds, 50)
        return WarmUp(load_ms, first_ms)

    def sample(self, seconds: float, most: int) -> Samples:
        """Repeat the cycle for `seconds`, at most `most` times, and return each call's time."""
        deadline = time.perf_counter() + seconds
        gc.disable()
        try:
            samples = [self._time_or_reload()]
            while len(samples) < most and time.perf_counter() < deadline:
                samples.append(self._time_or_reload())
        finally:
            gc.enable()
        return samples

    def most_on_one_load(self) -> int:
        """The most cycles so far that ran in a row without a reload."""
        return self._most_on_one_load

    def gpu_activity_ms(self) -> float:
        """The summed time of a cycle's CUDA kernels and copies, with the L2 cache flushed."""
        from torch._inductor.utils import do_bench_using_profiling

        return float(do_bench_using_profiling(self._time_or_reload))

    def _time_or_reload(self) -> list[float]:
        """Time one cycle. A model with state is reloaded if it fails, as its cache may be full."""
        try:
            return self._time_cycle()
        except Exception:
            if not self._has_state:
                raise
        self._functions, self._since_load = self.reload(dict(self._cycle)), 0
        return self._time_cycle()

    def _time_cycle(self) -> list[float]:
        # A model that writes to its input would otherwise drift to infinities or denormals.
        for tensor, value in self._restore:
            tensor.copy_(value)
        times = []
        for method, inputs in self._cycle:
            function = self._functions[method]
            started = time.perf_counter_ns()
            function(inputs)
            times.append((time.perf_counter_ns() - started) / 1e6)
        self._since_load += 1
        self._most_on_one_load = max(self._most_on_one_load, self._since_load)
        return times


def _copies(outputs: Any) -> list[Any]:
    return [_copied(output) for output in pytree.tree_leaves(outputs)]


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class Eager(Contender):
    """A model that torch runs, in eager mode or through `torch.compile`."""

    def __init__(self, setup: ChildSetup, files: EagerFiles) -> None:
        super().__init__(setup)
        self._compiled, self._device = files.compiled, files.torch_device
        self._sources = files.sources
        self._modules: dict[Path, Any] = {}
        # This only tests the pickle. The weights are read after the program has loaded its own,
        # which briefly take twice their size.
        for path in set(files.sources.values()):
            if path.suffix != ".pt2":
                torch.load(path, weights_only=False, mmap=True)

    def load(self, methods: Collection[str]) -> dict[str, Callable[[Any], Any]]:
        for path in {self._sources[method] for method in methods} - self._modules.keys():
            self._modules[path] = module_on(self._device, path)
        return {method: self._function_of(method) for method in methods}

    def reload(self, methods: Collection[str]) -> dict[str, Callable[[Any], Any]]:
        self._modules.clear()
        return self.load(methods)

    def _function_of(self, method: str) -> Callable[[Any], Any]:
        path = self._sources[method]
        function = self._modules[path]
        if method != "forward" and path.suffix != ".pt2":
            function = getattr(function, method)
        if self._compiled:
            function = torch.compile(function)
        if self._device == "cpu":
            return lambda inputs: function(*inputs[0], **inputs[1])

        def with_copies(inputs: Any) -> Any:
            """A program copies its inputs in and its outputs out, which waits for the device."""
            args, kwargs = _moved(inputs, self._device)
            return _moved(function(*args, **kwargs), "cpu")

        return with_copies


def module_on(device: str, source: Path) -> Any:
    """Load a pickled module or a `.pt2`, and move it to this torch device."""
    if source.suffix != ".pt2":
        module = torch.load(source, weights_only=False)
        return module if device == "cpu" else module.to(device)
    program = torch.export.load(source)
    if device == "cpu":
        return program.module()
    from torch.export.passes import move_to_device_pass

    # An exported graph also names devices in its calls' arguments.
    return move_to_device_pass(program, device).module()


def _moved(values: Any, device: str) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


class Lowered(Contender):
    """An emitted program, in whichever runtime `runner` uses."""

    def __init__(self, setup: ChildSetup, runner: "Runner | PteRunner") -> None:
        super().__init__(setup)
        runtime()._unsafe_reset_threadpool(setup.threads)
        self._runner = runner
        self._steps: Sequence[MethodCall] = ()
        self._in_sequence: dict[str, Callable[[Any], Any]] = {}

    def load(self, methods: Collection[str]) -> dict[str, Callable[[Any], Any]]:
        return self._runner.load(methods)

    def trace(self, calls: Sequence[MethodCall], folder: Path) -> Any:
        """Profile the calls. `folder` is for the files of ExecuTorch's tracer."""
        runner = self._runner
        return runner.trace(calls, folder) if isinstance(runner, PteRunner) else runner.trace(calls)

    def generate(self, prompt: Prompt) -> tuple[str, int]:
        """Continue a prompt in ExecuTorch's LLM runner."""
        assert isinstance(self._runner, PteRunner)
        return self._runner.generate(prompt)

    def begin(self, steps: Sequence[MethodCall], lazily: bool) -> None:
        """Start a batch of calls on one fresh load. `step` then makes each call."""
        # A batch that failed has left its instance behind.
        self._release()
        runner = self._runner
        load = runner.load_lazily if lazily and isinstance(runner, PteRunner) else runner.load
        self._steps, self._in_sequence = steps, load(dict(steps))

    def step(self, number: int, mutated: Sequence[int]) -> Result:
        """Make one of the calls that `begin` was given.

        The runtime works on copies of the inputs, and returns those `mutated` before the outputs.
        """
        method, inputs = self._steps[number]
        outputs = _copies(self._in_sequence[method](inputs))
        for place, value in zip(mutated, outputs, strict=False):
            inputs[place].copy_(value)
        if number == len(self._steps) - 1:
            self._release()
        return Result(outputs, list(map(_copied, inputs)))

    def _release(self) -> None:
        """Free the loaded methods and their weights, since the parent runs eager next."""
        self._steps, self._in_sequence = (), {}
        if isinstance(self._runner, PteRunner):
            self._runner.release()


class Interleaved:
    """Several programs in one child, to be timed in turn. The last is the candidate."""

    def __init__(self, setup: ChildSetup, runners: list["Runner | PteRunner"]) -> None:
        self._programs = [Lowered(setup, runner) for runner in runners]

    def time(self, cycles: list[list[MethodCall]], seconds: float) -> list[Samples]:
        """Time the cycles in turn. Returns median milliseconds by program, round and call."""
        for program, own in zip(self._programs, cycles, strict=True):
            # State is not known here. Assuming it is harmless: a real fault recurs after a reload.
            program.warm_up(own, 0, has_state=True)
        return medians_in_turn([each.sample for each in self._programs], seconds)


def measure_peaks() -> tuple[float, float]:
    """Measure the GFLOP/s of a large matrix product and the GB/s of a large copy.

    The product is in float32, and the copy is too large for any cache.
    """

    def best(work: Callable[[], Any]) -> float:
        times = []
        for _ in range(6):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return min(times)

    side, elements = 1024, 2**24
    matrix, product = torch.rand(side, side), torch.empty(side, side)
    source, target = torch.ones(elements), torch.empty(elements)
    compute = 2 * side**3 / best(lambda: torch.mm(matrix, matrix, out=product))
    return compute / 1e9, 2 * 4 * elements / best(lambda: target.copy_(source)) / 1e9
