"""Headless Chromium, which fetches and reports nothing."""

import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

_FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"


@contextmanager
def chromium(profile):
    webdriver = pytest.importorskip("selenium.webdriver")
    binary, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    for flag in (*_FLAGS.split(), "disable-sync", "host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={profile}"):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given the driver's path, Selenium does not look for one to download.
    with (
        mock.patch.dict(os.environ, SE_OFFLINE="true", SE_AVOID_STATS="true"),
        webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser,
    ):
        yield browser


def show(browser, page, width):
    browser.get("about:blank")
    for log in ("browser", "performance"):
        browser.get_log(log)
    metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.get(page.as_uri())
