"""A ServerApp that passes no `out` still gets a [run folder](docs/reference/run-folder.md), with checkpoints.

- Under `fedext deploy` it is the command's `--out`.
- Under `flwr run` it is `~/.flwr/fedext-runs/APP-RUNID` on the SuperLink's machine, or the same in `FLWR_HOME`. Nothing
  removes it.
- With a SuperLink of your own, you can name it by setting `FEDEXT_OUT` in the SuperLink's environment. An empty
  `FEDEXT_OUT` means no folder.

A second call of `start` writes to `start-2` inside that folder. A run on a virtual clock writes nothing unless it is
given `out`, and nor does one on a Grid of your own without `FEDEXT_OUT`. In these folders the log holds the clients'
training metrics, unless the run is under `privacy`.

The folder of `--out` or `FEDEXT_OUT` is always resumed, and its run is extended if the app now has more rounds. Other
arguments or another `train_config` [are refused](docs/reference/checkpoints.md#what-is-refused), but a date and time
within a config's text keeps its first value. The run config and the code are not compared.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from weakref import WeakKeyDictionary

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from fedext.core.errors import SettingError
from fedext.runtime import orders
from fedext.runtime.settings import RunSettings
from fedext.store.files import read_json
from fedext.store.folder import EVENTS_FILE, FORMAT_VERSION, RUN_FILE
from fedext.wire import flower
from fedext.wire.flower import log

OUT_VARIABLE = "FEDEXT_OUT"
_TIME = re.compile(r"20\d\d\D?\d\d\D?\d\d\D?\d\d\D?\d\d(\D?\d\d)?")
_starts: WeakKeyDictionary[Grid, int] = WeakKeyDictionary()  # a ServerApp may start several strategies


def with_folder(settings: RunSettings, grid: Grid, is_private: bool) -> RunSettings:
    """Give a run in real time the folder that the environment names, or under `flwr run` a new one.

    The named folder is always resumed, also where the app itself passes it, or one inside it, as `out`.
    """
    named = os.getenv(OUT_VARIABLE)
    if settings.out is not None:
        return _resuming(settings, Path(settings.out), is_private) if _is_in_named_folder(settings) else settings
    if named == "" or not (base := Path(named) if named else _new_folder(grid)):
        return settings
    _starts[grid] = number = _starts.get(grid, 0) + 1
    folder = base.resolve() if number == 1 else base.resolve() / f"start-{number}"
    log.info("The run folder is %s. See it with: fedext report FOLDER", folder)
    return _resuming(settings, folder, is_private)


@contextmanager
def explaining_resume(settings: RunSettings, is_real: bool) -> Iterator[None]:
    """Whoever is refused a resume may not have asked for one, and the variable was set in another terminal."""
    try:
        yield
    except SettingError as error:
        if not (is_real and settings.resume and _is_in_named_folder(settings)) or orders.is_deployed():
            raise
        raise SettingError(
            f"{error} This is a resume because {OUT_VARIABLE} names that folder in the SuperLink's environment. For a "
            f"new run, start the SuperLink with another {OUT_VARIABLE}, or with none."
        ) from None


def _is_in_named_folder(settings: RunSettings) -> bool:
    if settings.out is None or not (named := os.getenv(OUT_VARIABLE)):
        return False
    return Path(settings.out).resolve().is_relative_to(Path(named).resolve())


def _new_folder(grid: Grid) -> Path | None:
    """It is not in the working folder, which may be the app's: Flower would pack the logs into the next run's app."""
    if not (name := flower.app_run_name(grid)):
        return None
    try:
        (folder := flower.home() / "fedext-runs" / name).mkdir(parents=True, exist_ok=True)
    except OSError as error:  # nobody asked for it, so it must not end the run
        log.warning("The run has no folder or checkpoint (%s). Set %s to another place.", error, OUT_VARIABLE)
        return None
    return folder


def _resuming(settings: RunSettings, folder: Path, is_private: bool) -> RunSettings:
    has_begun = (folder / EVENTS_FILE).exists()
    logs_metrics = settings.log_train_metrics or not is_private  # privacy refuses a run that logs them
    settings = replace(settings, out=folder, resume=settings.resume or has_begun, log_train_metrics=logs_metrics)
    if not (folder / RUN_FILE).exists():
        return settings
    stored = read_json(folder / RUN_FILE, FORMAT_VERSION).get("settings", {})
    return replace(
        settings,
        train_config=_with_first_paths(settings.train_config, stored.get("train_config") or {}),
        evaluate_config=_with_first_paths(settings.evaluate_config, stored.get("evaluate_config") or {}),
    )


def _with_first_paths(config: ConfigRecord | None, first: dict[str, object]) -> ConfigRecord | None:
    """Apps send their clients a folder named after the time of day, and would then never match their checkpoint."""
    kept = {
        key: old
        for key, new in (config or {}).items()
        if isinstance(old := first.get(key), str) and isinstance(new, str) and _differ_in_time(old, new)
    }
    for key, old in kept.items():
        log.warning("%s stays %s, as when the run began.", key, old)
    return ConfigRecord({**config, **kept}) if config and kept else config


def _differ_in_time(old: str, new: str) -> bool:
    return old != new and _TIME.sub("", old) == _TIME.sub("", new)
