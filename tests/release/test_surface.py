"""Every name, parameter, flag and key of release 0.1.0 is still there. More may be added."""

import argparse
import dataclasses
import inspect
import json
import pkgutil
import re

import pytest

from fedext.cli import main
from tests.release.logs import EXPECTED

SURFACE = json.loads((EXPECTED / "surface.json").read_bytes())
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def described(value):
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: described(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    return getattr(value, "__name__", None) or repr(value)


def parameters_of(function):
    """Return each parameter's kind, and then its default if it has one."""
    return {
        name: [one.kind.name, *([] if one.default is one.empty else [described(one.default)])]
        for name, one in inspect.signature(function).parameters.items()
    }


def arguments_of(command, monkeypatch):
    """Return the `nargs` of a command's flags and positionals, and the flags that it requires."""
    parsers = []
    monkeypatch.setattr(argparse.ArgumentParser, "print_help", lambda parser, *_: parsers.append(parser))
    with pytest.raises(SystemExit):
        main([*command.split()[1:], "--help"])
    actions = parsers[0]._actions
    return {
        "flags": {flag: action.nargs for action in actions for flag in action.option_strings},
        "required": [flag for action in actions for flag in action.option_strings if action.required],
        "positionals": [action.nargs for action in actions if not action.option_strings],
    }


def assert_takes(function, before):
    now = parameters_of(function)
    for position, (name, (kind, *default)) in enumerate(before.items()):
        assert name in now
        assert now[name][0] == kind, name
        if kind in _POSITIONAL:
            assert list(now).index(name) == position, name
        if default and isinstance(default[0], dict):  # such a value may gain fields
            assert now[name][1].items() >= default[0].items(), name
        elif default:
            assert now[name][1:] == default, name
    required = [name for name, (kind, *default) in now.items() if not (default or kind.startswith("VAR_"))]
    assert set(required) <= before.keys()


@pytest.mark.parametrize("module", SURFACE["exports"])
def test_a_module_exports_what_it_did(module):
    assert set(SURFACE["exports"][module]) <= set(pkgutil.resolve_name(module).__all__)


@pytest.mark.parametrize("name", SURFACE["values"])
def test_a_value_is_of_the_same_type(name):
    assert SURFACE["values"][name] in [kind.__name__ for kind in type(pkgutil.resolve_name(name)).__mro__]


@pytest.mark.parametrize("name", SURFACE["functions"])
def test_a_function_takes_the_calls_that_it_took(name):
    assert_takes(pkgutil.resolve_name(name), SURFACE["functions"][name])


@pytest.mark.parametrize("name", SURFACE["classes"])
def test_a_class_offers_what_it_did(name):
    kind, before = pkgutil.resolve_name(name), SURFACE["classes"][name]
    assert set(before["bases"]) <= {base.__name__ for base in kind.__mro__}
    assert set(getattr(kind, "__abstractmethods__", ())) <= set(before["abstract"])
    assert set(before["fields"]) <= getattr(kind, "__dataclass_fields__", {}).keys()
    assert set(before["attributes"]) <= {*dir(kind), *getattr(kind, "__dataclass_fields__", ())}
    for method, parameters in before["methods"].items():
        assert_takes(getattr(kind, method), parameters)


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_takes_the_arguments_that_it_took(command, monkeypatch):
    now, before = arguments_of(command, monkeypatch), SURFACE["commands"][command]
    assert now["flags"].items() >= before["flags"].items()
    assert set(now["required"]) <= set(before["required"])
    count = len(before["positionals"])
    assert now["positionals"][:count] == before["positionals"]
    assert set(now["positionals"][count:]) <= {"?", "*"}


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def refusal(*arguments):
        assert main(["compare", *arguments]) == 2
        return capsys.readouterr().err

    return refusal


def test_an_experiment_file_takes_the_lines_that_it_took(refusal, tmp_path):
    for line in SURFACE["experiment lines"]:
        (tmp_path / "experiment.toml").write_text(line)
        # A file may name strategies of its own, so it has been read by the time that this one is refused.
        assert "'unheard-of'" in refusal("experiment.toml", "--strategy", "unheard-of"), line


@pytest.mark.parametrize("flag", SURFACE["choices"])
def test_a_flag_offers_the_choices_that_it_did(flag, refusal):
    assert set(SURFACE["choices"][flag]) <= set(re.findall(r"[\w-]+", refusal(flag, "unheard-of")))
