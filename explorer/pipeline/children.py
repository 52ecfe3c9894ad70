"""The child processes of one run, or of one search's runs."""

import contextlib
import sys
from collections.abc import Sequence
from types import FunctionType

import cloudpickle
import torch

from explorer.measure.worker import ChildFailed, Worker


class Children(contextlib.ExitStack):
    """A child process for each role, started when it is first asked for."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._timeout = timeout
        self._workers: dict[str, Worker] = {}

    def worker(self, role: str, modules: Sequence[str] = ()) -> Worker:
        """A new one imports `modules` in the background."""
        if role not in self._workers or not self._workers[role].alive:
            self._workers[role] = self.enter_context(Worker(self._timeout, modules))
        return self._workers[role]

    def start_ahead(self, model: torch.nn.Module | None, *, timed: bool) -> None:
        """Have the children do their imports while the model is lowered."""
        for worker in self.living():
            worker.close_if_dead()
        # A machine that can start no child is reported by the stage that needs one.
        with contextlib.suppress(OSError):
            self.worker("program")
            if timed:
                self.worker("eager", _libraries_of(model))

    def wait_until_idle(self) -> None:
        """Nothing may be timed while one is still importing."""
        for worker in self.living():
            # One that dies is started again if it is needed.
            with contextlib.suppress(ChildFailed):
                worker.wait_until_idle()

    def living(self) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.alive]


def _libraries_of(model: torch.nn.Module | None) -> list[str]:
    """The installed modules that unpickling it will import.

    The user's own may be scripts that do work, so only the libraries that they use are named.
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
    return list(filter(_is_installed, dict.fromkeys((*defining, *sources))))


def _is_installed(module: str) -> bool:
    return "-packages" in (getattr(sys.modules.get(module), "__file__", None) or "")
