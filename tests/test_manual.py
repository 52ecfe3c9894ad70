"""The code blocks of the README and the manual run, each page from top to bottom in a new folder.

CONTRIBUTING.md says how to write a block that is a file, a hidden check, or not to be run.
"""

import re
import subprocess
from pathlib import Path

import pytest
from sybil import Sybil
from sybil.evaluators.python import PythonEvaluator
from sybil.parsers.markdown import CodeBlockParser, SkipParser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def run_python(example):
    if named := re.match(r"# (\S+\.py)\n", example.parsed):
        Path(named[1]).write_text(example.parsed)
    else:
        PythonEvaluator()(example)


def run_shell(example):
    done = subprocess.run(["bash", "-ec", example.parsed], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


MANUAL = Sybil(
    [CodeBlockParser("python", run_python), CodeBlockParser("sh", run_shell), SkipParser()]
)


def marked(page):
    downloads = any(sign in page.read_text() for sign in ("hf:", "from_pretrained"))
    return pytest.param(page, id=page.stem, marks=[pytest.mark.network] if downloads else [])


@pytest.mark.slow
@pytest.mark.usefixtures("shared_children")
@pytest.mark.parametrize("page", [marked(page) for page in PAGES if list(MANUAL.parse(page))])
def test_every_code_block_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for example in MANUAL.parse(page):
        example.evaluate()
