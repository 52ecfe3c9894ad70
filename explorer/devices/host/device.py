"""The default device: ExecuTorch's Python runtime and torch, in child processes of this machine."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from explorer.backends import registry
from explorer.backends.runtime import CannotRun, Runner
from explorer.devices.device import (
    Device,
    EagerFiles,
    MethodCall,
    Prompt,
    Registered,
    Result,
    RunFailed,
    Samples,
    WarmUp,
)
from explorer.devices.host import contenders, libraries, pte_runner
from explorer.devices.host.pte_runner import PteRunner, as_the_binding_takes
from explorer.devices.host.worker import Worker
from explorer.devices.program_files import ProgramFiles, PteFiles
from explorer.errors import MachineFault
from explorer.fx.nodes import byte_count
from explorer.record.measurements import Peaks
from explorer.util.tempfiles import temporary_folder

# Reading an eager model and compiling it are not calls, so `timeout` does not bound them.
_LOAD_SECONDS, _COMPILE_SECONDS = 300.0, 900.0
# `time_in_turn` may take as long as this many calls.
_MOST_CALLS = 30
# With this many bytes of weights, imports are little of the wait, and memory is what runs out.
_LARGE_MODEL = 400e6


class HostDevice(Device):
    """A `Device` with one child process for each slot, started when it is first needed.

    Args:
        timeout: Seconds that one call may take.
        threads: None for torch's own count.
        libraries: Shared libraries to load into the runtime, in each child that holds a program.
    """

    def __init__(self, timeout: float, threads: int | None, libraries: Sequence[Path] = ()) -> None:
        self.timeout, self._threads, self._libraries = timeout, threads, tuple(libraries)
        self._workers: dict[str, Worker] = {}
        self._held: dict[Worker, object] = {}
        self._to_close = contextlib.ExitStack()

    @property
    def threads(self) -> int:
        return self._threads or torch.get_num_threads()

    def start(self, model: torch.nn.Module | None, *, timed: bool) -> None:
        """Have the children do their imports while the model is lowered.

        A large model's eager child starts only when it is needed, after the peak in `verify`.
        """
        for worker in self._living():
            worker.close_if_dead()
        # A machine that can start no child is reported by the stage that needs one.
        with contextlib.suppress(OSError):
            self._worker("program")
            if timed and _weight_bytes(model) < _LARGE_MODEL:
                self._worker("eager", _libraries_of(model))

    def wait_until_idle(self) -> None:
        """Wait until no child is importing."""
        for worker in self._living():
            # A child that dies is started again if it is needed.
            with contextlib.suppress(RunFailed, MachineFault):
                worker.wait_until_idle()

    def load(self, program: ProgramFiles, slot: str = "program") -> "_Program":
        """Open a program in the slot's child, unless it is open there already."""
        arguments = (self._setup(program.modules), _runner(program))
        return _Program(program, self._opener(slot, program, contenders.Lowered, *arguments))

    def load_eager(self, model: EagerFiles, slot: str) -> "_Eager":
        """Open a model in the slot's child."""
        if model.torch_device != "cpu":
            # A library's import may have touched CUDA, which a fork made after it cannot then use.
            slot = f"{slot} on {model.torch_device}"
        opener = self._opener(slot, model, contenders.Eager, self._setup(model.modules), model)
        return _Eager(model, opener)

    def unload(self) -> None:
        """Have every child let go of its model."""
        self._held.clear()
        for worker in self._living():
            worker.hold(tuple)

    def time_in_turn(
        self, programs: Sequence[ProgramFiles], calls: Sequence[MethodCall], seconds: float
    ) -> list[Samples]:
        """Time the programs in one child, so that their turns can be short."""
        setup = self._setup(tuple(module for each in programs for module in each.modules))
        runners = list(map(_runner, programs))
        worker = self._opener("program", runners, contenders.Interleaved, setup, runners)()
        cycles = [_taken_by(each, calls) for each in programs]
        rounds: list[Samples] = worker.ask(
            "time", cycles, seconds, timeout=_MOST_CALLS * self.timeout
        )
        return rounds

    def peaks(self) -> Peaks:
        """Measure the peaks with torch, in the program's child."""
        return Peaks(*self._worker("program").call(contenders.measure_peaks))

    def close(self) -> None:
        """End every child."""
        self._held.clear()
        self._to_close.close()

    def _setup(self, modules: tuple[str, ...]) -> contenders.ChildSetup:
        # A child outlives its program, and a driver reads its variables only once.
        environment = registry.runtime_environment(registry.installed().values())
        return contenders.ChildSetup(
            self.threads, tuple(sorted(torch.ops.loaded_libraries)), modules, environment
        )

    def _load_libraries(self, worker: Worker, setup: contenders.ChildSetup) -> None:
        """Load the libraries into a child's runtime. Raises `CannotRun` if one does not load."""
        worker.hold(setup.set_up)
        for path in self._libraries:
            try:
                problem = worker.call(libraries.load, path)
            except RunFailed as error:
                problem = f"it stopped the runtime. {_last_words(error)}"
            if problem:
                raise CannotRun(f"the library {path.name} does not load: {problem}.")
        try:
            worker.call(pte_runner.registered)
        except RunFailed as error:
            why = f"the runtime stopped while it started its backends. {_last_words(error)}."
            raise CannotRun(why) from None

    def _opener(
        self, slot: str, key: object, kind: type, setup: contenders.ChildSetup, held: object
    ) -> Callable[[], Worker]:
        """Have the slot's child hold an object, and return a function that gives that child.

        The function makes the object again if the child has died or holds another, as `key` shows.
        """

        def opened() -> Worker:
            worker = self._worker(slot)
            if self._held.get(worker) is not key:
                self._held.pop(worker, None)
                if self._libraries and kind is not contenders.Eager:
                    self._load_libraries(worker, setup)
                worker.hold(kind, setup, held)
                self._held[worker] = key
            return worker

        opened()
        return opened

    def _worker(self, slot: str, modules: Sequence[str] = ()) -> Worker:
        if slot not in self._workers or not self._workers[slot].alive:
            self._workers[slot] = self._to_close.enter_context(Worker(self.timeout, modules))
        return self._workers[slot]

    def _living(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.alive]


