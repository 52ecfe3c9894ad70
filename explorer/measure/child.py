"""The other end of `Worker`."""

import ctypes
import importlib
import pickle
import resource
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1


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
        except Exception as error:
            reply = pickle.dumps(
                (False, (f"{type(error).__name__}: {error}", traceback.format_exc()))
            )
        channel.send_bytes(reply)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        # Native code that hangs never sees the channel close, so let the kernel end an orphan.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    importlib.import_module("torch")
    serve(Connection(int(sys.argv[1])))
