import gc
import os
import subprocess
import sys

import pytest
from hypothesis import settings

from tests.browsers import fail_on_problems
from tests.programs import program
from tests.simulator import Fault, Job, write_traces
from tests.thorough import is_thorough

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    for item in items:
        if is_thorough(item.nodeid):
            item.add_marker("thorough")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch, which doubles the simulator's time
    gc.set_threshold(50_000)  # likewise for what tests import later


def pytest_unconfigure():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RANKWISE_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def slow_loader(tmp_path_factory):
    """Four ranks and six steps, in which rank 2's loader takes 10 ms too long."""
    return write_traces(Job(faults=(Fault("data_loading", 10_000, (2,)),)), tmp_path_factory.mktemp("slow_loader"))


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    return write_traces(Job(), tmp_path_factory.mktemp("healthy"))


@pytest.fixture
def job_python():
    """The Python of a job that is recorded. `make test-oldest` sets another, which has torch and nothing of ours."""
    return os.environ.get("RANKWISE_TEST_JOB_PYTHON", sys.executable)


@pytest.fixture
def cli():
    def run(*arguments, **options):
        command = [sys.executable, "-W", "error::RuntimeWarning", "-m", "rankwise", *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.s3 import s3_server

    yield from s3_server(tmp_path_factory.mktemp("s3"))


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    """The system's own, and not one of Playwright's builds."""
    from playwright.sync_api import sync_playwright

    is_firefox = request.param == "firefox"
    path = program("firefox-esr", "firefox") if is_firefox else program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright[request.param].launch(executable_path=path, channel="moz-firefox" if is_firefox else None)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a result's page offline. Any error, dialog or request for anything else fails the test."""
    problems, contexts = [], []

    def open_page(result, **options):
        result.write_html(path := tmp_path / "report.html")
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        fail_on_problems(page, problems)
        page.on("request", lambda request: request.url in (path.as_uri(), "data:,") or problems.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert problems == []
