"""Drives the explorer's own runner. `runner.cpp` is the other end, and describes the format."""

import enum
import io
import struct
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.exir.tensor import get_scalar_type, scalar_type_enum

from explorer.backends.registry import for_backend_class, runtime_environment
from explorer.devices.device import (
    DeviceFault,
    Dump,
    Loaded,
    MethodCall,
    Registered,
    Result,
    RunFailed,
    Samples,
    WarmUp,
)
from explorer.devices.program_files import ProgramFiles
from explorer.devices.standalone import building
from explorer.devices.standalone.shell import Process, Shell
from explorer.devices.standalone.tensors import bytes_in_memory, tensor_from
from explorer.fx.programs import cloned, cloned_as_linked

# Starting and loading are not calls, so `timeout` does not bound them.
_LOAD_SECONDS = 300.0
_MOST_WARM_UP_CYCLES = 50
_Request = enum.IntEnum("_Request", "REGISTERED LOAD CALL SET_CYCLE TIME DUMP PEAK_MEMORY", start=0)
_Tag = enum.IntEnum("_Tag", "NONE TENSOR INT DOUBLE BOOL", start=0)


class OwnRunner:
    """The explorer's runner on one device.

    Attributes:
        threads: As they were asked for, or 0; and once it has started, how many it uses.
    """

    title = "the explorer's runner"

    def __init__(
        self, shell: Shell, folder: Path, libraries: Sequence[str], timeout: float, threads: int
    ) -> None:
        self.shell, self.timeout, self.threads = shell, timeout, threads
        self._libraries = libraries
        for file in sorted(folder.iterdir()):
            shell.send(file, file.name, executable=file.name == building.RUNNER)

    def open(self, programs: Sequence[ProgramFiles]) -> Sequence["_Program"]:
        """These programs in one process, so that timing them in turn compares like with like."""
        session = _Session(self)
        return [_Program(session, slot, each) for slot, each in enumerate(programs)]

    def start(self, environment: Mapping[str, str]) -> Process:
        """Start a process, and wait until it is ready. A failure now is not the model's."""
        command = [f"./{building.RUNNER}", str(self.threads), *self._libraries]
        process = self.shell.start(command, {"LD_LIBRARY_PATH": ".", **environment})
        deadline = time.monotonic() + _LOAD_SECONDS
        try:
            process.skip_login_output(deadline)
            self.threads = _Reader(_reply(process, deadline)[1]).number()
        except TimeoutError:
            error: RunFailed = self.shell.stop_overdue(process, _LOAD_SECONDS)
        except EOFError:
            error = self.shell.why_it_ended(process)
        else:
            return process
        said = " ".join(error.output.strip().splitlines()[-2:]) or str(error)
        raise DeviceFault(f"the runner does not start on {self.shell.address}: {said}")


class _Session:
    """One process of the runner, which is started when it is needed and again after a crash."""

    def __init__(self, runner: OwnRunner, environment: Mapping[str, str] | None = None) -> None:
        self.runner, self._shell, self._environment = runner, runner.shell, environment or {}
        self._process: Process | None = None

    def ask(self, request: _Request, slot: int, data: bytes, seconds: float) -> "_Reader":
        process = self._process = self._process or self.runner.start(self._environment)
        try:
            process.forget_log()
            # The time that the inputs take to travel is not the program's.
            process.write(_number(request) + _number(slot) + data, time.monotonic() + _LOAD_SECONDS)
            code, reply = _reply(process, time.monotonic() + seconds)
        except (TimeoutError, EOFError) as error:
            self._process = None
            if isinstance(error, EOFError):
                raise self._shell.why_it_ended(process) from None
            raise self._shell.stop_overdue(process, seconds) from None
        if code:
            # The log comes by another pipe, and is whole only once the process has ended.
            process.end()
            log = process.log()
            self.close()
            raise RunFailed(f"Failed to {reply.decode(errors='replace')}, error: 0x{code:x}", log)
        return _Reader(reply)

    def last_log(self) -> str:
        """End the process, and return what it logged during the last request."""
        assert self._process is not None
        self._process.end()
        log = self._process.log()
        self.close()
        return log

    def close(self) -> None:
        if self._process:
            process, self._process = self._process, None
            self._shell.stop(process)


