"""report.html, for a comparison or for a study of several: one file, with no script and nothing to fetch."""

import json
import os
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from fedext.report import answer, study, table
from fedext.runs.formats import format_count, format_metric, format_seconds
from fedext.runs.history import History
from fedext.runs.nodes import Speeds, by_speed, health, slow_half_share
from fedext.runs.ranking import Ranking, Standing, alike, devices_of

_LONGEST_FILE_NAME = 60
_FEW_DEVICES = 10  # among more, a single one says little
_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def write_page(ranking: Ranking, path: Path, figures: Path) -> None:
    """Write the page, and its figures as files into an empty folder. Only this loads Matplotlib, and draws."""
    from fedext.report.charts import canvas, devices, inside, progress

    def saved(charts: Iterable[canvas.Chart]) -> list[tuple[str, canvas.Chart, str]]:
        named = ((_free_name(chart.name, figures), chart) for chart in charts)
        return [(name, chart, canvas.save(chart.figure, figures / name)) for name, chart in named]

    first, runs, looks, speeds = ranking.first, ranking.runs, canvas.assign_looks(ranking), Speeds(ranking.runs)
    # One seed's runs share their devices, so their timelines can be read side by side.
    same_devices = [run for run in runs if devices_of(run) == devices_of(first) and alike(run, first)]
    shown = list({run.label.strategy: run for run in reversed(same_devices)}.values())[::-1]
    which = f"{first.folder.name} and the runs on the same task and devices"
    if ranking.is_one_task and first.seed is not None:
        which = f"the runs with seed {first.seed}"
    timelines = inside.Timelines(shown, speeds.of(first))
    is_small = all(1 < len(run.spans) <= _FEW_DEVICES for run in runs)
    with canvas.styled():
        charts = {
            "progress": saved(progress.charts(ranking, looks)),
            "devices": saved(devices.participation(ranking, speeds, looks)),
            "scores": saved(devices.client_scores(ranking, speeds, looks)),
            "staleness": saved(devices.staleness(ranking, looks)),
            "timelines": saved(timelines.charts(looks)),
            "state": saved(inside.state_charts(shown, speeds, looks)),
        }
    _render(
        "page.html.jinja",
        path,
        **_answer(ranking),
        task=_task(runs) if ranking.is_one_task else {},
        tuning=table.remarks(ranking),
        colours={name: look["color"] for name, look in looks.items()},
        healths=list(filter(None, map(health, runs))),
        charts=charts,
        figures=figures.name,
        inclusion=[_inclusion(standing, speeds, is_small) for standing in ranking.standings],
        unevaluated=[one.title for one in ranking.standings if not any(run.by_node for run in one.runs)],
        activity_colours={activity.value: colour for activity, colour in inside.ACTIVITY_COLOURS.items()},
        timelines=timelines,
        cut_at=format_seconds(timelines.seconds),
        which_runs=f"These are {which}." if len(shown) < len(runs) else "",
        constants=inside.constants(shown),
        runs=[_details(run) for standing in ranking.everyone for run in standing.runs],
    )


def write_index(conditions: Sequence[study.Condition], path: Path, figures: Path) -> None:
    """Write a study's page, and its figure as files into an empty folder."""
    from fedext.report.charts import canvas, panels

    with canvas.styled():
        chart = panels.chart({one.heading: one.ranking for one in conditions})
        svg = chart and canvas.save(chart.figure, figures / chart.name)
    answers = [
        {"name": one.heading, "link": quote(os.fsencode(one.folder / path.name)), **_answer(one.ranking)}
        for one in conditions
    ]
    lines = [line for block in study.blocks(conditions) for line in block]
    notes = study.notes(conditions, study.IN_PRINT)
    _render("study.html.jinja", path, conditions=answers, table=lines, notes=notes, chart=chart, svg=svg)


def _render(template: str, path: Path, **values: Any) -> None:
    # A folder's name need not be valid Unicode.
    path.write_text(_TEMPLATES.get_template(template).render(values), encoding="utf-8", errors="replace")


def _answer(ranking: Ranking) -> dict[str, Any]:
    words = {"headline": answer.headline(ranking), "caveat": answer.caveat(ranking)}
    return words | {"table": table.cells(ranking), "explanation": table.explanation(ranking)}


def _free_name(wanted: str, folder: Path) -> str:
    """Return one that any file system, and LaTeX, will take."""
    name = stem = re.sub(r"[^a-z0-9]+", "-", wanted.lower())[:_LONGEST_FILE_NAME].rstrip("-")
    copies = 1
    while (folder / f"{name}.pdf").exists() or name in ("timeline", "state"):  # nothing is left of a name like 数据
        name, copies = f"{stem}-{copies}", copies + 1
    return name


def _task(runs: Sequence[History]) -> dict[str, Any]:
    """A real run's label has the split that the server offered, but a device may have trained on its own data."""
    task = dict(runs[0].label.task)
    if runs[0].is_simulated:
        return task
    nodes = " to ".join(map(str, dict.fromkeys(extreme(len(run.spans) for run in runs) for extreme in (min, max))))
    return {name: value for name, value in task.items() if name not in ("partition", "clients")} | {"nodes": nodes}


def _slowest_share(run: History, speeds: Speeds) -> float | None:
    """A device that finished no task may be the slowest, so all speeds must be known. Equals count by their mean."""
    known = speeds.of(run)
    if not run.staleness or run.spans.keys() - known.keys():
        return None
    bins = by_speed((known[node], run.updates_of[node] / len(run.staleness)) for node in run.spans)
    return statistics.fmean(bins[-1].values)


def _inclusion(standing: Standing, speeds: Speeds, is_small: bool) -> dict[str, table.Cell]:
    unheard = standing.over_runs(lambda run: len(run.spans.keys() - run.updates_of.keys()))
    slow_share = standing.over_runs(lambda run: slow_half_share(run, speeds))
    slowest = standing.over_runs(lambda run: _slowest_share(run, speeds))
    return {
        "Strategy": table.Cell(standing.title),
        "Updates from the slower half": table.cell(slow_share, "{:.0%}".format),
        **({"From the slowest device": table.cell(slowest, "{:.0%}".format)} if is_small else {}),
        "Devices with no update": table.cell(unheard, format_count),
        "Tasks lost": table.cell(standing.over_runs(lambda run: run.failures + run.dropped), format_count),
    }


def _details(run: History) -> tuple[str, str, str]:
    reached, final = run.time_to_target, run.final(run.metric)
    parts = (
        run.label.target and ("target not reached" if reached is None else f"target after {format_seconds(reached)}"),
        final is not None and f"final {run.metric} {format_metric(run.metric, final)}",
        f"{run.versions:,} versions in {format_seconds(run.seconds)}",
    )
    settings = {"task": _task([run]), **run.settings, "libraries": run.libraries}
    lines = (f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
    return run.folder.name, ", ".join(part for part in parts if isinstance(part, str)), "\n".join(lines)
