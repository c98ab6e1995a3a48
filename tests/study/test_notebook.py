import subprocess
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.report.runs import read_csv

NOTEBOOK = Path(__file__).parents[2] / "examples" / "new-method.ipynb"


def test_its_method_takes_under_60_lines():
    (method,) = (cell.source for cell in nbformat.read(NOTEBOOK, 4).cells if "class FairBuff" in cell.source)
    assert len(method.splitlines()) < 60


@pytest.mark.slow
def test_it_goes_from_a_new_method_to_a_table_that_latex_sets(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    notebook = NotebookClient(nbformat.read(NOTEBOOK, 4), timeout=1200, startup_timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output["data"]["text/html"] for output in outputs if "data" in output]
    assert ["FairBuff" in page for page in pages] == [True, True]
    assert "&lt;svg" in pages[0]

    out = tmp_path / "runs" / "fairbuff"
    own = [line for line in read_csv(out / "report-table.csv") if line["method"] == "FairBuff"]
    assert [(line["condition"], line["runs"], line["tried"]) for line in own] == [
        (condition, "5", "6") for condition in ("Alike data", "Two classes each")
    ]
    assert all(float(line["final_metric_median"]) > 0.6 for line in own)
    head = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    body = r"\input{report-table}\par\includegraphics[width=\textwidth]{report-figures/conditions.pdf}\end{document}"
    (out / "paper.tex").write_text(head + body)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=out, check=True, capture_output=True, timeout=300)
    text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=out, text=True, timeout=300)
    assert text.count("FairBuff") >= 2  # in the table, and in the figure's legend
