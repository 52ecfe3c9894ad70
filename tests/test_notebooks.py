"""Every notebook runs, and what it saves is readable without a kernel."""

import itertools
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"


def marked(path):
    downloads = any(sign in path.read_text() for sign in ("hf:", "from_pretrained"))
    return pytest.param(path, id=path.stem, marks=[pytest.mark.network] if downloads else [])


@pytest.mark.slow
@pytest.mark.parametrize("path", list(map(marked, NOTEBOOKS)))
def test_the_notebook_runs_and_leaves_a_static_summary(path, tmp_path):
    notebook = nbformat.read(path, 4)
    NotebookClient(
        notebook, timeout=900, store_widget_state=False, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    pairs = itertools.pairwise(outputs)
    ours = [data["text/html"] for data, after in pairs if WIDGET in after and "text/html" in data]
    assert ours
    assert not any("<script" in html for html in ours)
    exported, _ = HTMLExporter().from_notebook_node(notebook)
    assert ours[0].partition("<b>")[2].partition("</b>")[0] in exported
