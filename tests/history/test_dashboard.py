"""The dashboard in real Chromium, served and from a folder."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.histories import noisy, plant, serving

MARKUP = "</script><img src=x onerror=alert(1)>"


@pytest.fixture
def page(browser):
    """Any error or dialog fails the test."""
    problems, own = [], browser.new_page()
    own.on("pageerror", problems.append)
    own.on("dialog", problems.append)
    own.on("console", lambda message: message.type == "error" and problems.append(message.text))
    yield own
    own.close()
    assert problems == []


@pytest.mark.parametrize("kind", ["served", "static"])
def test_a_walk_through_every_view(page, cli, kind):
    plant(
        {"a/speedup": [2] * 30, "a": noisy((100, 20), (150, 10)), "a/compile_time_s": [9] * 30}, labels={"dtype": "amp"}
    )
    plant({"b/speedup": [8] * 30, MARKUP: [1] * 20 + ["OOM"] * 10, "early": [1] * 20}, labels={"dtype": "int8"})
    cli("history", "dashboard", "-o", "site")
    with serving() if kind == "served" else nullcontext(Path("site/index.html").absolute().as_uri()) as address:
        page.goto(address)
        expect(page.locator("h1")).to_have_text("2 open regressions")
        expect(page.locator(".tile b")).to_contain_text(["4\u00d7", "67%", "ms", "9 s"])
        expect(page.locator("#regressions")).to_contain_text(MARKUP)
        page.get_by_role("img", name="Execution time by commit").hover(position={"x": 5, "y": 20})
        expect(page.locator("#tip")).to_have_text(
            re.compile(r"c0\s+(99|10)\d?\.?\d* ms")
        )  # not that of those that left
        expect(page.locator("#stopped")).to_contain_text("early")

        page.select_option("[name=dtype]", "amp")
        expect(page.locator("h1")).to_have_text("1 open regression")
        expect(page.locator(".tile b")).to_contain_text(["2\u00d7", "100%"])
        assert page.url.endswith("?dtype=amp")

        page.locator("#regressions").get_by_role("link", name="a", exact=True).click()
        chart = page.get_by_role("img", name="latency_ms by commit, with 1 change marked")
        chart.hover(position={"x": chart.bounding_box()["width"] - 10, "y": 50})
        expect(page.locator("#tip")).to_contain_text("c29")
        page.get_by_role("link", name="c19..c20").click()
        expect(page.locator(".lead")).to_contain_text("Of 3 series in both, 1 got worse")

        page.select_option("[name=dtype]", "")
        expect(page.locator("#failures td")).to_contain_text([MARKUP, "new", "OOM"])
        expect(page.locator("#unmatched")).to_contain_text("early")
        expect(page.locator(".facts")).to_contain_text("100% → 67%")

        page.goto(f"{address}?model=b")
        expect(page.locator(".tile b").first).to_have_text("8\u00d7")
        page.goto(f"{address}?series=nothing")
        expect(page.locator("h1")).to_have_text("No such series")


def test_a_server_starts_empty_and_shows_what_is_added(page):
    with serving() as address:
        page.goto(address)
        expect(page.locator("h1")).to_have_text("No results yet")
        plant({"m": [1]})
        page.reload()
        expect(page.locator("h1")).to_have_text("Too little history to tell")
