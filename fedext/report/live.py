"""A run's metrics as it goes, for TensorBoard."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from fedext.core.errors import SettingError

__all__ = ["TensorBoard"]

_FLUSH_SECONDS = 2.0


class TensorBoard:
    """An `on_event` callback that writes one run's metrics for TensorBoard, as the run goes.

    Make one for each run, and use it in a `with` block, which closes the event file. It needs the extra `tensorboard`.

    Parameters
    ----------
    log_dir
        The folder for this run's event file. It is made if it does not exist.

    Examples
    --------
    A real run gets it as `simulate(..., on_event=board)`. Here it is given one event by hand.

    >>> from pathlib import Path
    >>> from fedext.report.live import TensorBoard
    >>> with TensorBoard("logs/fedbuff") as board:
    ...     board({"kind": "evaluate", "time": 0.0, "version": 0, "metrics": {"accuracy": 0.1}})
    >>> len(list(Path("logs/fedbuff").glob("events.*")))
    1

    Notes
    -----
    TensorBoard's steps are whole numbers, so a step is a millisecond of the run's clock, simulated or real. The
    "Relative" axis shows the same clock.

    | Tag | Value |
    |---|---|
    | `server/METRIC`, `clients/METRIC` | From `evaluate_fn`, and from federated evaluation |
    | `run/version`, `run/updates`, `run/staleness` | A version's number, its count of updates, their mean staleness |
    | `state/KEY` | The numbers in a version's `note`, such as `mu` |
    """

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        try:
            from tensorboard.summary import Writer
        except ImportError:
            raise SettingError("Live metrics need TensorBoard: pip install tensorboard") from None
        try:
            Path(log_dir).mkdir(parents=True, exist_ok=True)
            self._writer = Writer(os.fspath(log_dir))
        except OSError as error:
            raise SettingError(f"Cannot write to {log_dir}: {error.strerror}. Choose another folder.") from None
        self._began, self._flushed = time.time(), time.monotonic()
        self._made_at = {0: 0.0}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._writer.close()

    def __call__(self, event: Mapping[str, Any]) -> None:
        match event["kind"]:
            case "aggregate":
                self._made_at[event["version"]] = event["time"]
                staleness = event["staleness"]
                mean = sum(staleness) / len(staleness) if staleness else None
                self._write("run", {"version": event["version"], "updates": len(staleness), "staleness": mean}, event)
                self._write("state", event.get("note"), event)
            case "evaluate":
                self._write("server", event["metrics"], event)
            case "federated_evaluate":
                self._write("clients", event["metrics"], event)
        # By itself, the writer would keep them back for two minutes.
        if event["kind"] == "end" or time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self._writer.flush()
            self._flushed = time.monotonic()

    def _write(self, section: str, values: Mapping[str, Any] | None, event: Mapping[str, Any]) -> None:
        seconds = self._made_at.get(event["version"], event["time"])  # an evaluation may end long after its version
        for name, value in (values or {}).items():
            if type(value) in (int, float):
                # With this wall time, TensorBoard's "Relative" axis shows the run's clock too.
                self._writer.add_scalar(
                    f"{section}/{name}", value, round(1000 * seconds), wall_time=self._began + seconds
                )
