"""A Ctrl-C during an import waits until the import has ended."""

import importlib
import signal
import sys
import time

import pytest

from explorer.capture.log_capture import silenced

CTRL_C = "import signal, time\nsignal.raise_signal(signal.SIGINT)\n"


@pytest.fixture
def importing(tmp_path, monkeypatch):
    """Imports a module with this text."""
    monkeypatch.syspath_prepend(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def imported(text):
        (tmp_path / "slow_library.py").write_text(text)
        importlib.invalidate_caches()
        importlib.import_module("slow_library")

    yield imported
    sys.modules.pop("slow_library", None)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(("during", "after"), [(0, 0), (0.05, 0), (0.05, 60)])
def test_the_import_ends_and_the_interrupt_then_comes(importing, during, after):
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt), silenced():
        importing(f"{CTRL_C}time.sleep({during})\nis_whole = True")
        time.sleep(after)
    assert sys.modules["slow_library"].is_whole
    assert time.monotonic() - started < 30


def test_a_second_interrupt_is_not_held(importing):
    with pytest.raises(KeyboardInterrupt), silenced():
        importing(f"{CTRL_C * 5}time.sleep(5)")
    assert "slow_library" not in sys.modules


def test_a_run_at_a_modules_top_level_is_interrupted_at_once(importing):
    with pytest.raises(KeyboardInterrupt):
        importing(
            "import signal\nfrom explorer.capture.log_capture import silenced\n"
            "with silenced():\n    signal.raise_signal(signal.SIGINT)\n    raise SystemExit"
        )
    assert "slow_library" not in sys.modules
