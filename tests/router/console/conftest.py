import shutil

import pytest

from tests.support.hosts import with_faults
from tests.support.server import Server

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium on the PATH"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    """A page that fails the test on any exception or content security policy violation."""
    context = browser.new_context(viewport={"width": 1440, "height": 900})
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    yield page
    context.close()
    assert faults == []


@pytest.fixture(scope="session")
def server(tiny_model, tmp_path_factory):
    """A server whose steps are slow enough for a test to act in the middle of an answer."""
    variables = with_faults(tmp_path_factory.mktemp("faults"), STEP_S="0.02")
    with Server(tiny_model, "--served-model-name tiny --decode 2", **variables) as server:
        yield server
