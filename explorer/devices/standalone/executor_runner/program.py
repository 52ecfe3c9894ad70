"""Runs, times and traces a program in `executor_runner`. One process loads one method."""

import contextlib
import functools
import math
import re
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from explorer.backends.registry import for_backend_class, runtime_environment
from explorer.backends.runtime import CannotRun
from explorer.capture.program_files import byte_count, open_program
from explorer.devices.device import (
    Dump,
    Loaded,
    MethodCall,
    Result,
    RunFailed,
    RunTimedOut,
    Samples,
    WarmUp,
)
from explorer.devices.program_files import ProgramFiles
from explorer.devices.standalone.executor_runner.launcher import RUNNER, Launcher
from explorer.devices.standalone.executor_runner.signature import Signature
from explorer.devices.standalone.shell import Process
from explorer.fx.programs import cloned, cloned_as_linked
from explorer.util import units

# Loading is not a call, so `timeout` does not bound it.
_LOAD_SECONDS = 300.0
# An ETDump is slow to read, and its size is not known before it is fetched.
_MOST_DUMPED_CALLS, _DUMP_BYTES = 20, 2**24
_ITERATION = re.compile(r"Iteration \d+ of \d+: ([\d.]+) ms")
_LOADED = re.compile(r"Model loaded in ([\d.]+) ms")


class ExecutorRunner(Launcher):
    """The user's `executor_runner` on one device."""

    def open(self, programs: Sequence[ProgramFiles]) -> Sequence["_Program"]:
        """These programs, each of which starts a process for every request."""
        return [_Program(self, each) for each in programs]


