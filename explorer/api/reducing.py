"""`reduce`: a failure as one short script, for a bug report."""

import html
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Any

from explorer.analysis.findings.errors import reduction_sentence
from explorer.api.exploring import explore
from explorer.api.progress import ProgressLine
from explorer.api.run import Run
from explorer.errors import WrongValue
from explorer.pipeline.preparing import checked_stage, model_files, prepare
from explorer.util import units
from explorer.util.files import StrPath, check_writable, with_checksum, write_atomically
from explorer.util.paths import without_paths
from explorer.views import markdown
from explorer.views.static import printable

if TYPE_CHECKING:
    from explorer.diagnose.reproducer import Reproducer


def reduce(model: Any, *positional: Any, search_seconds: float = 600, **keywords: Any) -> "Reduced":
    """Cut a failing model down to the fewest ops that fail in the same way, as a script.

    It takes `explore`'s arguments, and goes no further than `verify`.
    """
    arguments = inspect.signature(explore).bind(model, *positional, **keywords).arguments
    until, shows_progress = arguments.pop("until", None), arguments.pop("progress", True)
    last = "verify" if (stage := checked_stage(until)) == "benchmark" else stage
    if search_seconds == 0:
        raise WrongValue("reduce is a search, so search_seconds cannot be 0")
    experiment, recipe = prepare(**arguments, search_seconds=search_seconds)

    from explorer.pipeline import reduction

    with ProgressLine(shows_progress) as line:
        record, found = reduction.run(experiment, recipe, last, line)
    return Reduced(Run(record)._made_from(*model_files(model)), found)


class Reduced:
    """What `reduce` returns.

    Attributes:
        original: The whole model's run. Its `reduction` has the ops that are left, and their lines.
        run: The small model's; None where there is no reproducer, and `verdict` then says why.
        script: The reproducer's text, or None.
        confirmed: The script was run, and failed in the same way.
        own_tensors: The names of the tensors in it that come from your model or your inputs.
    """

    def __init__(self, original: Run, found: "Reproducer | str") -> None:
        self.original, self._found = original, found
        made = None if isinstance(found, str) else found
        self.run = Run(made.record)._made_from(*original._inputs) if made else None
        self.script = with_checksum(made.script) if made else None
        self.confirmed = made is not None and made.doubt is None
        self.own_tensors = list(made.own_tensors) if made else []

    @property
    def verdict(self) -> str:
        if isinstance(found := self._found, str):
            return f"There is no reproducer: {found.rstrip('.')}."
        ran = "The script was run, and fails in the same way."
        if found.doubt:
            ran = f"The script is not confirmed: {found.doubt.rstrip('.')}."
        data = "It holds none of your weights or inputs."
        if self.own_tensors:
            data = (
                f"The failure needs your own values, so it holds {units.listing(self.own_tensors)}."
            )
        return f"{reduction_sentence(self.original._index.record)} {ran} {data}"

    def save(self, path: StrPath) -> Path:
        """Write the script."""
        if self.script is None:
            raise WrongValue(self.verdict)
        check_writable(path, "path", self.original._inputs)
        return write_atomically(path, self.script.encode())

    def to_markdown(self, *, source: bool = True) -> str:
        """The verdict and the script, for a bug report.

        With `source=False` it is the verdict alone, with no absolute path.
        """
        if not source:
            return markdown.text(without_paths(self.verdict)) + "\n"
        script = [markdown.listing(self.script, "python")] if self.script else []
        return "\n\n".join((markdown.text(self.verdict), *script)) + "\n"

    def __repr__(self) -> str:
        return printable(self.verdict)

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(self.verdict)}</p><pre>{html.escape(self.script or '')}</pre>"
