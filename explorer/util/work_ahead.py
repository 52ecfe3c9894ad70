"""Has forks of this process work through a list from its end, while it works from the start.

The process never waits for a fork. It takes a result that is ready and does any other item itself,
so a fork that fails, crashes or hangs costs only time.
"""

import contextlib
import os
import pickle
import signal
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Generic, NoReturn, TypeVar

from explorer.util.tempfiles import temporary_folder

_Result = TypeVar("_Result")


class WorkAhead(contextlib.ExitStack, Generic[_Result]):
    """Forks that do these items' work, until the block ends.

    Args:
        work: Gives an item's result, or None to leave it to this process. Only a fork calls it.
    """

    def __init__(
        self, items: Sequence[str], work: Callable[[str], _Result | None], forks: int
    ) -> None:
        super().__init__()
        self._folder, parent = self.enter_context(temporary_folder()), os.getpid()
        self._paths = {item: self._folder / str(at) for at, item in enumerate(items)}
        # Python warns of other threads' locks. A fork that waits for one is only of no use.
        with contextlib.suppress(OSError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            for number in range(forks):
                if (pid := os.fork()) == 0:
                    self._serve(items[::-1][number::forks], work, parent)
                self.callback(_end, pid)

    def take(self, item: str) -> _Result | None:
        """The item's result, if a fork has finished it."""
        if (path := self._paths.get(item)) is None or not path.exists():
            return None
        result: _Result = pickle.loads(path.read_bytes())
        path.unlink()
        return result

    def _serve(
        self, items: Sequence[str], work: Callable[[str], _Result | None], parent: int
    ) -> NoReturn:
        try:
            # It is killed in the midst of its work, and must leave no file and no program behind.
            os.setpgid(0, 0)
            tempfile.tempdir = str(self._folder)
            for item in items:
                if os.getppid() != parent:
                    break
                if (result := work(item)) is not None:
                    partial = self._paths[item].with_suffix(".partial")
                    partial.write_bytes(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
                    partial.rename(self._paths[item])
        finally:
            os._exit(0)


def _end(pid: int) -> None:
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    # A program that ignores SIGCHLD has its children reaped for it.
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)
