"""Drives the user's own build of upstream's `executor_runner`, through its flags.

One process loads one method. Inputs and outputs are files of raw bytes, so their dtypes and memory
orders come from the `.pte`. The runner aborts on any error, and only its log says whose it is.
"""

import contextlib
import functools
import io
import itertools
import math
import os
import re
import shlex
import struct
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from explorer.backends.runtime import CannotRun
from explorer.capture.program_files import byte_count, open_program, value_text
from explorer.devices.device import (
    DeviceFault,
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
from explorer.devices.standalone.shell import Process, Shell
from explorer.devices.standalone.tensors import bytes_in_memory, tensor_from
from explorer.fx import nodes
from explorer.fx.programs import cloned, cloned_as_linked
from explorer.util import units
from explorer.util.tempfiles import temp_root

_RUNNER = "executor_runner"
# Starting and loading are not calls, so `timeout` does not bound them.
_START_SECONDS, _LOAD_SECONDS = 60.0, 300.0
_LONGEST_LOG = 2**20
# An ETDump is slow to read, and its size is not known before it is fetched.
_MOST_DUMPED_CALLS, _DUMP_BYTES = 20, 2**24
# How a program's file begins: ELF, a script, and thin or universal Mach-O.
_PROGRAMS = (b"\x7fELF", b"#!", b"\xcf\xfa\xed\xfe", b"\xca\xfe\xba\xbe")
_SCALARS = {schema.Int: (int, "<q"), schema.Double: (float, "<d"), schema.Bool: (bool, "?")}

_FLAG = re.compile(r"^\s+-(\w+) \(", re.M)
_NOT_LINKED = re.compile(
    r".*(?:loading shared libraries|cannot be preloaded|CANNOT LINK|symbol lookup error"
    r"|version `.*' not found).*"
)
_PRINTED = re.compile(r"^OutputX? (\d+): (?:tensor\(sizes=\[([^\]]*)\]|(.*))", re.M)
_ITERATION = re.compile(r"Iteration \d+ of \d+: ([\d.]+) ms")
_LOADED = re.compile(r"Model loaded in ([\d.]+) ms")
_THREADS = re.compile(r"threadpool with num threads = ([1-9]\d*)")
_REFUSED = re.compile(r"(Loading|Execution) of method (.*) failed with status (0x\w+)")
_GAVE_UP = re.compile(r"main\(\), assert failed.*?: (.*)|assert failed.*(input_shapes.*)")
# A scalar that differs from the exported one is refused by the runtime, as it is from an app.
_OTHER_SCALAR = "should have the same value"
# What the shell and logcat write, even of a runner that logs nothing.
_NOT_THE_RUNNERS = re.compile(r".*(?:Abort|ABRT).*|-+ beginning of .*")
_NOT_WRITTEN = re.compile(r"Failed to (?:open output|open ETDump) file")


class ExecutorRunner:
    """The user's `executor_runner` on one device. Raises `DeviceFault` if it is not usable.

    Attributes:
        flags: The names of the flags that this build has.
        threads: As they were asked for, or 0; and once it has logged that, how many it uses.
    """

    def __init__(
        self, shell: Shell, path: Path, libraries: Sequence[str], timeout: float, threads: int
    ) -> None:
        self.shell, self.timeout, self._name = shell, timeout, path.name
        self._numbers = itertools.count()
        with path.open("rb") as file:
            # The device's shell would take any other file for a script, and run its lines.
            if not file.read(4).startswith(_PROGRAMS):
                raise DeviceFault(f"{path.name} is not an {_RUNNER}: it is not a program")
        if shell.address.kind == "local" and os.access(path, os.X_OK):
            # A copy would not find libraries that are named relative to the file.
            shell.run(f"ln -s {shlex.quote(str(path.resolve()))} {_RUNNER}")
        else:
            shell.send(path, _RUNNER, executable=True)
        # LD_PRELOAD is split at spaces and colons, which a library's own name may have.
        self._links = {f"./preload{at}.so": each for at, each in enumerate(libraries)}
        self._environment = self._preloading() if libraries else {}
        self.flags = self._read_flags()
        self.threads = threads if "cpu_threads" in self.flags else 0
        self._asked_threads = self.threads or -1
        traces = ", which always traces, so its times include the tracer's cost"
        self.title = f"your {_RUNNER}{traces if 'etdump_path' in self.flags else ''}"

    def open(self, programs: Sequence[ProgramFiles]) -> Sequence["_Program"]:
        """These programs, each of which starts a process for every request."""
        return [_Program(self, each) for each in programs]

    def require(self, flag: str, purpose: str) -> None:
        """Raise `CannotRun` if this build lacks a flag. `purpose` says what needs it."""
        if flag not in self.flags:
            raise CannotRun(f"this {_RUNNER} has no --{flag}, which {purpose} needs")

    def start(self, **flags: object) -> Process:
        """Start a process with those of these flags that this build has."""
        # A build with a tracer always writes its dump somewhere.
        usual = {"cpu_threads": self._asked_threads, "print_output": "none"}
        flags = usual | {"etdump_path": "/dev/null"} | flags
        words = (f"--{name}={value}" for name, value in flags.items() if name in self.flags)
        return self.shell.start([f"./{_RUNNER}", *words], self._environment)

    def finish(self, process: Process, seconds: float, limit: float) -> tuple[str, str]:
        """Wait for a process, and return what it printed and logged. Raises if it failed.

        It is stopped after `seconds`, and the error then names `limit`.
        """
        printed = self._printed(process, seconds, limit)
        if process.end() != 0:
            raise self.why_it_ended(process)
        log = process.log(_LONGEST_LOG)
        self.shell.stop(process)
        if threads := _THREADS.search(log):
            self.threads = int(threads[1])
        return printed, log

    def why_it_ended(self, process: Process) -> Exception:
        """The error of a process that failed. Only the program's own is a `RunFailed`."""
        error = self.shell.why_it_ended(process)
        log = error.output
        if unlinked := _NOT_LINKED.search(log):
            return self._does_not_start(unlinked[0])
        if _NOT_WRITTEN.search(log) or error.signal == "SIGXFSZ":
            return self.out_of_space()
        if _OTHER_SCALAR in log:
            return RunFailed("Failed to set the inputs, error: 0x12", log)
        if lack := _lack(error):
            return CannotRun(f"the {_RUNNER} on {self.shell.address} {lack}")
        if refused := _REFUSED.search(log):
            verb = "load" if refused[1] == "Loading" else "execute"
            return RunFailed(f"Failed to {verb} {refused[2]}, error: {refused[3]}", log)
        return error

    def out_of_space(self) -> DeviceFault:
        """The fault behind a file that is missing or short. The runner checks no write."""
        return DeviceFault(
            f"the {_RUNNER} could not write its outputs, so {self.shell.address} may be out of "
            "disk space; TMPDIR on the device names another folder"
        )

    def new_stem(self) -> str:
        """A start for the names of one request's files."""
        return f"request{next(self._numbers)}"

    def put(self, stem: str, contents: Sequence[bytes]) -> None:
        """Write the files `STEM.0`, `STEM.1` and so on, with one command."""
        if not contents:
            return
        sizes = [len(each) for each in contents]
        script = (
            f"cat > {stem}.all || exit 1; at=1; i=0; for n in {' '.join(map(str, sizes))}; do "
            f"tail -c +$at {stem}.all | head -c $n > {stem}.$i || exit 1; "
            f"at=$((at + n)); i=$((i + 1)); done; wc -c < {stem}.all; rm {stem}.all"
        )
        with tempfile.TemporaryFile(dir=temp_root()) as file:
            file.writelines(contents)
            file.seek(0)
            if int(self.shell.run(script, file, sum(sizes))) != sum(sizes):
                raise DeviceFault(f"only a part of the inputs arrived at {self.shell.address}")

    def take(self, stem: str, size: int, once: str = "true") -> dict[str, bytes]:
        """Fetch the files `STEM-*`, by the rest of their names, and remove them and the inputs.

        It does nothing unless the shell command `once` succeeds. `size` sets the time limit.
        """
        script = (
            f'if {once}; then for f in {stem}-*; do [ -f "$f" ] || continue; '
            f'echo "$f" $(wc -c < "$f"); cat "$f"; done; rm -f {stem}-* {stem}.*; fi'
        )
        reply, files = io.BytesIO(self.shell.run(script, size=size)), {}
        while line := reply.readline():
            name, count = line.decode().split()
            files[name.removeprefix(f"{stem}-")] = reply.read(int(count))
        return files

    def remove(self, stem: str) -> None:
        """Remove a request's files, if the device can still be reached."""
        with contextlib.suppress(DeviceFault):
            self.shell.run(f"rm -f {stem}-* {stem}.*")

    def _preloading(self) -> dict[str, str]:
        links = self._links
        linking = "".join(f"ln -s {shlex.quote(to)} {link} && " for link, to in links.items())
        folders = os.fsdecode(self.shell.run(f'{linking}printf %s "$LD_LIBRARY_PATH"'))
        return {"LD_PRELOAD": ":".join(links), "LD_LIBRARY_PATH": f".:{folders}".rstrip(":")}

    def _printed(self, process: Process, seconds: float, limit: float) -> str:
        deadline = time.monotonic() + seconds
        try:
            process.skip_login_output(deadline)
            return process.read_to_end(deadline).decode(errors="replace")
        except EOFError:
            return ""
        except TimeoutError:
            raise self.shell.stop_overdue(process, limit) from None
        except KeyboardInterrupt:
            with contextlib.suppress(DeviceFault):
                self.shell.kill(process)
            raise

    def _read_flags(self) -> set[str]:
        process = self.shell.start([f"./{_RUNNER}", "--help"], self._environment)
        try:
            printed = self._printed(process, _START_SECONDS, _START_SECONDS)
        except RunTimedOut:
            raise self._does_not_start(f"--help took over {_START_SECONDS:g} s") from None
        # The status says little, since gflags exits with 1 after its help.
        status, ended = process.end() or 0, self.shell.why_it_ended(process)
        flags = set(_FLAG.findall(printed))
        if unlinked := _NOT_LINKED.search(ended.output):
            raise self._does_not_start(unlinked[0])
        if not flags and (status > 1 or ended.signal):
            said = ended.output.strip().rpartition("\n")[2][:200] or str(ended)
            raise self._does_not_start(f"{said.rstrip('.')}. Is it built for that system?")
        if lacking := [e for e in ("model_path", "inputs", "output_file") if e not in flags]:
            what = f"too old an {_RUNNER}" if "model_path" in flags else f"not an {_RUNNER}"
            raise DeviceFault(f"{self._name} is {what}: its --help lists no --{lacking[0]}")
        return flags

    def _does_not_start(self, why: str) -> DeviceFault:
        for link, library in self._links.items():
            why = why.replace(link, library)
        is_missing = re.search(r"loading shared libraries|library .* not found", why)
        advice = "; `libraries` sends a library with it" if is_missing else ""
        return DeviceFault(f"{self._name} does not start on {self.shell.address}: {why}{advice}")


def _lack(error: RunFailed) -> str | None:
    """What the runner lacks, if that and not the program made it fail."""
    log, refused = error.output, _REFUSED.search(error.output)
    if backend := re.search(r"Backend (\S+) is not registered", log):
        return (
            f"was built without {backend[1]}. Build it with that backend; `libraries` can add one "
            "only to a runner that links ExecuTorch as a shared library"
        )
    if backend := re.search(r"Backend (\S+) is not available", log):
        return f"has {backend[1]}, but that is not available there: a driver may be missing"
    if kernels := sorted(set(re.findall(r"Missing operator: \[\d+\] (\S+)", log))):
        return (
            f"has no kernel for {units.listing(kernels, 5)}. A selective build may have left that "
            "out; without `device`, the run shows whether ExecuTorch has one"
        )
    if refused and "Memory allocation failed" in log:
        pool = "method" if refused[1] == "Loading" else "temp"
        return (
            f"has too small a fixed memory pool for this program: enlarge {pool}_allocator_pool in "
            "its source. An app that uses `Module` has no such limit"
        )
    if "Failed to parse model file" in log:
        return "cannot read this program, so it may be from an older ExecuTorch"
    if not refused and (gave_up := _GAVE_UP.search(log)):
        return f"gave up before or after the call: {gave_up[1] or gave_up[2]}"
    if error.signal == "SIGABRT" and not _NOT_THE_RUNNERS.sub("", log).strip():
        return (
            "aborted and logged nothing, so the fault may be the program's or the runner's. Build "
            "it with -DEXECUTORCH_ENABLE_LOGGING=ON"
        )
    return None


class _Method:
    """One method's signature, which gives raw bytes their meaning."""

    def __init__(self, plan: Any) -> None:
        self.name: str = plan.name
        self.inputs = [plan.values[at].val for at in plan.inputs]
        self.outputs = [plan.values[at].val for at in plan.outputs]
        self.tensors = {at: e for at, e in enumerate(self.outputs) if isinstance(e, schema.Tensor)}
        self.output_bytes = sum(map(byte_count, self.tensors.values()))

    @property
    def needs_printing(self) -> bool:
        """Whether some output is not settled by its bytes: a scalar, or a dynamic tensor."""
        return not all(_is_static(e) or isinstance(e, schema.Null) for e in self.outputs)

    def check_outputs(self) -> None:
        """Raise `CannotRun` if the runner has no way to hand over an output."""
        for at, each in enumerate(self.outputs):
            if isinstance(each, schema.Tensor):
                is_constant = each.data_buffer_idx or each.extra_tensor_info
                if byte_count(each) and not (each.allocation_info or is_constant):
                    raise CannotRun(
                        f"output {at} of {self.name} is not in the memory plan, and "
                        f"{_RUNNER} gives it no buffer"
                    )
            elif not isinstance(each, schema.Null | schema.Int | schema.Bool | schema.String):
                raise CannotRun(
                    f"output {at} of {self.name} is a {type(each).__name__}, which {_RUNNER} does "
                    "not give in full"
                )

    def encoded(self, values: Sequence[Any]) -> list[bytes]:
        """Each input's file. Raises `RunFailed` for what the runtime would refuse from an app."""
        if len(values) != len(self.inputs):
            takes = units.count(len(self.inputs), "input")
            raise RunFailed(f"{self.name} takes {takes}, and was given {len(values)}.", "")
        return list(map(self._encoded, itertools.count(), self.inputs, values))

    def _encoded(self, at: int, spec: Any, value: Any) -> bytes:
        if isinstance(spec, schema.Null):
            return b"\0"  # It needs a file, which is not read.
        if isinstance(spec, schema.Tensor):
            if isinstance(value, torch.Tensor) and _fits(spec, value):
                # A dynamic input's file has its bound's size, whatever its shape.
                return bytes_in_memory(value)[1].ljust(byte_count(spec), b"\0")
        elif type(spec) not in _SCALARS:
            raise CannotRun(f"{_RUNNER} cannot pass a {type(spec).__name__}, as input {at} is")
        elif type(value) is _SCALARS[type(spec)][0]:
            return struct.pack(_SCALARS[type(spec)][1], value)
        given = nodes.value_text(value)
        raise RunFailed(f"Input {at} of {self.name} is {given}; it takes {value_text(spec)}.", "")

    def shapes(self, values: Sequence[Any]) -> str:
        """These inputs' `--input_shapes`; empty if all have their bounds, and so need none."""
        shapes = [list(getattr(each, "shape", ())) for each in values]
        if shapes == [list(getattr(each, "sizes", ())) for each in self.inputs]:
            return ""
        return ",".join("x".join(map(str, each)) for each in shapes)

    def decoded(self, files: dict[str, bytes], printed: str) -> list[Any] | None:
        """The outputs, from their files and the runner's summary. None if a file is not whole."""
        shown = {int(each[1]): each for each in _PRINTED.finditer(printed)}
        outputs: list[Any] = []
        for at, spec in enumerate(self.outputs):
            if isinstance(spec, schema.Null | schema.String):
                outputs.append(getattr(spec, "string_val", None))
            elif not _is_static(spec) and at not in shown:
                raise CannotRun(f"this {_RUNNER} does not print output {at}'s shape or value")
            elif isinstance(spec, schema.Tensor):
                shape = spec.sizes if _is_static(spec) else re.findall(r"\d+", shown[at][2])
                sizes, dtype = list(map(int, shape)), get_scalar_type(spec.scalar_type)
                data = files.get(f"{at}.bin")
                if data is None or len(data) != math.prod(sizes) * dtype.itemsize:
                    return None
                outputs.append(tensor_from(dtype, sizes, list(spec.dim_order), data))
            else:
                text = shown[at][3].strip()
                outputs.append(text == "True" if isinstance(spec, schema.Bool) else int(text))
        return outputs


def _is_static(spec: Any) -> bool:
    return bool(getattr(spec, "shape_dynamism", None) == schema.TensorShapeDynamism.STATIC)


def _fits(spec: Any, tensor: torch.Tensor) -> bool:
    if tensor.dtype != get_scalar_type(spec.scalar_type) or tensor.dim() != len(spec.sizes):
        return False
    if _is_static(spec):
        return list(tensor.shape) == list(spec.sizes)
    return tensor.numel() <= math.prod(spec.sizes)


class _Program(Loaded):
    def __init__(self, runner: ExecutorRunner, program: ProgramFiles) -> None:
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
            raise CannotRun(f"{_RUNNER} times one call again and again, and not a sequence")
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
            raise CannotRun(f"{_RUNNER} writes no ETDump of calls with different inputs")
        with self._request() as stem:
            flags = self._put(stem, method, calls[0][1])
            self._execute(len(calls), flags | {"etdump_path": f"{stem}-dump"})
            return {method.name: Dump(self._dump(stem), tuple(range(len(calls))))}

    @functools.cached_property
    def _methods(self) -> dict[str, _Method]:
        plans = open_program(self._program.pte.path).program.execution_plan
        return {plan.name: _Method(plan) for plan in plans}

    def _method_of(self, calls: Sequence[MethodCall]) -> _Method:
        first, *others = dict.fromkeys(method for method, _ in calls)
        if others:
            names = units.listing([first, *others])
            raise CannotRun(f"{_RUNNER} loads one method at a time, so it cannot call {names}")
        self._methods[first].check_outputs()
        return self._methods[first]

    def _loading(self, method: str) -> dict[str, object]:
        """The flags that load a method. Its files are sent if they are not there."""
        runner, files = self._runner, self._program.pte
        if len(files.data) > 1:
            raise CannotRun(f"{_RUNNER} takes one .ptd file, and there are {len(files.data)}")
        if method != next(iter(self._methods)):
            runner.require("method_name", "any method but the first")
        flags: dict[str, object] = {"method_name": method}
        if files.data:
            runner.require("data_path", "a .ptd file")
            flags["data_path"] = runner.shell.send_program(files.data[0])
        return flags | {"model_path": runner.shell.send_program(files.path)}

    def _put(self, stem: str, method: _Method, inputs: Sequence[Any]) -> dict[str, object]:
        """Send a call's inputs, and return the flags that make the call."""
        contents = method.encoded(inputs)
        names = ",".join(f"{stem}.{at}" for at in range(len(contents)))
        flags: dict[str, object] = {"method_name": method.name, "inputs": names}
        if shapes := method.shapes(inputs):
            if "input_shapes" not in self._runner.flags:
                raise CannotRun(
                    f"this {_RUNNER} has no --input_shapes, so it takes a dynamic input only at "
                    "its largest size"
                )
            if "" in shapes.split(","):
                raise CannotRun(f"{_RUNNER}'s --input_shapes has no known form for a scalar")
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

    def _repeated(self, method: _Method, all_inputs: list[Any]) -> Generator[list[Any], None, None]:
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

    def _why_not_served(self, method: _Method) -> str | None:
        if "server_mode" not in self._runner.flags:
            return f"this {_RUNNER} has no --server_mode, which a sequence of calls needs"
        if method.needs_printing or not method.tensors:
            return f"in a sequence of calls, {_RUNNER} gives only tensors of a fixed shape"
        return None

    def _served(self, method: _Method, all_inputs: list[Any]) -> Generator[list[Any], None, None]:
        """The outputs of a sequence of calls in one process, which makes one for each line."""
        runner = self._runner
        if why := self._why_not_served(method):
            raise CannotRun(why)
        if len(set(map(method.shapes, all_inputs))) > 1:
            raise CannotRun(f"{_RUNNER} cannot change its inputs' sizes between calls")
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

    def _step(self, process: Process, stem: str, method: _Method) -> list[Any]:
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
                    f"this {_RUNNER} logs no times and writes no ETDump; build it with "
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


def _is_one_call(method: _Method, calls: Sequence[MethodCall]) -> bool:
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
        raise CannotRun(f"this {_RUNNER} logs no times, and its ETDump has none")
    return loads[0], calls
