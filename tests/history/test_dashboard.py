"""The dashboard in real browsers, served and from a folder."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
from playwright.sync_api import expect

from rankwise import history
from tests.browsers import MARKUP, PHONE, fail_on_problems, is_on_a_phones_screen, press
from tests.histories import noisy, plant, serving


@pytest.fixture
def page(browser):
    """Any error or dialog fails the test."""
    problems, opened = [], browser.new_page()
    fail_on_problems(opened, problems)
    yield opened
    opened.close()
    assert problems == []


@pytest.fixture
def site(cli):
    def write():
        assert cli("history", "dashboard", "-o", "site").returncode == 0
        return Path("site/index.html").absolute().as_uri()

    return write


def opened(page, address):
    page.goto(address)
    page.wait_for_selector("main[data-ready]")
    return page.locator(".lead").text_content()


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
        chart.focus()
        assert press(page, "Home", "ArrowRight").startswith("c1 ")
        page.get_by_role("link", name="c19..c20").click()
        expect(page.locator(".lead")).to_contain_text("Of 3 series in both, 1 got worse")

        page.select_option("[name=dtype]", "")
        expect(page.locator(".lead")).to_contain_text("1 new failure.")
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


@pytest.mark.parametrize("kind", ["served", "static"])
def test_two_commits_are_judged_as_the_command_judges_them(page, site, kind):
    series = {f"m{seed}": noisy((100, 16), seed=seed, noise=0.008) for seed in range(45)}
    plant(series | {"slower": noisy((100, 12), (110, 4), noise=0.008)})
    with serving() if kind == "served" else nullcontext(site()) as address:
        for base, head in [(1, 2), (5, 6), (6, 7), (7, 8), (11, 12), (14, 15), (3, 14)]:
            expected = history.compare(f"c{base}", f"c{head}")
            opened(page, f"{address}?base=c{base}&head=c{head}")
            rows = page.locator("#changes tbody tr").filter(has_text=re.compile("worse|better"))
            changed = {found.series.model for found in (*expected.regressions, *expected.improvements)}
            assert set(rows.locator("td:first-child").all_text_contents()) == changed
            assert ("slower" in changed) == (base < 12 <= head)


def test_a_pair_that_a_site_has_not_judged_gets_no_verdict(page, site):
    plant({"m": noisy((100, 8), (150, 2))})
    lead = opened(page, f"{site()}?base=c9&head=c2")
    assert "has not judged" in lead
    assert "rankwise history compare c9 c2" in lead


def test_menus_follow_back_and_the_arrow_keys_do_not_reload(page, site):
    for dtype in ("amp", "int8"):
        plant({"m": [1] * 8}, labels={"dtype": dtype})
    opened(page, site())
    menu = page.locator("[name=dtype]")
    page.evaluate("window.wasLoaded = true")
    menu.focus()
    press(page, "ArrowDown", "ArrowDown")
    expect(page.locator("#series tbody tr")).to_have_text([re.compile("int8")])
    expect(menu).to_be_focused()
    assert page.evaluate("window.wasLoaded")
    page.evaluate("history.back()")
    expect(menu).to_have_value("")
    expect(page.locator("#series tbody tr")).to_have_count(2)


@pytest.mark.parametrize("base", ["c", "nothing"])
def test_an_unknown_commit_is_not_swapped_for_another(page, site, base):
    plant({"m": [1] * 8})
    assert f"No one commit is {base}" in opened(page, f"{site()}?base={base}")
    expect(page.locator("[name=base]")).to_have_value(base)


def test_the_figures_keep_a_shard_that_is_yet_to_report_and_drop_a_retired_suite(page, site):
    plant({"first/speedup": [2] * 20, "second/speedup": [8] * 19})
    plant({"old/speedup": [100] * 8, "broken/speedup": [1] * 7 + ["OOM"]}, labels={"suite": "retired"})
    opened(page, site())
    expect(page.locator(".tile b")).to_contain_text(["4\u00d7", "100%"])
    page.get_by_role("img", name="Geomean speedup by commit").focus()
    assert press(page, "Home") == "c0\n4\u00d7"


def test_failures_do_not_look_healthy(page, site):
    plant({f"m{number}/accuracy": ["pass"] * 8 for number in range(299)} | {"broken": [5] * 3 + ["OOM"] * 5})
    address = site()
    opened(page, address)
    expect(page.locator(".tile").nth(1)).to_contain_text("99.6%299 of 300 models")
    expect(page.locator("#series tbody tr").first).to_contain_text("failing for 5 commits")
    expect(page.locator("#series tbody tr").nth(1)).to_contain_text("passed")


def test_rows_show_what_tells_them_apart_even_on_a_phone(page, site):
    for suite, arch in (("vision", "H100"), ("speech", "H100"), ("speech", "B200")):
        plant({"m": noisy((100, 20), (150, 10))}, labels={"suite": suite, "arch": arch})
    page.set_viewport_size(PHONE)
    opened(page, site())
    rows = page.locator("#regressions tbody tr")
    assert len({re.search("(vision|speech)(H100|B200)", text)[0] for text in rows.all_text_contents()}) == 3
    assert all(is_on_a_phones_screen(rows.first.locator(f"[data-heading={name}]")) for name in ("Change", "Commits"))


def test_a_damaged_file_is_told_on_the_page(page):
    plant({"m": [1] * 8})
    with serving() as address:
        opened(page, address)
        next(Path(".rankwise").rglob("*.parquet")).with_name(f"v1-{'0' * 24}.parquet").write_bytes(b"PAR1 damaged")
        opened(page, address)
        expect(page.locator("main")).to_contain_text("The server's log says")