class _Program(Loaded):
    def __init__(self, runner: Launcher, program: ProgramFiles) -> None:
        self._runner, self._program = runner, program
        # For each method, a time that is enough to start the runner and load it.
        self._load_seconds: dict[str, float] = {}
        # The call that is timed, whose inputs stay on the device until `close`.
        self._timed_stem, self._timed_flags = "", dict[str, object]()
        self._has_state, self._logs_times = False, True
        self._call_ms, self._capacity, self._most_on_one_load = 0.0, math.inf, 0

    def close(self) -> None:
        """Remove the inputs that it was timed on."""
        if self._timed_stem:
            self._runner.remove(self._timed_stem)
            self._timed_stem = ""

    def registered(self) -> None:
        return None

    def start_log(self) -> str:
        environment = runtime_environment(map(for_backend_class, self._program.backend_ids))
        if not environment:
            return ""
        try:
            flags = self._loading(
                next(name for name, plan in self._plans.items() if plan.delegates)
            )
            process = self._runner.start(environment, **flags, num_executions=0)
            return self._runner.finish(process, _LOAD_SECONDS, _LOAD_SECONDS)[1]
        except RunFailed as error:
            # The first call meets the same failure, and reports it.
            return error.output

    def check_loads(self, method: str) -> None:
        process = self._runner.start(**self._loading(method), num_executions=0)
        started = time.monotonic()
        self._runner.finish(process, _LOAD_SECONDS, _LOAD_SECONDS)
        self._load_seconds[method] = 2 * (time.monotonic() - started)

    def run(self, calls: Sequence[MethodCall], *, lazily: bool = True) -> list[Result]:
        method, results = self._method_of(calls), list[Result]()
        all_inputs = [inputs for _, inputs in cloned_as_linked(list(calls))]
        mutated = self._program.mutated.get(method.name, ())
        is_repeated = len(calls) == 1 or (not mutated and _is_one_call(method, calls))
        is_served = not is_repeated or (len(calls) > 2 and self._why_not_served(method) is None)
        steps = (self._served if is_served else self._repeated)(method, all_inputs)
        try:
            with contextlib.closing(steps):
                for inputs, outputs in zip(all_inputs, steps, strict=True):
                    # The runtime works on copies of the inputs, and returns those it wrote to.
                    for place, value in zip(mutated, outputs, strict=False):
                        inputs[place].copy_(value)
                    first = max(0, len(outputs) - self._program.output_counts[method.name])
                    results.append(Result(outputs[first:], cloned(inputs)))
        except RunFailed as error:
            error.results = results
            raise
        return results

    def warm_up(self, calls: Sequence[MethodCall], seconds: float, *, has_state: bool) -> WarmUp:
        if len(calls) > 1:
            raise CannotRun(f"{RUNNER} times one call again and again, and not a sequence")
        self.close()
        self._timed_stem = self._runner.new_stem()
        self._timed_flags = self._put(self._timed_stem, self._method_of(calls), calls[0][1])
        self._has_state, self._capacity, self._most_on_one_load = has_state, math.inf, 0
        load_ms, times = self._times(2)
        return WarmUp(load_ms, times[:1])

    def time(self, seconds: float, most: int) -> Samples:
        most = most if self._logs_times else min(most, _MOST_DUMPED_CALLS)
        count = max(1, min(most, int(seconds * 1000 / max(self._call_ms, 1e-6))))
        # Each process starts cold, so its first call is a warm-up, unless it can make no other.
        times = self._times(1 + count)[1]
        return [[each] for each in times[1:] or times]

    def most_on_one_load(self) -> int:
        return self._most_on_one_load

    def trace(self, calls: Sequence[MethodCall]) -> dict[str, Dump]:
        self._runner.require("etdump_path", "an ETDump")
        method = self._method_of(calls)
        if not _is_one_call(method, calls):
            raise CannotRun(f"{RUNNER} writes no ETDump of calls with different inputs")
        with self._request() as stem:
            flags = self._put(stem, method, calls[0][1])
            self._execute(len(calls), flags | {"etdump_path": f"{stem}-dump"})
            return {method.name: Dump(self._dump(stem), tuple(range(len(calls))))}

    @functools.cached_property
    def _plans(self) -> dict[str, Any]:
        plans = open_program(self._program.pte.path).program.execution_plan
        return {plan.name: plan for plan in plans}

    @functools.cached_property
    def _methods(self) -> dict[str, Signature]:
        return {name: Signature(plan) for name, plan in self._plans.items()}

    def _method_of(self, calls: Sequence[MethodCall]) -> Signature:
        first, *others = dict.fromkeys(method for method, _ in calls)
        if others:
            names = units.listing([first, *others])
            raise CannotRun(f"{RUNNER} loads one method at a time, so it cannot call {names}")
        self._methods[first].check_outputs()
        return self._methods[first]

    def _loading(self, method: str) -> dict[str, object]:
        """The flags that load a method. Its files are sent if they are not there."""
        runner, files = self._runner, self._program.pte
        if len(files.data) > 1:
            raise CannotRun(f"{RUNNER} takes one .ptd file, and there are {len(files.data)}")
        if method != next(iter(self._methods)):
            runner.require("method_name", "any method but the first")
        flags: dict[str, object] = {"method_name": method}
        if files.data:
            runner.require("data_path", "a .ptd file")
            flags["data_path"] = runner.shell.send_program(files.data[0])
        return flags | {"model_path": runner.shell.send_program(files.path)}

    def _put(self, stem: str, method: Signature, inputs: Sequence[Any]) -> dict[str, object]:
        """Send a call's inputs, and return the flags that make the call."""
        contents = method.encoded(inputs)
        names = ",".join(f"{stem}.{at}" for at in range(len(contents)))
        flags: dict[str, object] = {"method_name": method.name, "inputs": names}
        if shapes := method.shapes(inputs):
            if "input_shapes" not in self._runner.flags:
                raise CannotRun(
                    f"this {RUNNER} has no --input_shapes, so it takes a dynamic input only at "
                    "its largest size"
                )
            if "" in shapes.split(","):
                raise CannotRun(f"{RUNNER}'s --input_shapes has no known form for a scalar")
            flags["input_shapes"] = shapes
        self._runner.put(stem, contents)
        return flags

    @contextlib.contextmanager
    def _request(self) -> Iterator[str]:
        """A stem for file names. A request that succeeds removes its files as it fetches them."""
        stem = self._runner.new_stem()
        try:
            yield stem
        except BaseException:
            self._runner.remove(stem)
            raise

    def _execute(self, count: int, flags: dict[str, object]) -> tuple[str, str]:
        """Make a call `count` times in a new process. Returns what that printed and logged."""
        runner, method = self._runner, str(flags["method_name"])
        process = runner.start(**self._loading(method) | flags, num_executions=count)
        seconds = self._load_seconds.get(method, 0) + count * runner.timeout
        try:
            return runner.finish(process, seconds, runner.timeout)
        except RunTimedOut:
            if method in self._load_seconds:
                raise
        # The time may have gone on loading.
        self.check_loads(method)
        return self._execute(count, flags)

    def _repeated(
        self, method: Signature, all_inputs: list[Any]
    ) -> Generator[list[Any], None, None]:
        """The outputs of one call that is made again and again.

        A process gives only its last call's outputs, so each call gets a process of its own.
        """
        printing = {"print_output": "summary"} if method.needs_printing else {}
        for count, inputs in enumerate(all_inputs, 1):
            with self._request() as stem:
                flags = self._put(stem, method, inputs) | {"output_file": stem} | printing
                printed, _ = self._execute(count, flags)
                outputs = method.decoded(self._runner.take(stem, method.output_bytes), printed)
            if outputs is None:
                raise self._runner.out_of_space()
            yield outputs

    def _why_not_served(self, method: Signature) -> str | None:
        if "server_mode" not in self._runner.flags:
            return f"this {RUNNER} has no --server_mode, which a sequence of calls needs"
        if method.needs_printing or not method.tensors:
            return f"in a sequence of calls, {RUNNER} gives only tensors of a fixed shape"
        return None

    def _served(self, method: Signature, all_inputs: list[Any]) -> Generator[list[Any], None, None]:
        """The outputs of a sequence of calls in one process, which makes one for each line."""
        runner = self._runner
        if why := self._why_not_served(method):
            raise CannotRun(why)
        if len(set(map(method.shapes, all_inputs))) > 1:
            raise CannotRun(f"{RUNNER} cannot change its inputs' sizes between calls")
        if method.name not in self._load_seconds:
            self.check_loads(method.name)
        with self._request() as stem:
            flags = self._put(stem, method, all_inputs[0]) | self._loading(method.name)
            process = runner.start(**flags, output_file=stem, server_mode="true")
            try:
                for number, inputs in enumerate(all_inputs):
                    if number:
                        self._put(stem, method, inputs)
                    yield self._step(process, stem, method)
            finally:
                runner.shell.kill(process)

    def _step(self, process: Process, stem: str, method: Signature) -> list[Any]:
        """Ask for one call, and wait for its last output to be whole, since there may be no log."""
        runner, (last, spec) = self._runner, max(method.tensors.items())
        file = f"{stem}-{last}.bin"
        is_whole = f"[ -f {file} ] && [ $(wc -c < {file}) = {byte_count(spec)} ]"
        deadline = time.monotonic() + self._load_seconds[method.name] + runner.timeout
        with contextlib.suppress(EOFError):
            process.write(b"\n", deadline)
        pause = 0.005
        while not (files := runner.take(stem, method.output_bytes, is_whole)):
            if time.monotonic() > deadline:
                overdue = runner.shell.stop_overdue(process, runner.timeout)
                raise runner.out_of_space() if runner.take(stem, method.output_bytes) else overdue
            with contextlib.suppress(TimeoutError):
                process.read_to_end(time.monotonic() + (pause := min(2 * pause, 0.5)))
                raise runner.why_it_ended(process)
        if (outputs := method.decoded(files, "")) is None:
            raise runner.out_of_space()
        return outputs

    def _times(self, count: int) -> tuple[float, list[float]]:
        """The milliseconds of a load, and of up to `count` calls that follow it."""
        while True:
            count = int(min(count, self._capacity))
            try:
                load_ms, times = self._times_of_one_process(count)
            except (RunFailed, CannotRun) as error:
                if not self._has_state or count == 1 or isinstance(error, RunTimedOut):
                    raise
                # A model with state may take only so many calls, as one whose cache fills up does.
                done = len(_ITERATION.findall(getattr(error, "output", "")))
                self._capacity = done if 0 < done < count else count // 2
            else:
                self._call_ms = times[-1]
                self._most_on_one_load = max(self._most_on_one_load, count)
                return load_ms, times

    def _times_of_one_process(self, count: int) -> tuple[float, list[float]]:
        if self._logs_times:
            log = self._execute(count, self._timed_flags)[1]
            loads, times = _LOADED.findall(log), _ITERATION.findall(log)
            if loads and len(times) >= count:
                return float(loads[-1]), list(map(float, times[-count:]))
            if "etdump_path" not in self._runner.flags:
                raise CannotRun(
                    f"this {RUNNER} logs no times and writes no ETDump; build it with "
                    "-DEXECUTORCH_ENABLE_LOGGING=ON"
                )
            self._logs_times = False
        with self._request() as stem:
            self._execute(count, self._timed_flags | {"etdump_path": f"{stem}-dump"})
            return _dumped_times(self._dump(stem), count)

    def _dump(self, stem: str) -> bytes:
        data = self._runner.take(stem, _DUMP_BYTES).get("dump", b"")
        # A dump begins with its own length.
        if len(data) < 4 + int.from_bytes(data[:4], "little"):
            raise self._runner.out_of_space()
        return data


def _is_one_call(method: Signature, calls: Sequence[MethodCall]) -> bool:
    """Whether all of these calls have the same inputs."""
    first, *others = ((method.encoded(each), method.shapes(each)) for _, each in calls)
    return all(each == first for each in others)


def _dumped_times(data: bytes, count: int) -> tuple[float, list[float]]:
    """The milliseconds of the load and of each call in an ETDump whose ticks are nanoseconds."""
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    blocks = deserialize_from_etdump_flatcc(data).run_data
    events = [e.profile_event for block in blocks for e in block.events or () if e.profile_event]
    loads, calls = (
        [(each.end_time - each.start_time) / 1e6 for each in events if each.name == name]
        for name in ("Program::load_method", "Method::execute")
    )
    if not loads or len(calls) != count:
        raise CannotRun(f"this {RUNNER} logs no times, and its ETDump has none")
    return loads[0], calls