class _Timed:
    """Implements `Timed` for a contender in a child process. `opened` returns that child."""

    def __init__(self, opened: Callable[[], Worker]) -> None:
        self._opened = opened
        self._first_call_seconds = self._limit = 0.0

    def warm_up(self, calls: Sequence[MethodCall], seconds: float, *, has_state: bool) -> WarmUp:
        worker = self._opened()
        self._limit = worker.timeout * len(calls) + seconds
        timeout = 2 * self._limit + self._first_call_seconds
        found: WarmUp = worker.ask("warm_up", calls, seconds, has_state, timeout=timeout)
        return found

    def time(self, seconds: float, most: int) -> Samples:
        samples: Samples = self._opened().ask("sample", seconds, most, timeout=self._limit)
        return samples

    def most_on_one_load(self) -> int:
        return int(self._opened().ask("most_on_one_load", timeout=self._limit))

    def gpu_activity_ms(self) -> float:
        return float(self._opened().ask("gpu_activity_ms", timeout=self._limit))


class _Eager(_Timed):
    def __init__(self, model: EagerFiles, opened: Callable[[], Worker]) -> None:
        super().__init__(opened)
        self._first_call_seconds = _COMPILE_SECONDS if model.compiled else 0.0

    def warm_up(self, calls: Sequence[MethodCall], seconds: float, *, has_state: bool) -> WarmUp:
        self._opened().ask("load_only", *dict(calls), timeout=_LOAD_SECONDS)
        return super().warm_up(calls, seconds, has_state=has_state)


class _Program(_Timed):
    def __init__(self, program: ProgramFiles, opened: Callable[[], Worker]) -> None:
        super().__init__(opened)
        self._program = program

    def registered(self) -> Registered:
        found: Registered = self._opened().call(pte_runner.registered)
        return found

    def start_log(self) -> str:
        return self.registered().log

    def check_loads(self, method: str) -> None:
        self._opened().ask("load_only", method)

    def run(self, calls: Sequence[MethodCall], *, lazily: bool = True) -> list[Result]:
        program, worker = self._program, self._opened()
        results: list[Result] = []
        try:
            worker.ask("begin", _taken_by(program, calls), lazily)
            # A request for each call gives each its own time limit, and survives a later crash.
            for number, (method, _) in enumerate(calls):
                raw: Result = worker.ask("step", number, program.mutated.get(method, ()))
                first = max(0, len(raw.outputs) - program.output_counts[method])
                results.append(Result(raw.outputs[first:], raw.inputs))
        except RunFailed as error:
            error.results = results
            raise
        return results

    def warm_up(self, calls: Sequence[MethodCall], seconds: float, *, has_state: bool) -> WarmUp:
        return super().warm_up(_taken_by(self._program, calls), seconds, has_state=has_state)

    def generate(self, prompt: Prompt) -> tuple[str, int]:
        if self._program.own_runtime:
            raise CannotRun(f"the LLM runner cannot drive {self._program.own_runtime.title}")
        worker = self._opened()
        limit = prompt.new_tokens * worker.timeout
        found: tuple[str, int] = worker.ask("generate", prompt, timeout=limit)
        return found

    def trace(self, calls: Sequence[MethodCall]) -> Any:
        worker, taken = self._opened(), _taken_by(self._program, calls)
        with temporary_folder() as folder:
            return worker.ask("trace", taken, folder, timeout=len(calls) * worker.timeout)


def _last_words(error: RunFailed) -> str:
    """How a child ended, with the last line that it wrote."""
    last_line = error.output.strip().rpartition("\n")[2]
    return f"{error} {last_line}".strip(" .")


def _runner(program: ProgramFiles) -> Runner | PteRunner:
    if not isinstance(files := program.files, PteFiles):
        return files
    if len(files.data) > 1:
        raise CannotRun(
            "ExecuTorch's Python runtime opens one .ptd file, and this program has several"
        )
    return PteRunner(files.path, next(map(str, files.data), None), files.shares_state)


def _taken_by(program: ProgramFiles, calls: Sequence[MethodCall]) -> list[MethodCall]:
    if program.own_runtime:
        return list(calls)
    return [(method, list(map(as_the_binding_takes, inputs))) for method, inputs in calls]


def _weight_bytes(model: torch.nn.Module | None) -> int:
    weights = model.parameters() if model is not None else ()
    return sum(byte_count(each) for each in weights if not torch.nn.parameter.is_lazy(each))


def _libraries_of(model: torch.nn.Module | None) -> list[str]:
    """The installed modules that a child will import to unpickle this model.

    The user's own modules may be scripts that do work, so only the libraries that they use count.
    """
    layers = model.modules() if model is not None else ()
    defining = dict.fromkeys(type(each).__module__ for each in layers)
    # These are pickled whole, and never imported.
    copied = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    own = [name for name in defining if not _is_installed(name) and name not in copied]
    used = (
        each for name in own for each in getattr(sys.modules.get(name), "__dict__", {}).values()
    )
    sources = (each.__module__ for each in used if isinstance(each, type | FunctionType))
    installed = filter(_is_installed, dict.fromkeys((*defining, *sources)))
    # Every child has these already.
    return [name for name in installed if not name.startswith("torch.nn.modules.")]


def _is_installed(module: str) -> bool:
    return "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
