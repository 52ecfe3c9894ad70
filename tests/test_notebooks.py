"""Every notebook runs, shows what its prose says, and saves what is readable without a kernel."""

import itertools
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"
# A lowering that fails raises nothing, so a further cell checks each notebook's variables.
CLAIMS = {
    "01": "run.failure is None and len(run.causes) and len(compiled.kernels)",
    "02": "run.findings.fix[0] == 'fold_constants' and fixed.failure is None",
    "03": "run.failure is None and len(live.run.refusals)",
    "04": "len(run.kernels) and strict.findings.line.notna().any()",
    "05": "fixed.numerics.ok.all() and run.failure",
    "06": "watched.run.failure is None and set(run.refusals.reason_kind) == {'derived'}",
    "07": "run.accuracy.sqnr_db.item() < 28 and run.findings.fix[0].startswith('keep_float')",
    "08": "run.steps.same_token.all() and run.texts.writer[0] == 'TextLLMRunner'",
    "09": "run.steps.ok.all() and 'share_memory_arenas' in set(run.requirements.name)",
}


def marked(path):
    downloads = any(sign in path.read_text() for sign in ("hf:", "from_pretrained"))
    return pytest.param(path, id=path.stem, marks=[pytest.mark.network] if downloads else [])


@pytest.mark.slow
@pytest.mark.parametrize("path", list(map(marked, NOTEBOOKS)))
def test_the_notebook_runs_and_leaves_a_static_summary(path, tmp_path):
    notebook = nbformat.read(path, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {CLAIMS[path.name[:2]]}"))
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
