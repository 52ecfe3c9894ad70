"""Runs a `.pte` in ExecuTorch's Python runtime. Child processes import it, so it stays light."""

import contextlib
import functools
import importlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from explorer.devices.device import CUT_SHORT, Dump, MethodCall, Prompt, Registered
from explorer.util.collector import WORTH_RELEASING, trim_heap

# What the backends wrote as they started, which each does once in a process.
_start_log: list[str] = []


def runtime() -> Any:
    """The runtime's C++ extension.

    Its Python wrapper is avoided, as on 1.5 it takes 4 s to import.
    """
    return importlib.import_module("executorch.extension.pybindings._C")


def runtime_backends() -> set[str]:
    """The ids of the backends that this runtime can run."""
    return set(filter(runtime()._is_available, runtime()._get_registered_backend_names()))


def registered() -> Registered:
    """The backends and kernels that the runtime has now."""
    with _noting_errors(_start_log):
        available = runtime_backends()
    unavailable = frozenset(runtime()._get_registered_backend_names()) - available
    kernels = set(runtime()._get_operator_names())
    return Registered(available, kernels, unavailable, "".join(_start_log))


@contextlib.contextmanager
def _noting_errors(log: list[str]) -> Iterator[None]:
    """Append to `log` what native code writes to standard error inside the block."""
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
        file.seek(0)
        log.append(file.read().decode(errors="replace"))


def as_the_binding_takes(value: Any) -> Any:
    """Convert an input to a form that the Python binding accepts and passes on unchanged."""
    # A string is fixed at export, and the program has None in its place.
    if isinstance(value, str):
        return None
    if not isinstance(value, torch.Tensor) or value.is_contiguous():
        return value
    if value.dim() == 4 and value.is_contiguous(memory_format=torch.channels_last):
        return value
    # The binding accepts only those two layouts, so the same bytes are passed as contiguous.
    dense = value.clone()
    return dense.as_strided((dense.numel(),), (1,)).view(dense.shape)


@dataclass
class PteRunner:
    """Loads and traces a `.pte` through the Python binding.

    The binding gives all methods of a loaded program the same memory arenas, which an app does only
    for a program that `shares_state`. Any other program is therefore opened once for each method.
    """

    path: Path
    data_path: str | None
    shares_state: bool

    def load(self, methods: Collection[str]) -> dict[str, Callable[[Any], Any]]:
        """Load these methods afresh, and return each as a function of its flat inputs."""
        # A method does not keep its program alive.
        self._programs = self._opened(methods, traced=False)
        return {name: program.load_method(name) for name, program in self._programs.items()}

    def load_lazily(self, methods: Collection[str]) -> dict[str, Callable[[Any], Any]]:
        """Load each method at its first call, as `Module` does. Loading can reset shared state."""
        self._programs = self._opened(methods, traced=False)
        loaded = functools.cache(lambda name: self._programs[name].load_method(name))

        def call(name: str, inputs: Any) -> Any:
            return loaded(name)(inputs)

        return {name: functools.partial(call, name) for name in methods}

    def release(self) -> None:
        """Free the loaded programs. Their methods must not be called again."""
        self._programs = {}
        if self.path.stat().st_size > WORTH_RELEASING:
            trim_heap()

    def trace(self, calls: Sequence[MethodCall], folder: Path) -> dict[str, Dump]:
        """Make the calls with the event tracer on. The binding writes its dumps to `folder`."""
        programs = self._opened(dict(calls), traced=True)
        functions = {name: program.load_method(name) for name, program in programs.items()}
        for method, inputs in calls:
            functions[method](inputs)
        dumps: dict[int, Dump] = {}
        for program in programs.values():
            if id(program) not in dumps:
                path = folder / f"{len(dumps)}.etdump"
                program.write_etdump_result_to_file(str(path), str(path.with_name("debug.bin")))
                own = [at for at, (method, _) in enumerate(calls) if programs[method] is program]
                dumps[id(program)] = Dump(path.read_bytes(), tuple(own))
        return {method: dumps[id(program)] for method, program in programs.items()}

    def generate(self, prompt: Prompt) -> tuple[str, int]:
        """Continue a prompt greedily. Returns the new text, and how many tokens the prompt was."""
        from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

        self.release()
        runner = TextLLMRunner(str(self.path), str(prompt.tokenizer), self.data_path)
        config = GenerationConfig(
            echo=False, max_new_tokens=1, temperature=0, num_bos=prompt.bos_tokens
        )
        counts: list[int] = []
        pieces: list[str] = []
        runner.generate(
            prompt.text, config, None, lambda stats: counts.append(stats.num_prompt_tokens)
        )
        runner.reset()
        config.max_new_tokens = prompt.new_tokens
        try:
            runner.generate(prompt.text, config, pieces.append)
        except UnicodeDecodeError:
            # The Python binding cannot pass on a token that is a part of a character. An app can.
            pieces.append(CUT_SHORT)
        return "".join(pieces), counts[0]

    def _opened(self, methods: Collection[str], *, traced: bool) -> dict[str, Any]:
        def opened() -> Any:
            # With no debug buffer the tracer records times and no tensors.
            return runtime()._load_program(
                str(self.path), enable_etdump=traced, data_path=self.data_path
            )

        if self.shares_state:
            return dict.fromkeys(methods, opened())
        return {method: opened() for method in methods}
