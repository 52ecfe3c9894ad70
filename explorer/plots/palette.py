"""The colour of each backend, the same on the page and in every plot."""

import zlib

from explorer.analysis.index import CPU
from explorer.record.run import Record

NEUTRAL, ALARM, PEAK = "#8d939c", "#d55e00", "#9b6bff"
# The orange is Okabe and Ito's, whose palette readers with any common colour blindness can tell
# apart. Backends bring their own colours, in a record's labels.
BUILT_IN = {CPU: "#e69f00", "portable": "#e69f00", "eager": NEUTRAL, "torch.compile": "#7a68b3"}
_SPARE = ("#7a68b3", "#44aa99", "#999933", "#aa4499")


class Palette:
    """The colours of the backends that these records name."""

    def __init__(self, *records: Record) -> None:
        labelled = {name: label.colour for each in records for name, label in each.labels.items()}
        self._colours = labelled | BUILT_IN

    def colour(self, backend: str | None) -> str:
        """A backend's colour. `a+b` has that of `a`, and a name with no label gets a spare one."""
        if not backend:
            return NEUTRAL
        if known := self._colours.get(backend.partition("+")[0]):
            return known
        return _SPARE[zlib.crc32(backend.encode(errors="replace")) % len(_SPARE)]
