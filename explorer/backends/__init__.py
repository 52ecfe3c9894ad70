"""One package for each backend, holding all that is known of it.

The names here are what a backend from another distribution is written with. See
`docs/adding-a-backend.md`.
"""

from explorer.backends.base import Backend, EventLabel
from explorer.backends.calls import Call
from explorer.backends.options import Option
from explorer.backends.simulator import Simulator

__all__ = ["Backend", "Call", "EventLabel", "Option", "Simulator"]
