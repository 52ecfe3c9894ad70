"""Runs code, or the command, in a new process. Importing this does not import torch."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil


def python(code, *args, cwd=None, env=None):
    """Run code in a new process, and return the JSON on its last line."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | (env or {}),
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def workers():
    """The ids of the workers that this process's launchers have forked. Each leads a session."""
    found = set()
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if (
                "child.py" in str(psutil.Process(each.ppid()).cmdline())
                and os.getsid(each.pid) == each.pid
            ):
                found.add(each.pid)
    return found


def forks():
    """This process's own living forks, which have its command line."""
    own, found = psutil.Process(), []
    for child in own.children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline() == own.cmdline():
                found.append(child)
    return found


def command(*args, cwd):
    return subprocess.run(
        [sys.executable, "-m", "explorer", *map(str, args)], capture_output=True, text=True, cwd=cwd
    )
