"""The pages in real Chromium."""

import pytest
from playwright.sync_api import expect

import rankwise
from tests.handmade import kernel, load, save, span, text_of, trace
from tests.simulator import Fault, Job, write_traces

MARKUP = "</script><img src=x onerror=alert(1)><!--<script>"


def hover(page, canvas, across, down_px):
    canvas.scroll_into_view_if_needed()
    canvas.hover(position={"x": canvas.bounding_box()["width"] * across, "y": down_px})
    return page.locator("#tip").text_content()


def test_the_verdict_leads_and_a_click_shows_the_evidence(visit, slow_loader):
    page = visit(rankwise.analyze(slow_loader))
    expect(page.locator("h1")).to_have_text("Rank 2's data loader holds the job back")
    first = page.locator(".finding").first
    expect(first.locator("li").first).to_be_hidden()
    first.locator("summary").click()
    expect(first.locator("li").first).to_contain_text("DataLoader")
    first.get_by_role("button", name="Show in the timeline").first.click()
    assert "Rank 2: data loading" in hover(page, page.locator("#timeline canvas"), 0.4, 22 + 2 * 59 + 8)


def test_the_page_says_what_imbalance_costs_and_what_each_expert_received(visit, tmp_path):
    result = rankwise.analyze(write_traces(Job(experts=True, faults=(Fault("experts", 1, (2,)),)), tmp_path / "job"))
    page = visit(result)
    expect(page.get_by_text(f"{result.imbalance.explained_us / 1000:.1f} ms explained")).to_be_visible()
    first = page.locator(".finding").first
    first.locator("summary").click()
    expect(first.get_by_text(f"Rank 0: {result.findings[0].loads[0].tokens:,} tokens")).to_be_visible()


def test_a_remedy_shows_without_a_click(visit, tmp_path):
    page = visit(rankwise.analyze(write_traces(Job(faults=(Fault("gc", 20_000, (1,)),)), tmp_path / "job")))
    expect(page.locator(".finding summary code").first).to_contain_text("rankwise.parallel.synchronize_gc(")


def test_the_charts_show_the_culprit_and_the_timeline_zooms(visit, slow_loader):
    page = visit(rankwise.analyze(slow_loader))
    heat = page.locator("#ranks canvas").first
    assert "Rank 2 on node0\nStep 13: others waited" in hover(page, heat, 0.6, 26 * 2.5)
    canvas = page.locator("#timeline canvas")
    seen = {hover(page, canvas, step / 25, 22 + 2 * 17 + 8).partition("\n")[0] for step in range(5, 25)}
    assert "Rank 0: waiting in all_reduce" in seen
    whole = canvas.screenshot()
    page.get_by_role("button", name="Zoom in").click()
    assert canvas.screenshot() != whole


def test_tables_sort_by_value(visit, slow_loader):
    page = visit(rankwise.analyze(slow_loader))
    names = page.locator("#kernels tbody td:first-child")
    expect(names.first).to_have_text("sm90_gemm_mlp_backward")
    for _ in range(2):
        page.locator("#kernels").get_by_role("button", name="Average rank").click()
    expect(names.first).to_have_text("layer_norm_kernel")


def test_markup_in_names_stays_text(visit, healthy, tmp_path):
    write_traces(Job(faults=(Fault("compute", 1, (1,), "gemm_mlp"),)), tmp_path / "plain")
    for rank in range(4):
        text = text_of(tmp_path / "plain", rank).replace(b"sm90_gemm_mlp", MARKUP.encode()).replace(b"node0", b"<i>")
        save(tmp_path / "marked" / f"<b>rank{rank}.json", text[:-3])
    result = rankwise.analyze(tmp_path / "marked")
    for page in (visit(result), visit(rankwise.diff(healthy, tmp_path / "marked"))):
        expect(page.locator("#kernels")).to_contain_text(MARKUP)
        expect(page.locator("#missing")).to_contain_text("<b>rank0.json")
        assert page.locator("img").count() == 0
    assert "<img" not in result._repr_html_()
    assert "&lt;img" in result._repr_html_()


def test_light_and_dark(visit, slow_loader):
    page = visit(rankwise.analyze(slow_loader), color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 24)")
    page.get_by_role("button", name="Light or dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")


def test_memory_and_the_roofline_appear_where_the_trace_has_them(visit, slow_loader, tmp_path):
    assert visit(rankwise.analyze(slow_loader)).get_by_role("img", name="Peak memory").count() == 0
    content = load(slow_loader, 0) | {"deviceProperties": [{"name": "NVIDIA H200"}]}
    for event in content["traceEvents"]:
        event["args"] |= {"Input Dims": [[4096, 4096]] * 2, "Input type": ["c10::BFloat16"] * 2}
    for device, total in ((1, 3e9), (1, 7e9), (0, 9e9)):
        content["traceEvents"].append(
            {"ph": "i", "name": "[memory]", "args": {"Device Type": device, "Total Allocated": total}}
        )
    page = visit(rankwise.analyze(save(tmp_path / "rank0.json", content)))
    assert "7 GB" in hover(page, page.get_by_role("img", name="Peak memory"), 0.5, 10)
    expect(page.get_by_role("img", name="Roofline of rank 0 on H200")).to_be_visible()


@pytest.mark.parametrize("event", [kernel("only", 5, 1), span("cpu_op", "aten::add", 5, 0)])
def test_the_barest_traces_get_a_page(visit, tmp_path, event):
    expect(visit(rankwise.analyze(save(tmp_path / "trace.json", trace([event])))).locator("#missing")).to_be_visible()


def test_a_thousand_ranks(visit, tmp_path):
    job = Job(dp=1024, layers=1, steps=4, faults=(Fault("compute", 0.5, (777,)),))
    page = visit(rankwise.analyze(write_traces(job, tmp_path / "job")))
    expect(page.locator("h1")).to_contain_text("Rank 777")
    assert (tmp_path / "report.html").stat().st_size < 10e6
    assert "Rank 777" in hover(page, page.locator("#timeline canvas"), 0.4, 22 + 280 + 16)
