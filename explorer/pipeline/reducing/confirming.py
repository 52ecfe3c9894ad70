"""Runs a reproducer in a Python of its own, to see that it fails as it should."""

import functools
import re
import subprocess
import sys

from explorer.measure.worker import ChildFailed, ChildHung, Worker
from explorer.pipeline.reducing.attempts import without_numbers
from explorer.record.leftovers import temporary_folder
from explorer.record.run import Failure, Record

# For importing torch and lowering, beyond the time that a call may take.
_LOWERING_SECONDS = 300
_SIGN_LENGTH = 50
_ERRORS_NAME = re.compile(r"^\w+(?: \(0x\w+\))?: ")
# What upstream prints for the failures that have the explorer's own words.
_SIGNS = {
    "wrong_numbers": "assert_close",
    "missing_kernel": "Missing operator",
    "missing_out_variant": "Missing out variants",
    "missing_fallback": "fallback kernels",
}


def doubt(script: str, small: Record, timeout: float) -> str | None:
    """Why the script is not known to fail as the small model's run did; None where it does."""
    if (failure := small.failure) is None:
        return "the small model did not fail when it was run again"
    if small.is_wrong_in_simulation:
        return "no runtime here has its backend, so the failure was seen only in simulation"
    # A worker starts it, since whatever a worker starts is ended with this process.
    with temporary_folder() as folder, Worker(timeout + _LOWERING_SECONDS) as worker:
        (folder / "repro.py").write_text(script, encoding="utf-8")
        run = functools.partial(
            subprocess.run, cwd=folder, capture_output=True, text=True, errors="replace"
        )
        try:
            done = worker.call(run, [sys.executable, "repro.py"])
        except ChildHung:
            return None if failure.cause == "hung" else "it did not finish in time"
        except ChildFailed as error:
            return f"it could not be run: {error}"
    if not done.returncode:
        return "it ran without failing"
    was_killed = done.returncode < 0 and "was killed by" in failure.as_raised
    if was_killed or _sign(failure) in without_numbers(done.stdout + done.stderr):
        return None
    last_words = done.stderr.strip().rpartition("\n")[2]
    return f"it failed in another way: {last_words}"


def _sign(failure: Failure) -> str:
    said = _ERRORS_NAME.sub("", failure.as_raised.partition("\n")[0])
    # An `assert` with no message is known by its code.
    said = re.sub(r"^`(.*)` in \w+$", r"\1", said)
    return _SIGNS.get(failure.kind) or without_numbers(said)[:_SIGN_LENGTH]
