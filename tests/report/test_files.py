"""The page, the figures and the tables, as `publish` writes them."""

import math
import re
import shutil
import subprocess

import pytest
from flwr.serverapp.strategy import FedAvg
from matplotlib.image import imread

from fedext import Target
from fedext.cli.output import publish
from fedext.report import latex, table
from fedext.report.publish import refuse_foreign
from fedext.runs.reading import read_history
from fedext.strategies import AdaptiveFedProx, FedBuff
from tests.helpers import client, play
from tests.report.runs import AWKWARD_NAMES, Page, make_run, pair, ranked, read_csv, repeats

METRIC = "_$f^$<i>"
TUNED = {"chosen": {"lr": 0.1, "server_optimizer.lr": 1}, "tried": 6}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    out = tmp_path_factory.mktemp("awkward")
    labelled = {"target": Target(METRIC, at_least=3), "task": {"dataset": "<b>mine</b>"}}
    runs = [
        make_run(
            out / str(n), FedBuff(n + 1), name, labelled=labelled | (TUNED if n else {}), score=lambda v: {METRIC: v}
        )
        for n, name in enumerate(AWKWARD_NAMES)
    ]
    publish(runs, out)
    return out


def test_the_page_needs_no_network_and_names_stay_text(awkward):
    page = Page(awkward / "report.html")
    assert {"script", "b", "i"}.isdisjoint(page.tags)
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert not re.search(r"url\((?!#)|@import", page.html)
    legend = re.findall(r"<text[^>]*>([^<]*)", page.html.partition('id="metric-by-time"')[2].partition("</svg>")[0])
    assert {"=&lt;script&gt;$x^$&lt;/script&gt;", "_a&amp;b%#{}~\\", "_$f^$&lt;i&gt;"} <= set(legend)


def test_spreadsheets_get_no_formula(awkward):
    for name in ("summary.csv", "report-table.csv"):
        assert [line["strategy"] for line in read_csv(awkward / name)] == [f"'{AWKWARD_NAMES[0]}", *AWKWARD_NAMES[1:]]


def test_the_chosen_setting_is_shown_everywhere(awkward):
    setting = "lr = 0.1, server_optimizer.lr = 1"
    words = Page(awkward / "report.html").words
    assert f"{AWKWARD_NAMES[1]}: {setting}, the best of 6 settings on validation data." in words
    assert f"Not tuned: {AWKWARD_NAMES[0]}." in words
    assert r"server\_optimizer.lr = 1, the best of 6" in (awkward / "report-table.tex").read_text()
    for name in ("summary.csv", "report-table.csv"):
        assert [(line["chosen"], line["tried"]) for line in read_csv(awkward / name)][:2] == [("", "1"), (setting, "6")]


def test_each_figure_is_a_pdf_and_a_png_one_column_wide(awkward):
    figures = Page(awkward / "report.html").figures
    assert figures == [
        *("metric-by-time", "ranking", "metric-by-updates", "metric-by-bytes", "participation", "staleness"),
        *("timeline-script-x-script", "timeline-a-b", "timeline-q"),
    ]
    folder = awkward / "report-figures"
    assert {path.name for path in folder.iterdir()} == {f"{name}.{kind}" for name in figures for kind in ("pdf", "png")}
    for name in figures:
        pdf = (folder / f"{name}.pdf").read_bytes()
        assert float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) == pytest.approx(3.4 * 72)
        assert b"/FontFile2" in pdf, "an embedded TrueType font"
        assert b"/Type3" not in pdf
        assert imread(folder / f"{name}.png").shape[1] == 1020


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_sets_the_table_and_a_figure_with_the_names_intact(awkward, tmp_path):
    (tmp_path / "seeds.tex").write_text(
        latex.tabular([table.cells(ranked(repeats(tmp_path, "fedavg", [1, 2, 5])))], [])
    )
    shutil.copy(awkward / "report-table.tex", tmp_path)
    shutil.copy(awkward / "report-figures" / "timeline-q.pdf", tmp_path)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\noindent"
        r"\input{report-table}\par\input{seeds}\par\includegraphics{timeline-q}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], cwd=tmp_path, check=True, input=b"")
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], cwd=tmp_path, text=True)
    for part in ("=<script>$x", "&b%#{}", '[*]../"q"--|', "3 s\N{EN DASH}missed", "Simulated time"):
        assert part in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_notes_leave_a_tables_width_alone_and_may_hold_greek_and_signs(tmp_path):
    letters = " ".join(map(chr, [*range(0x391, 0x3CF), 0xB5, 0x3D1, 0x3D5, 0x3F5, 0x2081, 0xB2, 0x207B, 0x2212]))
    lines = [[{"Method": table.Cell("a name of some length"), "Time": table.Cell("3 s")}]]
    (tmp_path / "bare.tex").write_text(latex.tabular(lines, []), "utf-8")
    (tmp_path / "noted.tex").write_text(latex.tabular(lines, [letters, "≤ ≥ ± → ≈ ∞ " * 30]), "utf-8")
    measures = "".join(
        rf"\sbox2{{\input{{{name}}}}}\typeout{{width=\the\wd2}}\usebox2\par" for name in ("bare", "noted")
    )
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{measures}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"]
    log = subprocess.check_output(command, cwd=tmp_path, input="", text=True, errors="replace")
    bare, noted = re.findall(r"width=([\d.]+)pt", log)
    assert (noted, "Overfull" in log) == (bare, False)


