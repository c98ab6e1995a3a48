"""For any other service, `--on-event module:function` names a function that is called at the start of each run.

It gets the run's name, such as `study/fedbuff-seed0`, and returns a callback that is called with each of the run's
[events](docs/reference/run-folder.md). It may also return a context manager that yields the callback, and is left when
the run ends. Tuning runs are not followed, and runs made side by side on workers send their events as they end.
"""

# This module gathers all who follow a run as it goes: --tensorboard, --on-event, and whoever hears its warnings.

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedext.core.errors import SettingError
from fedext.experiment.options.spec import Spec
from fedext.report.live import TensorBoard
from fedext.runtime.settings import EventCallback
from fedext.tasks import references
from fedext.wire.flower import log


def check(spec: Spec) -> None:
    if spec.tensorboard and not find_spec("tensorboard"):
        raise SettingError("--tensorboard needs TensorBoard: pip install tensorboard.")
    if spec.on_event and not callable(references.load("--on-event", spec.on_event)):
        raise SettingError(f"--on-event {spec.on_event} must be a function that takes a run's name.")


def name_of(run: Path) -> str:
    """Name a run by its folder and the one above, which tells a study's conditions apart."""
    return f"{run.resolve().parent.name}/{run.name}"


@contextmanager
def following(spec: Spec, run: Path, *others: EventCallback) -> Iterator[EventCallback]:
    """Yield one callback for all who follow the run in this folder."""
    name = name_of(run)
    with ExitStack() as stack:
        made = [TensorBoard(spec.tensorboard / name)] if spec.tensorboard else []
        made += [references.load("--on-event", spec.on_event)(name)] if spec.on_event else []
        own: list[Any] = [stack.enter_context(one) if isinstance(one, AbstractContextManager) else one for one in made]
        if not all(map(callable, own)):
            raise SettingError(f"--on-event {spec.on_event} must return, or yield, a function that takes an event.")

        def on_event(event: Mapping[str, Any]) -> None:
            for callback in (*others, *own):
                callback(event)

        yield on_event


@contextmanager
def only_our_warnings(hear: Callable[[str], object]) -> Iterator[None]:
    """Pass those to `hear`, and show none of Flower's lines for each round."""

    class Relay(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.name == log.name:
                hear(record.getMessage())

    logger = logging.getLogger("flwr")
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [Relay()], False  # importing Opacus gives the root a handler, which would echo
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
