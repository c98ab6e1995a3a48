"""The manual agrees with the code, and holds together in the repository. `make docs` checks the site."""

import ast
import inspect
import pkgutil
import re
import tomllib

import pytest

from docs import api, generate
from docs.links import headings, with_links
from fedext import strategies
from tests.manual.pages import PAGES, ROOT, blocks, name_of

SOURCES = sorted((ROOT / "fedext").rglob("*.py"))
PUBLIC = [
    f"{module}.{name}"
    for module in ("fedext", "fedext.strategies", "fedext.clients", "fedext.fleet")
    for name in pkgutil.resolve_name(module).__all__
]
STRATEGIES = [
    kind
    for kind in map(vars(strategies).get, strategies.__all__)
    if issubclass(kind, strategies.EventStrategy) and kind is not strategies.EventStrategy
]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)# ]*)(#[^)]*)?", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in headings(target), path + anchor


def test_the_codes_references_to_the_manual_lead_somewhere():
    for source in [*SOURCES, *(ROOT / "benchmarks").rglob("*.py")]:
        for path, anchor in re.findall(r"\b(docs/[\w/-]+\.md)(#[\w-]+)?", source.read_text()):
            assert (ROOT / path).exists(), (source, path)
            assert anchor in headings(ROOT / path), (source, anchor)


def test_a_reference_becomes_a_link_from_its_page():
    text = "See docs/concepts.md#staleness (or docs/concepts.md), and [this](docs/reference/options.md)."
    linked = "See [Staleness](../concepts.md#staleness) (or [Concepts](../concepts.md)), and [this](options.md)."
    assert with_links(text, ROOT / "docs/reference/any.md") == linked


@pytest.mark.parametrize("page", [page for page in PAGES if "<!-- end -->" in page.read_text()], ids=name_of)
def test_what_is_made_from_the_code_is_up_to_date(page):
    assert generate.filled(page) == page.read_text(), "run: make docs"


def test_the_reference_shows_every_public_name():
    shown = [pkgutil.resolve_name(name) for name in api.shown_names()]
    assert [name for name in PUBLIC if pkgutil.resolve_name(name) not in shown] == []


@pytest.mark.parametrize("kind", STRATEGIES, ids=lambda kind: kind.__name__)
def test_a_strategys_docstring_has_its_equation_parameters_example_and_departures(kind):
    text = inspect.getdoc(kind)
    own = inspect.signature(kind).parameters.keys() - inspect.signature(strategies.EventStrategy).parameters.keys()
    assert own <= set(text.splitlines())
    assert re.search(r"^    .*=", text.partition("\nParameters\n")[0], re.M)
    assert ">>>" in text
    assert "Departures from the paper" in text


@pytest.mark.parametrize(
    "name",
    ["Adagrad", "Adam", "Hinge", "Median", "Momentum", "Oort", "Polynomial", "Privacy", "Resource", "TrimmedMean"],
)
def test_a_values_docstring_has_all_its_parameters(name):
    kind = getattr(strategies, name)
    assert inspect.signature(kind).parameters.keys() <= set(inspect.getdoc(kind).splitlines())


def test_a_complete_strategy_takes_under_60_lines():
    assert len(blocks(ROOT / "docs/how-to/write-a-strategy.md", "python")[0].splitlines()) < 60


def test_troubleshooting_quotes_messages_that_exist():
    nodes = (node for source in SOURCES for node in ast.walk(ast.parse(source.read_text())))
    texts = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    # One in backticks is Python's or Flower's.
    quoted = re.findall(r"^### ([^`].*)", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 20
    assert [line for line in quoted if not all(words.strip() in texts for words in line.split("…"))] == []


def test_the_repository_shows_a_public_names_docstring_and_the_site_its_directive():
    page = "<!-- ## ::: fedext.strategies.Hinge { members: [] } -->\nstale\n<!-- end -->\n"
    assert api.for_site(page) == "## ::: fedext.strategies.Hinge\n    options: { members: [] }\n"
    filled = api.for_repository(page)
    assert "## `Hinge`\n\n    Hinge(slope=10.0, grace=4)\n" in filled
    assert "\n- `grace`: " in filled
    assert "\nstale\n" not in filled


def test_a_part_without_its_end_is_refused_before_it_takes_the_next(tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- made from os -->\nMine.\n<!-- made from re -->\n<!-- end -->\n")
    with pytest.raises(ValueError, match="lacks one of its two comments"):
        generate.filled(page)


def test_the_citation_has_the_projects_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"version {version}}}" in (ROOT / "docs/how-to/cite.md").read_text()
