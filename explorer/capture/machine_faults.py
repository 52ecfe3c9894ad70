"""Tells an error that this machine caused from one that the model or upstream did."""

import errno
import os
import shutil
import tempfile

from explorer.capture import failures
from explorer.errors import MachineFault

_OUT_OF_SOMETHING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE)
# A tool that meets a full disk may say only that it failed, and its files are gone by then.
_NEARLY_FULL_BYTES = 2**20


def cause(error: BaseException) -> str | None:
    """What is wrong with the machine, if that is why the error was raised."""
    folder = tempfile.tempdir or os.environ.get("TMPDIR", "/tmp")
    advice = f"The temp folder is {folder}; TMPDIR names another."
    for each in failures.causes(error):
        if isinstance(each, MachineFault):
            return str(each)
        # Compilers pass the system's words on, and not its number.
        for words in map(os.strerror, _OUT_OF_SOMETHING):
            if words in str(each):
                return f"this machine is at a limit: {words}. {advice}"
        if isinstance(each, OSError) and not os.access(folder, os.W_OK):
            return f"the temp folder is gone, or is not writable. {advice}"
    if os.path.isdir(folder) and shutil.disk_usage(folder).free < _NEARLY_FULL_BYTES:
        return f"the temp folder is full. {advice}"
    return None
