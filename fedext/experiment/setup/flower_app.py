"""fedext reads the app's `pyproject.toml`, and runs its ServerApp up to the call of a strategy's `start`.

That gives it your first model, your configs, your `evaluate_fn` and FedAvg's arguments, so there is nothing to write.
An app with a legacy `server_fn` works too. One that trains in a loop of its own, and never calls `start`, is refused.

The code before that call runs, and so does `evaluate_fn`, with any files that they write. What follows the call does
not run. Nor does the logic of your own subclass of a strategy, and a warning says so. Relative paths in the app are
taken from the working folder.

`--resume` keeps the runs in `--out`, unless the app's config or its own `.py` files have changed.
"""

import inspect
import sys
import tomllib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from flwr.app import Context, Message, RecordDict
from flwr.serverapp.strategy import FedAvg, Strategy

from fedext.core.draws import derive_seed
from fedext.core.errors import FedextError, SettingError
from fedext.core.text import decode
from fedext.fleet import Fleet
from fedext.grids.in_process import InProcessHost
from fedext.grids.jobs import is_training
from fedext.grids.seeding import seeded
from fedext.grids.virtual import VirtualGrid
from fedext.migration import ServerSetup
from fedext.wire import flower

_SHARED = (
    *("fraction_train", "fraction_evaluate", "min_train_nodes", "min_evaluate_nodes", "min_available_nodes"),
    *("weighted_by_key", "arrayrecord_key", "configrecord_key", "train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"),
)
_STARTED_WITH = ("initial_arrays", "num_rounds", "train_config", "evaluate_config", "evaluate_fn")
_NEVER_STARTED = "The app's ServerApp never called a strategy's start(), so its first model is unknown."


class _Started(BaseException):
    """Ends the ServerApp where it would begin to train."""


class _OwnLoop(BaseException):
    """Is no Exception, since a loop that shrugs off a failed round would go on to save its model."""


class _GridForSetup(VirtualGrid):
    """A ServerApp may ask its nodes for things. But its own training, and whatever that saves, must not happen."""

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        if any(map(is_training, messages := list(messages))):
            raise _OwnLoop
        return super().push_messages(messages)


def read_app(path: Path) -> tuple[list[str], dict[str, Any]]:
    """Return the references to an app's ClientApp and ServerApp, and its run config."""
    file = path if path.name == "pyproject.toml" else path / "pyproject.toml"
    try:
        settings = tomllib.loads(decode(file.read_bytes(), file))["tool"]["flwr"]["app"]
        components = [settings["components"][name] for name in ("clientapp", "serverapp")]
    except (OSError, ValueError) as error:
        raise SettingError(f"--app must be the folder of a Flower app, but {file} cannot be read: {error}") from None
    except (KeyError, TypeError):
        raise SettingError(f"{file} lacks clientapp or serverapp under [tool.flwr.app.components].") from None
    return components, dict(_flattened(settings.get("config", {})))


class FlowerApp:
    def __init__(self, path: Path) -> None:
        components, self.run_config = read_app(path)
        folder = path.resolve().parent if path.is_file() else path.resolve()
        self.name, self._folder = folder.name, folder
        sys.path.insert(0, str(folder))
        self.client_app, self._server_app = (_load(reference) for reference in components)
        self.code = [zlib.crc32(file.read_bytes()) for file in code_files(folder, components)]

    def setup(self, fleet: Fleet, seed: int, overrides: Mapping[str, Any] | None = None) -> ServerSetup:
        """Run the ServerApp until it starts its strategy. So its own code builds the model and the evaluation."""
        config = {**self.run_config, **(overrides or {})}
        grid = _GridForSetup(InProcessHost(self.client_app, config, {}), fleet, seed)
        context = Context(1, 0, {}, RecordDict(), dict(config))
        with ExitStack() as stack:
            stack.enter_context(flower.server_identity())
            stack.enter_context(seeded(derive_seed(seed, "first model")))
            stack.enter_context(patch.object(Strategy, "__getattribute__", _interrupting_start, create=True))
            try:
                if server_fn := flower.server_fn_of(self._server_app):
                    return ServerSetup.from_legacy(server_fn(context), grid)
                self._server_app(grid, context)
            except _Started as started:
                return _setup_of(*started.args)
            except _OwnLoop:
                raise SettingError(
                    f"{_NEVER_STARTED} It trains in a loop of its own: move that into a strategy."
                ) from None
            except FedextError:
                raise
            except Exception as error:
                lacks_file = isinstance(error, FileNotFoundError)
                hint = f". Its paths may be relative: run it from {self._folder}." if lacks_file else ""
                raise SettingError(f"The app's ServerApp failed: {type(error).__name__}: {error}{hint}") from error
        raise SettingError(_NEVER_STARTED)


def _interrupting_start(strategy: Strategy, name: str) -> Any:
    """Catch the call on the object, so that no override of `start` runs, whenever its class was made."""

    def interrupt(*arguments: Any, **keywords: Any) -> None:
        for start in (vars(kind)[name] for kind in type(strategy).__mro__ if name in vars(kind)):
            if "initial_arrays" in (signature := inspect.signature(start)).parameters:
                known = {key: value for key, value in keywords.items() if key in signature.parameters}
                bound = signature.bind_partial(strategy, *arguments, **known)
                bound.apply_defaults()
                raise _Started(strategy, keywords | bound.arguments)

    return interrupt if name == "start" else object.__getattribute__(strategy, name)


def _setup_of(strategy: Any, arguments: Mapping[str, Any]) -> ServerSetup:
    is_plain = type(strategy) is FedAvg or type(strategy).__module__.startswith("fedext.")
    left_out = None if is_plain else type(strategy).__name__
    strategy = getattr(strategy, "strategy", strategy)
    shared = {name: getattr(strategy, name, None) for name in _SHARED}
    for name in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"):
        if getattr(shared[name], "__module__", "").startswith("flwr."):  # each strategy has a default of its own
            del shared[name]
    return ServerSetup(shared, {name: arguments.get(name) for name in _STARTED_WITH}, left_out=left_out)


def code_files(folder: Path, components: Iterable[str]) -> list[Path]:
    """Return the modules in the app's folder itself, and in the packages of its components."""
    packages = {reference.partition(":")[0].partition(".")[0] for reference in components}
    return sorted([*folder.glob("*.py"), *(file for package in packages for file in (folder / package).rglob("*.py"))])


def _load(reference: str) -> Any:
    try:
        module, attribute = reference.split(":")
        return attrgetter(attribute)(import_module(module))
    except Exception as error:
        raise SettingError(f"Cannot load {reference}: {type(error).__name__}: {error}") from error


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