class _Program(Loaded):
    def __init__(self, session: _Session, slot: int, program: ProgramFiles) -> None:
        self._session, self._slot, self._program = session, slot, program
        self._timeout = session.runner.timeout
        self._cycle_length, self._has_state, self._most_on_one_load = 1, False, 0

    def close(self) -> None:
        """End its process."""
        self._session.close()

    def registered(self) -> Registered:
        environment = runtime_environment(map(for_backend_class, self._program.backend_ids))
        # A process of its own keeps a driver's chatter out of the program's log.
        session = _Session(self._session.runner, environment) if environment else self._session
        reply = session.ask(_Request.REGISTERED, self._slot, b"", _LOAD_SECONDS)
        available, kernels, unavailable = (set(reply.bytes().decode().split()) for _ in range(3))
        log = session.last_log() if environment else ""
        return Registered(available, kernels, frozenset(unavailable), log)

    def check_loads(self, method: str) -> None:
        self._load([method])

    def run(self, calls: Sequence[MethodCall], *, lazily: bool = True) -> list[Result]:
        program = self._program
        results: list[Result] = []
        try:
            self._load([] if lazily else [method for method, _ in calls])
            for method, inputs in cloned_as_linked(list(calls)):
                reply = self._ask(_Request.CALL, _call(method, inputs), self._timeout)
                outputs = [reply.value() for _ in range(reply.number())]
                # The runtime works on copies of the inputs, and returns those that it wrote to.
                for place, value in zip(program.mutated.get(method, ()), outputs, strict=False):
                    inputs[place].copy_(value)
                first = max(0, len(outputs) - program.output_counts[method])
                results.append(Result(outputs[first:], cloned(inputs)))
        except RunFailed as error:
            error.results = results
            raise
        return results

    def warm_up(self, calls: Sequence[MethodCall], seconds: float, *, has_state: bool) -> WarmUp:
        if self._slot == 0:
            self._session.close()  # Peak memory is a whole process's.
        load_ms = self._set_cycle(calls, traced=False)
        [first_ms] = self.time(0, 1)
        self._has_state = has_state
        self.time(seconds, _MOST_WARM_UP_CYCLES)
        return WarmUp(load_ms, first_ms, self._ask(_Request.PEAK_MEMORY).number())

    def time(self, seconds: float, most: int) -> Samples:
        data = b"".join(map(_number, (int(seconds * 1e9), most, self._has_state)))
        length = self._cycle_length
        reply = self._ask(_Request.TIME, data, seconds + self._timeout * length)
        times, self._most_on_one_load = [each / 1e6 for each in reply.numbers()], reply.number()
        return [times[at : at + length] for at in range(0, len(times), length)]

    def most_on_one_load(self) -> int:
        return self._most_on_one_load

    def trace(self, calls: Sequence[MethodCall]) -> dict[str, Dump]:
        self._set_cycle(calls, traced=True)
        self.time(0, 1)
        dump = Dump(self._ask(_Request.DUMP).bytes(), tuple(range(len(calls))))
        return {method: dump for method, _ in calls}

    def _set_cycle(self, calls: Sequence[MethodCall], *, traced: bool) -> float:
        load_ms = self._load([method for method, _ in calls], traced=traced)
        self._ask(_Request.SET_CYCLE, _listed([_call(*each) for each in calls]))
        self._cycle_length, self._has_state = len(calls), False
        return load_ms

    def _load(self, methods: list[str], *, traced: bool = False) -> float:
        """Load the program afresh, and these methods now. Returns the milliseconds that took."""
        files, shell = self._program.pte, self._session.runner.shell
        path, *data = (_text(shell.send_program(each)) for each in (files.path, *files.data))
        flags = _number(files.shares_state) + _number(traced)
        request = path + _listed(data) + _listed(list(map(_text, methods))) + flags
        return self._ask(_Request.LOAD, request).number() / 1e6

    def _ask(
        self, request: _Request, data: bytes = b"", seconds: float = _LOAD_SECONDS
    ) -> "_Reader":
        return self._session.ask(request, self._slot, data, seconds)


def _reply(process: Process, deadline: float) -> tuple[int, bytes]:
    code, size = struct.unpack("<qq", process.read(16, deadline))
    return code, process.read(size, time.monotonic() + _LOAD_SECONDS)


def _number(value: int) -> bytes:
    return struct.pack("<q", value)


def _bytes(data: bytes) -> bytes:
    return _number(len(data)) + data


def _text(text: str) -> bytes:
    return _bytes(text.encode(errors="surrogateescape"))


def _listed(items: list[bytes]) -> bytes:
    return _number(len(items)) + b"".join(items)


def _call(method: str, inputs: list[Any]) -> bytes:
    return _text(method) + _listed(list(map(_value, inputs)))


def _value(value: Any) -> bytes:
    if isinstance(value, torch.Tensor):
        order, data = bytes_in_memory(value)
        axes = (_listed(list(map(_number, each))) for each in (value.shape, order))
        head = _number(_Tag.TENSOR) + _number(scalar_type_enum(value.dtype))
        return head + b"".join(axes) + _bytes(data)
    if isinstance(value, int):
        return _number(_Tag.BOOL if isinstance(value, bool) else _Tag.INT) + _number(value)
    if isinstance(value, float):
        return _number(_Tag.DOUBLE) + struct.pack("<d", value)
    # A string is fixed at export, and the program has None in its place.
    return _number(_Tag.NONE)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = io.BytesIO(data)

    def number(self) -> int:
        return int(struct.unpack("<q", self._data.read(8))[0])

    def numbers(self) -> list[int]:
        return [self.number() for _ in range(self.number())]

    def bytes(self) -> bytes:
        return self._data.read(self.number())

    def value(self) -> Any:
        match self.number():
            case _Tag.TENSOR:
                dtype = get_scalar_type(self.number())
                return tensor_from(dtype, self.numbers(), self.numbers(), self.bytes())
            case _Tag.INT:
                return self.number()
            case _Tag.DOUBLE:
                return struct.unpack("<d", self._data.read(8))[0]
            case _Tag.BOOL:
                return bool(self.number())
        return None
