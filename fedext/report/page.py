"""report.html: one file, with no script and nothing to fetch."""

import json
from pathlib import Path
from typing import Any

from fedext.report import answer, table
from fedext.report.charts import canvas, devices, progress, state
from fedext.report.charts.timelines import ACTIVITY_COLOURS, Timelines
from fedext.report.gallery import Gallery
from fedext.report.templating import render
from fedext.runs.formats import format_count, format_metric, format_seconds
from fedext.runs.health import health
from fedext.runs.history import History
from fedext.runs.ranking import Ranking, alike, devices_of
from fedext.runs.speeds import Speeds, slow_half_share
from fedext.runs.standings import Standing


def write_page(ranking: Ranking, path: Path, figures: Path) -> None:
    """Write the page, and its figures as files too."""
    first, runs = ranking.first, ranking.runs
    looks, speeds, gallery = canvas.assign_looks(ranking), Speeds(runs), Gallery(figures)
    # One seed's runs share their devices, so their timelines can be read side by side.
    same_devices = [run for run in runs if devices_of(run) == devices_of(first) and alike(run, first)]
    shown = list({run.label.strategy: run for run in reversed(same_devices)}.values())[::-1]
    timelines = Timelines(shown, speeds.of(first))
    with canvas.styled():
        charts = {
            "progress": gallery.add(progress.charts(ranking, looks)),
            "devices": gallery.add(devices.charts(ranking, speeds, looks)),
            "staleness": gallery.add(devices.staleness(ranking, looks)),
            "timelines": gallery.add(timelines.charts(looks)),
            "state": gallery.add(state.charts(shown, speeds, looks)),
        }
    gallery.remove_outdated()
    render(
        "page.html.jinja",
        path,
        headline=answer.headline(ranking),
        caveat=answer.caveat(ranking),
        task=first.label.task if ranking.is_one_task else {},
        table=table.cells(ranking),
        explanation=table.explanation(ranking),
        tuning=answer.tuning_notes(ranking),
        colours={name: look["color"] for name, look in looks.items()},
        healths=list(filter(None, map(health, runs))),
        charts=charts,
        figures=figures.name,
        inclusion=[_inclusion(standing, speeds) for standing in ranking.standings],
        unevaluated=[one.name for one in ranking.standings if not any(run.by_node for run in one.runs)],
        activity_colours={activity.value: colour for activity, colour in ACTIVITY_COLOURS.items()},
        timelines=timelines,
        cut_at=format_seconds(timelines.seconds),
        which_runs=_which_runs(ranking) if len(shown) < len(runs) else "",
        constants=state.constants(shown),
        runs=[(run.folder.name, _outcome(run), _settings_text(run)) for run in runs],
    )


def _which_runs(ranking: Ranking) -> str:
    if ranking.is_one_task and ranking.first.seed is not None:
        return f"These are the runs with seed {ranking.first.seed}."
    return f"These are {ranking.first.folder.name} and the runs on the same task and devices."


def _inclusion(standing: Standing, speeds: Speeds) -> dict[str, table.Cell]:
    def unheard(run: History) -> int:
        return len(run.spans.keys() - run.tally.updates_of.keys())

    slow_share = standing.over_runs(lambda run: slow_half_share(run, speeds))
    return {
        "Strategy": table.Cell(standing.name),
        "Updates from the slower half": table.cell(slow_share, lambda share: f"{share:.0%}"),
        "Devices with no update": table.cell(standing.over_runs(unheard), format_count),
        "Tasks lost": table.cell(standing.over_runs(lambda run: run.failures + run.dropped), format_count),
    }


def _outcome(run: History) -> str:
    reached, final = run.time_to_target, run.final(run.metric)
    parts = (
        run.label.target and ("target not reached" if reached is None else f"target after {format_seconds(reached)}"),
        final is not None and f"final {run.metric} {format_metric(run.metric, final)}",
        f"{run.versions:,} versions in {format_seconds(run.seconds)}",
    )
    return ", ".join(part for part in parts if isinstance(part, str))


def _settings_text(run: History) -> str:
    settings: dict[str, Any] = {"task": run.label.task, **run.settings, "libraries": run.libraries}
    return "\n".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
