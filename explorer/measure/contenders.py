"""The things that a child process runs and times. Imported in the child, so it stays light."""

import gc
import importlib
import io
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from explorer.measure.pte_runner import runtime

if TYPE_CHECKING:
    from explorer.backends.runtime import Runner


@dataclass(frozen=True)
class Host:
    """What a child needs in order to match the parent: threads, and libraries of custom ops."""

    threads: int
    libraries: tuple[str, ...]
    modules: tuple[str, ...] = ()

    def set_up(self) -> None:
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(False)
        for module in self.modules:
            importlib.import_module(module)
        runtime()  # Kernel libraries register with it, so it must be loaded first.
        for library in self.libraries:
            torch.ops.load_library(library)


class Contender:
    """Something whose methods can be called and timed."""

    def load(self, method: str) -> Callable[[Any], Any]:
        """A fresh instance of the method, as a function of its inputs."""
        raise NotImplementedError

    def load_only(self, method: str) -> None:
        self.load(method)

    def run(self, method: str, inputs: Any) -> list[Any]:
        return [_copied(output) for output in pytree.tree_leaves(self.load(method)(inputs))]

    def prepare(self, method: str, inputs: Any, seconds: float) -> tuple[float, float]:
        """Load, call once and warm up. Returns the first two times, in milliseconds."""
        started = time.perf_counter()
        function = self.load(method)
        load_ms = (time.perf_counter() - started) * 1000
        self._function, self._inputs = function, inputs
        pristine = pytree.tree_map(_copied, inputs)
        self._restore: list[tuple[Any, Any]] = []
        first_ms = self._time_one()
        pairs = zip(pytree.tree_leaves(inputs), pytree.tree_leaves(pristine), strict=True)
        self._restore = [
            (a, b) for a, b in pairs if isinstance(a, torch.Tensor) and not torch.equal(a, b)
        ]
        self.sample(seconds, 50)
        return load_ms, first_ms

    def sample(self, seconds: float, most: int) -> list[float]:
        deadline = time.perf_counter() + seconds
        gc.disable()
        try:
            samples = [self._time_one()]
            while len(samples) < most and time.perf_counter() < deadline:
                samples.append(self._time_one())
        finally:
            gc.enable()
        return samples

    def gpu_activity_ms(self) -> float:
        """The summed time of a call's CUDA kernels and copies, with the L2 cache flushed."""
        from torch._inductor.utils import do_bench_using_profiling

        return float(do_bench_using_profiling(lambda: self._function(self._inputs)))

    def _time_one(self) -> float:
        # A model that writes to its input would otherwise drift to infinities or denormals.
        for tensor, value in self._restore:
            tensor.copy_(value)
        started = time.perf_counter_ns()
        self._function(self._inputs)
        return (time.perf_counter_ns() - started) / 1e6


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


class Eager(Contender):
    """The model in torch. `sources` holds, for each method, a pickled module or a `.pt2`."""

    def __init__(self, host: Host, sources: dict[str, bytes], compiled: bool, device: str) -> None:
        host.set_up()
        self._compiled, self._device = compiled, device
        self._modules = {method: module_on(device, data) for method, data in sources.items()}

    def load(self, method: str) -> Callable[[Any], Any]:
        module = self._modules[method]
        function = torch.compile(module) if self._compiled else module
        if self._device == "cpu":
            return lambda inputs: function(*inputs[0], **inputs[1])

        def with_copies(inputs: Any) -> Any:
            """A program copies its inputs in and its outputs out, which waits for the device."""
            args, kwargs = _moved(inputs, self._device)
            return _moved(function(*args, **kwargs), "cpu")

        return with_copies


def module_on(device: str, source: bytes) -> Any:
    if source[:2] != b"PK":
        module = pickle.loads(source)
        return module if device == "cpu" else module.to(device)
    program = torch.export.load(io.BytesIO(source))
    if device == "cpu":
        return program.module()
    from torch.export.passes import move_to_device_pass

    # An exported graph also names devices in its calls' arguments.
    return move_to_device_pass(program, device).module()


def _moved(values: Any, device: str) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)


class Lowered(Contender):
    """An emitted program, in whichever runtime `runner` uses."""

    def __init__(self, host: Host, runner: "Runner") -> None:
        host.set_up()
        runtime()._unsafe_reset_threadpool(host.threads)
        self._runner = runner

    def load(self, method: str) -> Callable[[Any], Any]:
        return self._runner.load(method)

    def trace(self, method: str, inputs: Any, calls: int) -> Any:
        return self._runner.trace(method, inputs, calls)


def measure_peaks() -> tuple[float, float]:
    """GFLOP/s of a large float32 matrix product, and GB/s of a copy too large for any cache."""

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
