"""What the widgets need to know about the Jupyter kernel that they are in, if any."""

import signal
import sys
import threading
from collections.abc import Callable
from datetime import datetime
from typing import Any

# For each cell: the execution that made its widgets, and the widgets.
_made: dict[str, tuple[str, list[Any]]] = {}


def _kernel() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None)


def present() -> bool:
    """Whether this process is a Jupyter kernel."""
    return _kernel() is not None


def _request() -> dict[str, Any]:
    request: dict[str, Any] = _kernel().get_parent() if hasattr(_kernel(), "get_parent") else {}
    return request if request.get("header", {}).get("msg_type") == "execute_request" else {}


def when_asked() -> datetime | None:
    """The time at which the front end sent the widget message being handled, by its own clock."""
    parent = _kernel().get_parent() if hasattr(_kernel(), "get_parent") else {}
    header = parent.get("header", {})
    sent = header.get("date") if header.get("msg_type") == "comm_msg" else None
    return sent if isinstance(sent, datetime) else None


def later(seconds: float, work: Callable[[], None]) -> None:
    """Run `work` on the kernel's main thread after a wait; with no kernel, at once."""
    if loop := getattr(_kernel(), "io_loop", None):
        loop.add_callback(loop.call_later, seconds, work)
    else:
        work()


def close_when_its_cell_reruns(widget: Any) -> None:
    """Have the widget closed when the cell that made it next makes a widget, in a later execution.

    A notebook saves every open widget, whether or not an output still shows it.
    """
    if not (request := _request()) or not (cell := request.get("metadata", {}).get("cellId")):
        return
    execution, widgets = _made.get(cell, ("", []))
    if execution != request["header"]["msg_id"]:
        for each in widgets:
            close_whole(each)
        widgets = []
    _made[cell] = (request["header"]["msg_id"], [*widgets, widget])


def close_whole(widget: Any) -> None:
    """Close a widget with its children, layout and style."""
    for part in (
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ):
        if part is not None:
            close_whole(part)
    widget.close()


def on_main_thread(work: Callable[[], None]) -> None:
    """Run `work` where an interrupt reaches it. A kernel may handle clicks on another thread."""

    def interruptible() -> None:
        # Between cells the kernel ignores interrupts.
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            work()
        except KeyboardInterrupt:
            pass
        finally:
            signal.signal(signal.SIGINT, previous)

    if not present():
        work()
    elif threading.current_thread() is threading.main_thread():
        interruptible()
    else:
        _kernel().io_loop.add_callback(interruptible)
