import json

import pytest
from flwr.serverapp.strategy import FedAvg

from fedext import Fleet
from fedext.cli import main
from fedext.cli.output import publish
from fedext.strategies import FedBuff
from tests.helpers import client
from tests.report.browser import chromium, show
from tests.report.runs import AWKWARD_NAMES, make_run, pair

pytestmark = pytest.mark.slow
NAMES = [*AWKWARD_NAMES, "<img src=x onerror=alert(1)>", "</svg><h1>no</h1>", "W" * 120]
_CUT_OFF_LABELS = """
return [...document.querySelectorAll('svg text')].filter(text => {
    const own = text.getBoundingClientRect(), frame = text.ownerSVGElement.getBoundingClientRect();
    return own.left < frame.left - 2 || own.right > frame.right + 2 || own.bottom > frame.bottom + 2;
}).map(text => text.textContent)
"""
_SMALLEST_LABEL = """
return Math.min(...[...document.querySelectorAll('svg text')].map(text =>
    parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a))
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    out, app = tmp_path_factory.mktemp("report"), client(evaluate=lambda call: {"accuracy": call.node / 2})
    labelled = {"task": {"dataset": "<u>" + "d" * 200}, "chosen": {"<s>": "x" * 100}, "tried": 2}
    strategies = {"fedavg": FedAvg()} | {name: FedBuff(size) for size, name in enumerate(NAMES, start=1)}
    runs = [
        make_run(out / f"{index}-{seed}", strategy, name, labelled=labelled, app=app, seed=seed)
        for index, (name, strategy) in enumerate(strategies.items())
        for seed in (0, 1)
    ]
    publish(runs, out)
    return out / "report.html"


def texts(browser, selector):
    return [element.get_property("textContent") for element in browser.find_elements("css selector", selector)]


def requests(browser):
    messages = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    urls = (one["params"]["request"]["url"] for one in messages if one["method"] == "Network.requestWillBeSent")
    return [url for url in urls if not url.startswith("data:")]


@pytest.mark.parametrize("width", [360, 768, 1280])
def test_the_page_fits_is_legible_and_fetches_nothing(browser, page, width):
    show(browser, page, width)
    assert browser.get_log("browser") == []
    assert requests(browser) == [page.as_uri()]
    assert browser.execute_script("const d = document.documentElement; return d.scrollWidth - d.clientWidth") == 0
    assert browser.execute_script(_CUT_OFF_LABELS) == []
    assert browser.execute_script(_SMALLEST_LABEL) >= 8.5
    assert browser.find_element("css selector", "tbody tr").rect["y"] < 640, "the answer is on the first screen"


def test_names_are_text(browser, page):
    show(browser, page, 1280)
    assert texts(browser, "script, img, u, s") == []
    (headline,) = texts(browser, "h1")
    assert headline.startswith(f"No clear winner. {NAMES[0]} reached 30.0% accuracy first, after 3 s")
    assert set(texts(browser, "tbody th")) == {"FedAvg", *NAMES}
    assert set(NAMES[:-1]) <= set(texts(browser, "#metric-by-time text"))


def test_a_page_for_ten_thousand_devices_stays_small(browser, tmp_path):
    fleet = Fleet.scripted([1 + node / 1000 for node in range(10_000)])
    run = make_run(tmp_path, FedBuff(100, concurrency=1000), "fedbuff", speeds=fleet, max_seconds=20)
    publish([run], tmp_path)
    show(browser, tmp_path / "report.html", 360)
    assert len(run.staleness) > 2000
    assert browser.execute_script("return document.querySelectorAll('*').length") < 2000
    assert (tmp_path / "report.html").stat().st_size < 300_000
    assert "30 of 10,000 devices are shown" in browser.find_element("css selector", "main").text


def test_a_studys_page_leads_to_each_conditions(browser, tmp_path):
    pair(tmp_path / "split=a#1 %", level=0.3)
    assert main(["report", str(tmp_path)]) == 0
    show(browser, tmp_path / "report.html", 360)
    browser.find_element("link text", "a#1 %").click()
    assert texts(browser, "h1")[0].startswith("With this seed, FedBuff reached 30.0% accuracy first")
