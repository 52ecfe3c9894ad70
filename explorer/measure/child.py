"""The other end of `Worker`.

It is run by its path, so that no file in the working folder stands in for a module that it needs.
"""

import ctypes
import importlib.machinery
import os
import pickle
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1


class _AsInParent:
    """Finds each module that the parent has where the parent did, whatever now comes before it."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        folder = self._folders.get(name)
        return importlib.machinery.PathFinder.find_spec(name, [folder]) if folder else None


def serve(channel: Connection) -> None:
    held: Any = None
    channel.send_bytes(pickle.dumps(None))
    while True:
        try:
            message = channel.recv_bytes()
        except EOFError:
            return
        try:
            kind, target, args = pickle.loads(message)
            result = None
            if kind == "hold":
                held = None
                held = target(*args)
            else:
                result = (getattr(held, target) if kind == "ask" else target)(*args)
            reply = pickle.dumps((True, result))
        except (Exception, SystemExit) as error:
            reply = pickle.dumps(
                (False, (f"{type(error).__name__}: {error}", traceback.format_exc()))
            )
        channel.send_bytes(reply)


def main(descriptor: int, parent: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # Native code that hangs never sees the channel close, so let the kernel end an orphan.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return  # It died before the line above.
    channel = Connection(descriptor)
    sys.argv, sys.path, folders = channel.recv()
    sys.meta_path.insert(0, _AsInParent(folders))
    importlib.import_module("torch")
    serve(channel)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
