"""Live progress: a bar for each run on a terminal, and a few plain lines anywhere else."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import rich.progress

from fedext.cli.output import console
from fedext.cli.terminal import users_line
from fedext.core.errors import cause_in
from fedext.core.target import PERSONAL, WORST, main_metric
from fedext.runs.formats import format_metric, format_seconds
from fedext.runs.training import TrainingScores
from fedext.runtime.settings import EventCallback
from fedext.runtime.work import ASSUMPTION

_PLAIN_LINES = 4


class Progress:
    def __init__(self, metric: str | None, tune: int | None = None) -> None:
        self._metric, self._unit = metric and metric.removeprefix(WORST), "runs" if tune else "settings"
        self._prefix = ""
        self._warnings: set[str] = set()
        self._sweeps: dict[str, rich.progress.TaskID] = {}
        self._console = console(stderr=True)
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=None),
            rich.progress.TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            disable=not self._console.is_terminal,
            refresh_per_second=5,
        )

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def warn(self, text: str) -> None:
        """Show it above the bars, and without a traceback."""
        prefix = "" if text.startswith(ASSUMPTION) else self._prefix  # that one holds for every run
        line = prefix + cause_in(text) + users_line(text)
        if line not in self._warnings:  # a fleet's file is read once for each seed
            self._warnings.add(line)
            self._console.print(line, style="yellow", soft_wrap=not self._console.is_terminal)

    def tuned(self, name: str, done: int, total: int, best: str) -> None:
        if name not in self._sweeps:
            self._sweeps[name] = self._bars.add_task(f"tuning {name}", total=total, status="")
        self._bars.update(self._sweeps[name], completed=done, status=f"{done} of {total} {self._unit}")
        if not self._console.is_terminal and (done == total or not done % max(1, total // _PLAIN_LINES)):
            self._console.print(
                f"{name:<16} tuning, {done} of {total} {self._unit}. Best so far: {best}", soft_wrap=True
            )

    @contextmanager
    def watch(self, name: str, rounds: int | None, seconds: float | None) -> Iterator[EventCallback]:
        self._prefix = f"{name}: "
        bar = self._bars.add_task(name, total=1, status="starting")
        name_shown, score, lines_printed, training = self._metric, "-", 0, TrainingScores()
        # The server, or else the clients. Their training counts only until either has given a score.
        scored_by = "federated_evaluate" if str(self._metric).startswith(PERSONAL) else None

        def on_event(event: Mapping[str, Any]) -> None:
            nonlocal name_shown, score, scored_by, lines_printed
            kind, trained = event["kind"], training.read(event)
            is_evaluation = kind.endswith("evaluate") and scored_by in (None, kind)
            if not (is_evaluation or kind in ("aggregate", "end")):
                return
            metrics = (event["metrics"] or {}) if is_evaluation else {} if scored_by else trained
            metric = self._metric or main_metric(metrics) or ""
            if is_score := bool({metric, metric.removeprefix(PERSONAL)} & metrics.keys()):
                if is_evaluation:
                    scored_by, self._metric = kind, metric
                value = metrics.get(metric, metrics.get(metric.removeprefix(PERSONAL)))
                name_shown, score = metric, format_metric(metric, value)
            done = max(event["time"] / seconds if seconds else 0, event["version"] / rounds if rounds else 0)
            status = f"{format_seconds(event['time']):>9}  version {event['version']:>5}  {name_shown or ''} {score:>5}"
            self._bars.update(bar, completed=done, status=status)
            is_due = lines_printed + 1 <= done * _PLAIN_LINES < _PLAIN_LINES
            is_due &= is_score or score == "-"  # or the score would be an older version's
            if not self._console.is_terminal and (is_due or event["kind"] == "end"):
                lines_printed = int(done * _PLAIN_LINES)
                self._console.print(f"{name:<16} {status}", soft_wrap=True)

        yield on_event
        self._bars.update(bar, completed=1)
        self._prefix = ""
