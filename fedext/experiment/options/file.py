"""An experiment file holds the command line's [options](docs/reference/options.md) as TOML.

Each key is an option without its dashes. Only `--out` and `--resume` cannot stand in a file, and an option on the
command line overrides the file. Hyphens and underscores are alike, and a mistyped key is refused with the nearest right
one. A file may also have two kinds of table:

- `[parameters.NAME]` holds the arguments of one strategy, and training options such as `lr` for it alone. To compare
  two settings of a strategy, give the table a name of your own, and a `strategy` key that says what it runs.
- `[conditions.NAME]` holds the settings of one [condition of a study](docs/reference/studies.md#conditions).

An argument that is an object in Python is a table with a `type`. So `{ type = "Adam", lr = 0.01 }` stands for
`Adam(lr=0.01)`. The types are `Momentum`, `Adagrad`, `Adam`, `Yogi`, `Constant`, `Hinge`, `Polynomial`, `Resource`,
`Median`, `TrimmedMean`, `Oort` and `Privacy`.

Paths are taken from the file's own folder, except that a table of data is first looked for in `data-dir`. The file may
be in UTF-8, UTF-16 or Windows-1252, and may have up to 1 MiB. Its optional key `format` is 1.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomli_w

from fedext.core.checks import suggestion
from fedext.core.errors import SettingError
from fedext.experiment.options.names import FLEETS, RESERVED, is_table, located, strategy_name
from fedext.experiment.options.spec import OPTIONS, Option, Spec, several
from fedext.experiment.options.values import is_given, is_reference
from fedext.store.files import read_toml, replacing

FORMAT_VERSION = 1
KIND = "strategy"  # in a table with a name of the user's own, this key says what it runs
_TABLES = ("parameters", "conditions")
_OF_WHOLE_STUDY = ("app", "code_dir", "conditions")
_BY_KEY = {option.flag: option for option in OPTIONS.values()}
_PLURALS = {
    "strategies": "strategy",
    **{f"{key}s": key for key, option in _BY_KEY.items() if option.is_repeatable or option.others},
}


def read_experiment(path: Path, data_dir: Path | None = None) -> dict[str, Any]:
    """Return the fields of `Spec` that the file sets. `data_dir` is the command line's."""
    return fields_of(read_toml(path, FORMAT_VERSION), path, path.parent, data_dir)


def write_experiment(spec: Spec, path: Path) -> None:
    with replacing(path) as scratch:
        scratch.write_text(tomli_w.dumps({"format": FORMAT_VERSION} | _document(spec)), encoding="utf-8")


def holds_experiment(path: Path, spec: Spec) -> bool:
    """Say whether the file means what `write_experiment` would write, as one from an earlier release may."""
    try:
        return Spec(**read_experiment(path)) == Spec(**fields_of(_document(spec), path, path.parent, None))
    except SettingError:
        return False


def table_path(dataset: str, data_dir: Path | None) -> Path:
    """Return it as absolute. A link is followed, unless it leads to a name that is no table's, as in a cache."""
    path = (data_dir or Path()) / dataset
    return path.resolve() if is_table(path.resolve().name) else path.absolute()


def _document(spec: Spec) -> dict[str, Any]:
    """The file may be read from anywhere, so its paths are absolute."""

    def written(option: Option, value: Any) -> Any:
        if not _is_path(option, value):
            return located(value, Path()) if option.name == "model" else value
        return str(table_path(value, spec.data_dir) if option.name == "dataset" else Path(value).resolve())

    document: dict[str, Any] = {}
    for name, option in OPTIONS.items():
        if (value := spec.lists.get(name, getattr(spec, name))) not in (None, ()):
            value = (*others, value) if (others := getattr(spec, option.others, ())) else value
            is_list = isinstance(value, tuple)
            document[option.flag] = [written(option, one) for one in value] if is_list else written(option, value)
    if "faulty" not in document and spec.fault == OPTIONS["fault"].default:  # it would read as if nodes were faulty
        document.pop("fault")
    return document | {"parameters": spec.parameters}


def flag_of(key: str) -> str:
    """Return the option or the table that a key stands for."""
    flag = key.lower().replace("_", "-")
    flag = _PLURALS.get(flag, flag)
    if flag not in _BY_KEY and flag not in _TABLES:
        hint = suggestion(flag, [*_BY_KEY, *_TABLES]) or " The keys are the options of 'fedext run'."
        raise SettingError(f"{key} is no setting.{hint}")
    return flag