def test_the_latex_table_names_the_target_and_the_winner(tmp_path, no_page):
    publish(repeats(tmp_path, "fedavg", [4, 2, 3.5]) + repeats(tmp_path, "quick", [1, 0.5, 1]), tmp_path)
    text = (tmp_path / "report-table.tex").read_text()
    assert r"quick reached 30.0\% accuracy first" in text
    assert r"FedAvg by 3.83x (95\%: 3.16 to 4.63)" in text  # as worked out in test_answer
    (tmp_path / ".fedext-report.json").unlink()
    (tmp_path / "report.html").unlink(missing_ok=True)
    for path in tmp_path.glob("*.csv"):
        path.unlink()
    refuse_foreign(tmp_path)  # it is still known for ours


def test_a_real_run_shows_its_nodes_and_no_split_and_a_small_fleet_its_slowest_device(tmp_path):
    task = {"dataset": "mine", "partition": "iid", "clients": 2}
    run = make_run(tmp_path, FedBuff(1), "fedbuff", speeds=(1, 2, 6), labelled={"task": task})
    run.settings["clock"] = "wall"
    publish([run], tmp_path)
    words = Page(tmp_path / "report.html").words
    assert ("nodes 3" in words, "iid" in words, "clients 2" in words) == (True, False, False)
    # Of 12 + 6 + 2 updates, the slower half gives the last 2 and half of the 6.
    assert re.search(r"From the slowest device.* FedBuff 25% 10% ", words)


def test_latex_escapes():
    assert latex.escape("\N{GREEK SMALL LETTER ALPHA}≤λΔ₂é") == r"$\alpha$$\leq$$\lambda$$\Delta$${}_{2}$é"
    assert latex.escape("a_b & 5% \\input{x}\n$") == r"a\_b \& 5\% \textbackslash{}input\{x\} \$"


def test_the_summary_has_the_costs_of_the_target_and_a_new_report_leaves_no_old_figure(tmp_path):
    runs, folder = pair(tmp_path), tmp_path / "report-figures"
    publish(runs, tmp_path)
    columns = ("strategy", "updates_to_target", "bytes_to_target", "participation")
    assert [[line[name] for name in columns] for line in read_csv(tmp_path / "summary.csv")] == [
        ["fedavg", "6", str(12 * 8), "1.0"],
        ["fedbuff", "3", str(7 * 8), "0.5"],
    ]
    assert "--fraction-evaluate 1" in Page(tmp_path / "report.html").words
    (folder / "mine.pdf").touch()
    publish(runs[:1], tmp_path)
    assert {path.stem for path in folder.iterdir()} == {"mine", *Page(tmp_path / "report.html").figures}
    assert not (folder / "timeline-fedbuff.pdf").exists()


def test_client_scores_and_an_algorithms_state_get_figures(tmp_path):
    def train(call):
        return call.reply(loss=float(call.task), proximal_mu=call.config.get("proximal-mu", 0))

    app = client(train, evaluate=lambda call: {"accuracy": call.node / 2})
    strategies = {
        "rising": AdaptiveFedProx(loss_key="loss"),
        "fixed": AdaptiveFedProx(mu=0.25, mu_step=0),
        "z": FedAvg(),
    }
    publish([make_run(tmp_path / name, one, name, app=app) for name, one in strategies.items()], tmp_path)
    page = Page(tmp_path / "report.html")
    assert {"client-scores", "state-rising-mu"} <= set(page.figures)
    assert "fixed: Proximal mu was 0.25 throughout." in page.words
    assert "no scores for single devices from fixed, rising." in page.words
    assert "No update was stale" in page.words


@pytest.mark.parametrize(
    "options",
    [{"max_seconds": 0.5}, {"evaluate_fn": None}, {"score": lambda version: {"accuracy": math.nan}}],
    ids=["no version", "no metric", "no finite value"],
)
def test_a_run_with_little_in_it_still_gets_a_page(tmp_path, options, recwarn):
    publish([make_run(tmp_path, FedBuff(), "数据", **options)], tmp_path)
    assert Page(tmp_path / "report.html").figures[-1] == "timeline-1"
    assert [str(warning.message) for warning in recwarn if warning.category in (UserWarning, RuntimeWarning)] == []


def test_a_run_that_was_killed_at_once_still_gets_a_page(tmp_path):
    play(FedBuff(), [1], num_rounds=1, out=tmp_path)
    (tmp_path / "events.jsonl").write_text("")
    publish([read_history(tmp_path)], tmp_path)
    assert "unfinished" in Page(tmp_path / "report.html").words
