"""Runs what the `Explorer`'s controls ask for, one thing at a time, and says how it went."""

import html
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import ipywidgets as widgets

from explorer.errors import WrongCall
from explorer.notebook import kernel

Action = Callable[[], Any]
_DOUBLE_CLICK = timedelta(seconds=0.7)
# Long enough for the click that took the focus from a text box to arrive.
_CLICK_SECONDS = 0.4


class Actions:
    """A runner for the controls' actions, which ignores a click while another action is under way.

    Attributes:
        status: The line that tells the user what is going on.
    """

    def __init__(self, first_words: str) -> None:
        self.status = widgets.HTML(first_words)
        self._taken = False
        self._waiting: Action | None = None
        self._last_click: datetime | None = None
        self._last_button = ""

    def button(self, label: str, action: Action, **look: Any) -> Any:
        """A button that runs `action`. `look` is passed on to ipywidgets."""
        button = widgets.Button(description=label, layout={"width": "auto"}, **look)
        button.on_click(lambda _: self.clicked(label, action))
        return button

    def clicked(self, button: str, action: Action) -> None:
        """Run the action of a click, unless that is the second of a double click.

        The second may wait in the kernel's queue until the first one's work is done, so the two
        are told apart by the times at which they were sent.
        """
        earlier, self._last_click = self._last_click, kernel.when_asked()
        is_same, self._last_button = button == self._last_button, button
        is_soon = earlier and self._last_click and self._last_click - earlier < _DOUBLE_CLICK
        if not (is_same and is_soon):
            self._start(action)

    def unless_a_click_follows(self, action: Action) -> None:
        """Run `action` after a moment, unless a click starts another action first."""

        def start_if_still_wanted() -> None:
            if self._waiting is action:
                self._start(action)

        self._waiting = action
        kernel.later(_CLICK_SECONDS, start_if_still_wanted)

    def _start(self, action: Action) -> None:
        def work() -> None:
            try:
                self.guarded(action)
            finally:
                self._taken = False

        self._waiting = None
        if not self._taken:
            self._taken = True
            kernel.on_main_thread(work)

    def guarded(self, action: Action) -> None:
        """Run `action`, and show any error in the status line, since a callback's would be lost."""
        try:
            action()
        except KeyboardInterrupt:
            self.say("Interrupted.")
        except WrongCall as error:
            self.say(str(error), alarm=True)
        except Exception as error:
            self.say(f"{type(error).__name__}: {error}", alarm=True)

    def say(self, text: str, *, alarm: bool = False) -> None:
        """Set the status line, in red with `alarm`. Empty text hides the line."""
        style = "color: var(--jp-error-color1, #bd2f16)" if alarm else ""
        self.status.value = text and f'<span style="{style}">{html.escape(text)}</span>'
        self.status.layout.display = None if text else "none"