def fields_of(
    document: Mapping[str, Any], source: object, folder: Path, data_dir: Path | None, own_names: Collection[str] = ()
) -> dict[str, Any]:
    """`source` is named in errors, and paths are taken from `folder`. `own_names` are those of strategies elsewhere."""
    written: dict[str, tuple[str, Any]] = {}
    for key, value in document.items():
        with _blaming(source):
            flag = flag_of(key)
        if flag in written:
            raise SettingError(f"{source}: {flag} is set twice.")
        written[flag] = key, value
    fields: dict[str, Any] = {}
    if "parameters" in written:
        with _blaming(source, "parameters"):
            fields["parameters"] = _parameters(written.pop("parameters")[1], own_names)
    own_names, named = [*own_names, *fields.get("parameters", ())], written.pop("conditions", ("", {}))[1]
    for flag in sorted(written, key=lambda flag: flag != "data-dir"):  # a table is looked for there
        option, (key, value) = _BY_KEY[flag], written[flag]
        with _blaming(source, key):
            parsed = _parsed(option, value, own_names)
        found = [_found(option, one, folder, data_dir or fields.get("data_dir")) for one in parsed]
        if option.others:
            fields |= several(option, found)
        elif len(values := tuple(dict.fromkeys(found))) == 1 or option.is_repeatable:
            fields[option.name] = values if option.is_repeatable else values[0]
        else:
            fields.setdefault("lists", {})[option.name] = values
    if not isinstance(named, dict) or not all(name.strip() and isinstance(one, dict) for name, one in named.items()):
        raise SettingError(f"{source}: conditions must hold a table for each, such as [conditions.silos].")
    for name, table in named.items():
        own = fields_of(table, f"{source}, condition {name}", folder, data_dir or fields.get("data_dir"), own_names)
        for field in filter(own.__contains__, _OF_WHOLE_STUDY):
            raise SettingError(f"{source}, condition {name}: {field} is the same for a whole study. Set it at the top.")
        fields.setdefault("conditions", {})[name] = own
    return fields


@contextmanager
def _blaming(*places: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SettingError(": ".join(map(str, (*places, error)))) from None


def _parsed(option: Option, value: Any, own_names: Collection[str]) -> list[Any]:
    may_be_list = option.is_repeatable or option.lists is not None or bool(option.others)
    values = value if may_be_list and isinstance(value, list) else [value]
    if not values or not all(isinstance(one, str | int | float) for one in values):
        raise ValueError(f"must be one value{', or a list of them' * may_be_list}, not {value!r}.")
    is_strategy = option.parse is strategy_name
    return [strategy_name(one, own_names) if is_strategy else option.parse(one) for one in map(str, values)]


def _found(option: Option, value: Any, folder: Path, data_dir: Path | None) -> Any:
    """Take a path from the file's folder, unless it names a table that the data's folder holds."""
    if not _is_path(option, value):
        return located(value, folder) if option.name == "model" else value
    path = Path(value).expanduser()
    if option.name == "dataset" and data_dir is not None:  # to which a relative path will be joined
        return str(path if (data_dir / path).exists() else (folder / path).absolute())
    return type(value)(folder / path)


def _is_path(option: Option, value: Any) -> bool:
    is_fleet = option.name == "fleet" and value not in FLEETS and not is_given(value)
    return is_fleet or (option.name == "dataset" and is_table(value)) or isinstance(value, Path)


def _parameters(tables: object, own_names: Collection[str]) -> dict[str, Mapping[str, Any]]:
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise ValueError("must hold a table for each strategy, such as [parameters.fedbuff].")
    parsed: dict[str, Mapping[str, Any]] = {}
    for name, written in tables.items():
        table = {key.replace("-", "_"): value for key, value in written.items()}
        if KIND not in table:
            name = name if name in own_names else _known(name)
        elif name.lower() in RESERVED or is_reference(name) or not (name.strip() and name.isprintable()):
            raise ValueError(f"[parameters.{name}] sets a strategy, so it needs a name of your own.")
        else:
            table[KIND] = strategy_name(str(table[KIND]))
        if name in parsed or len(table) < len(written):
            raise ValueError(f"{name} has two tables, or a parameter in two spellings. Keep one.")
        parsed[name] = table
    return parsed


def _known(name: str) -> str:
    try:
        return strategy_name(name)
    except ValueError as error:
        raise ValueError(f'{error} Under a name of your own, add a line such as {KIND} = "fedbuff".') from None
