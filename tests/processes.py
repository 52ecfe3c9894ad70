"""Runs code, or the command, in a new process. Importing this does not import torch."""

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


def workers():
    """The ids of the processes that this one's launchers have forked."""
    launchers = (each for each in psutil.Process().children() if "child.py" in str(each.cmdline()))
    return {worker.pid for each in launchers for worker in each.children()}


def command(*args, cwd):
    return subprocess.run(
        [sys.executable, "-m", "explorer", *map(str, args)], capture_output=True, text=True, cwd=cwd
    )
