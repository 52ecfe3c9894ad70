"""`reduce`: a failure as one short script, for a bug report."""

import html
from pathlib import Path
from typing import TYPE_CHECKING

from explorer.analysis.findings.errors import reduction_sentence
from explorer.api.progress import ProgressLine
from explorer.api.run import Run
from explorer.arguments.declared import ReduceArguments
from explorer.arguments.signatures import takes
from explorer.errors import WrongValue
from explorer.pipeline.preparing import model_files, prepare
from explorer.util import units
from explorer.util.files import StrPath, check_writable, with_checksum, write_atomically
from explorer.util.paths import without_paths
from explorer.views import markdown
from explorer.views.static import printable

if TYPE_CHECKING:
    from explorer.diagnose.reproducer import Reproducer


@takes(ReduceArguments, "reduce")
def reduce(arguments: ReduceArguments) -> "Reduced":
    """Cut a failing model down to a few ops that fail in the same way, and make a script of them.

    It goes no further than `verify`, so the arguments for timing have no effect.
    """
    last = "verify" if arguments.last_stage == "benchmark" else arguments.last_stage
    experiment, recipe = prepare(arguments)
    arguments.refuse_unused(quantizes=bool(recipe.quantizing))

    from explorer.pipeline import reduction

    with ProgressLine(arguments.progress) as line:
        record, found = reduction.run(experiment, recipe, last, line)
    return Reduced(Run(record)._made_from(*model_files(arguments.model)), found)


class Reduced:
    """The result of `reduce`: a script that reproduces a failure, or the reason that there is none.

    Attributes:
        original: The whole model's run. Its `reduction` has the ops that are left, and their lines.
        run: The small model's run; None where there is no reproducer, and `verdict` then says why.
        script: The reproducer's text, or None.
        confirmed: Whether the script was run, and failed in the same way.
        own_tensors: The names of the script's tensors that come from your model or your inputs.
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
        """In words: what is left, whether the script is confirmed, and whose data it holds."""
        if isinstance(found := self._found, str):
            return f"There is no reproducer: {found.rstrip('.')}."
        ran = "The script was run, and fails in the same way."
        if found.doubt:
            ran = f"The script is not confirmed: {found.doubt.rstrip('.')}."
        data = "It holds none of your weights or inputs."
        if self.own_tensors:
            names = units.listing(self.own_tensors)
            data = f"The failure needs your own values, so the script holds {names}."
        return f"{reduction_sentence(self.original._index.record)} {ran} {data}"

    def save(self, path: StrPath) -> Path:
        """Write the script. Raises if there is none."""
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
