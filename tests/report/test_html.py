"""The pages in real browsers."""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import rankwise
from rankwise.core.text import duration
from tests.browsers import MARKUP, PHONE, hover, is_on_a_phones_screen, press
from tests.handmade import kernel, load, save, span, text_of, trace
from tests.simulator import Fault, Job, write_traces

PUBLIC = Path(os.environ.get("RANKWISE_TEST_TRACES", Path(__file__).parents[3] / "shared" / "data" / "traces"))
GUTTER_PX, AXIS_PX, LANE_PX = 128, 22, 17


def tip_in_timeline(page, share, lane, rank=0, lanes=3):
    """At a share of the time in view."""
    canvas = page.locator("#timeline canvas")
    width = canvas.bounding_box()["width"]
    down_px = AXIS_PX + rank * (lanes * LANE_PX + 8) + (lane + 0.5) * LANE_PX
    return hover(page, canvas, (GUTTER_PX + share * (width - GUTTER_PX)) / width, down_px)


def darkest_heat(page):
    """From 0 to 1, to the right of the ranks' labels and above the axis."""
    return page.locator("#ranks canvas").first.evaluate("""(canvas) => {
        const { data } = canvas.getContext("2d").getImageData(70, 0, canvas.width - 70, canvas.height - 24);
        const blues = data.filter((_, at) => at % 4 === 2 && data[at + 1] === 255);
        return 1 - blues.reduce((a, b) => Math.min(a, b)) / 249;
    }""")


def test_the_verdict_leads_and_a_click_shows_the_evidence(visit, slow_loader):
    page = visit(rankwise.analyze(slow_loader))
    expect(page.locator("h1")).to_have_text("Rank 2's data loader holds the job back")
    first = page.locator(".finding").first
    expect(first.locator("li").first).to_be_hidden()
    first.locator("summary").click()
    expect(first.locator("li").first).to_contain_text("DataLoader")
    first.get_by_role("button", name="Show in the timeline").first.click()
    expect(page.locator("#timeline canvas")).to_be_focused()
    assert "Rank 2: data loading" in tip_in_timeline(page, 0.25, lane=0, rank=2)


def test_the_page_says_what_imbalance_costs_and_what_each_expert_received(visit, tmp_path):
    result = rankwise.analyze(write_traces(Job(experts=True, faults=(Fault("experts", 1, (2,)),)), tmp_path / "job"))
    page = visit(result)
    expect(page.get_by_text(f"{result.imbalance.explained_us / 1000:.1f} ms explained")).to_be_visible()
    first = page.locator(".finding").first
    first.locator("summary").click()
    expect(first.get_by_text(f"Rank 0: {result.findings[0].loads[0].tokens:,} tokens")).to_be_visible()


def test_a_server_gets_its_latencies_and_why_steps_are_slow(visit, tmp_path):
    job = Job(dp=1, tp=2, serves=True, kernel_us=80, activation_bytes=20_000, batches=(8, 4), prefill_steps=(4,))
    serving = visit(rankwise.analyze(write_traces(job, tmp_path / "job"))).locator("#serving").inner_text()
    assert "a prefill held up the running requests" in serving
    assert "Doubling the speed of GEMMs would gain most" in serving
    assert "between tokens" in serving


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
        expect(page.locator(".caution")).to_contain_text("<b>rank0.json")
        assert page.locator("img").count() == 0
    assert "<img" not in result._repr_html_()
    assert "&lt;img" in result._repr_html_()


def test_the_theme_lasts_through_a_reload(visit, slow_loader):
    page = visit(rankwise.analyze(slow_loader))
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    page.get_by_role("button", name="Light or dark").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 24)")


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # Firefox's scheme cannot be set from outside
def test_the_theme_follows_the_system_at_first(visit, slow_loader):
    page = visit(rankwise.analyze(slow_loader), color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(17, 20, 24)")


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


@pytest.fixture(scope="module")
def thousand_ranks(tmp_path_factory):
    job = Job(dp=1024, layers=1, steps=4, faults=(Fault("compute", 0.5, (777,)),))
    return rankwise.analyze(write_traces(job, tmp_path_factory.mktemp("thousand")))


def test_a_thousand_ranks_can_be_searched(visit, tmp_path, thousand_ranks):
    page = visit(thousand_ranks)
    expect(page.locator("h1")).to_contain_text("Rank 777")
    assert (tmp_path / "report.html").stat().st_size < 10e6
    assert "Rank 777" in hover(page, page.locator("#timeline canvas"), 0.4, 22 + 280 + 16)
    expect(page.locator("#ranks .legend").first).to_contain_text("Most: rank 777")
    expect(page.locator("#timeline .note")).to_contain_text("it has 1 of 4 steps")
    search, answer = page.get_by_role("searchbox"), page.locator("#ranks [role=status]")
    search.fill("300")
    expect(answer).to_contain_text("Rank 300 on node75.")
    assert "Rank 300" in hover(page, page.locator("#timeline canvas"), 0.41, 22 + 280 + 16)
    search.fill("NODE3")
    expect(answer).to_contain_text("4 ranks: 12, 13")
    search.fill("nowhere")
    expect(answer).to_have_text("No rank or host matches.")


def launches_with_gaps(folder, kernels):
    """One step of 100 ms, in which the host launches a kernel now and then, and each starts at once."""
    events = [span("user_annotation", "ProfilerStep#1", 0, 100_000)]
    for number in range(kernels):
        at = 100 + number * 40_000 // kernels + 50_000 * (number >= kernels // 2)
        events.append(span("cuda_runtime", "cudaLaunchKernel", at, 1, correlation=number + 1))
        events.append(kernel(f"part{2 * number // kernels}", at + 1, 30_000 / kernels, correlation=number + 1))
    return save(folder / "trace.json", trace(events))


@pytest.mark.parametrize("kernels", [4, 4000])
def test_kernels_are_drawn_when_they_ran(visit, tmp_path, kernels):
    page = visit(rankwise.analyze(launches_with_gaps(tmp_path, kernels)))
    names = [re.findall(r"part\d", tip_in_timeline(page, share, 1)) for share in (0.03, 0.13, 0.45, 0.73, 0.83, 0.97)]
    assert names == [["part0"], ["part0"], [], ["part1"], ["part1"], []]


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="set RANKWISE_TEST_TRACES to a folder of public traces")
def test_the_evidence_of_a_real_trace_is_in_its_lane(visit):
    page = visit(rankwise.analyze(PUBLIC / "tracelens-ddp-mi300"))
    second = page.locator(".finding").nth(1)
    second.locator("summary").click()
    second.get_by_role("button", name="Show in the timeline").first.click()
    assert "transpose" in tip_in_timeline(page, 0.5, lane=1).lower()


def test_the_heat_map_is_as_dark_as_the_waits_are_long(visit, healthy, slow_loader):
    assert darkest_heat(visit(rankwise.analyze(healthy))) < 0.25
    assert darkest_heat(visit(rankwise.analyze(slow_loader))) > 0.5


def test_one_process_gets_nothing_about_ranks_or_collectives(visit, tmp_path):
    page = visit(rankwise.analyze(launches_with_gaps(tmp_path, 4)))
    text = page.locator("main").inner_text()
    assert [word for word in ("wait", "Collectives", "Bandwidth", "Slowest rank") if f" {word} " in f" {text} "] == []
    assert page.locator("#ranks canvas").count() == 1


def test_waits_that_cannot_be_known_are_not_given_as_none(visit, slow_loader, tmp_path):
    page = visit(rankwise.analyze(save(tmp_path / "rank0.json", load(slow_loader, 0))))
    expect(page.locator("#collectives th").first).to_be_visible()
    assert "Wait" not in page.locator("#collectives th").all_inner_texts()
    expect(page.locator(".caution")).to_contain_text("No trace for ranks 1-3")


def test_collectives_have_their_totals_and_who_came_last(visit, slow_loader):
    result = rankwise.analyze(slow_loader)
    page, worst = visit(result), max(result.collectives.bandwidth, key=lambda row: row.total_us)
    page.locator("#collectives").get_by_role("button", name="Total").click()
    row = page.locator("#collectives tbody tr").first
    expect(row).to_contain_text(f"rank 2, {worst.last_rank_count} of {worst.count}")
    expect(row).to_contain_text(duration(worst.longest_us).replace(".0 ", " "))
    expect(page.locator("#waits tbody tr").first).to_contain_text("rank 2")
    expect(page.locator("#kernels .note")).to_contain_text("NCCL")


def test_the_fabric_is_on_the_page(visit, healthy, tmp_path):
    rows = "".join(f"{2**power} 1 float sum -1 9.0 400.0 600.0 0 9.0 400.0 600.0 0\n" for power in range(10, 32))
    ranks = "".join(f"#  Rank {rank} Group 0 Pid 1 on node0 device {rank} [0x1] NVIDIA H100\n" for rank in range(4))
    heading = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n"
    (tmp_path / "all_reduce_perf.txt").write_text(f"# nThread 1 nGpus 1\n{ranks}{heading}{rows}")
    result = rankwise.analyze(healthy, fabric=tmp_path / "all_reduce_perf.txt")
    page = visit(result)
    expect(page.locator("#fabric")).to_contain_text(result.fabric.verdict[:30])
    expect(page.locator("#fabric tbody tr")).to_have_count(len(result.fabric.transfers))


def test_a_diff_names_its_inputs_what_grew_where_and_unlike_sizes(visit, healthy, tmp_path):
    slower = write_traces(Job(faults=(Fault("compute", 1, (1,), "gemm_mlp"),)), tmp_path / "slower")
    page = visit(rankwise.diff(healthy, slower))
    expect(page.locator(".lead")).to_contain_text(re.compile(r"On rank 1, sm90_gemm_mlp\w* grew by"))
    expect(page.locator(".inputs")).to_have_text(f"Before: {healthy} After: {slower}")
    page = visit(rankwise.diff(healthy, write_traces(Job(dp=1), tmp_path / "one")))
    expect(page.locator(".caution")).to_contain_text("The runs have 4 and 1 ranks")
    expect(page.locator(".facts")).to_contain_text(re.compile(r"on 1 rank(?!s)"))


def test_everything_can_be_read_by_keyboard(visit, slow_loader):
    page = visit(rankwise.analyze(slow_loader))
    page.get_by_role("img", name="Who made others wait").focus()
    assert "Rank 3 on node0\nStep 11:" in press(page, "ArrowDown", "ArrowRight")
    page.get_by_role("img", name="Bandwidth against message size").focus()
    assert "GB/s" in press(page, "End")
    canvas = page.locator("#timeline canvas")
    canvas.focus()
    first = press(page, "ArrowDown", ".")
    assert first.startswith("Rank 0: ")
    assert press(page, ".") != first
    press(page, "+", "+", "ArrowLeft", "ArrowLeft")
    before = canvas.evaluate("(canvas) => canvas.toDataURL()")
    press(page, "ArrowRight")
    assert canvas.evaluate("(canvas) => canvas.toDataURL()") != before


def test_showing_all_rows_moves_the_focus_to_the_first_new_one(visit, tmp_path):
    events = [kernel(f"kernel{number}", 100 * number, 50 - number) for number in range(20)]
    page = visit(rankwise.analyze(save(tmp_path / "trace.json", trace(events))))
    page.locator("#kernels").get_by_role("button", name="Show all 20 rows").press("Enter")
    expect(page.locator(":focus")).to_contain_text("kernel12")


def test_a_phone_shows_the_tables_figures(visit, slow_loader):
    page = visit(rankwise.analyze(slow_loader), viewport=PHONE)
    assert all(map(is_on_a_phones_screen, page.locator("#kernels tbody tr").first.locator("td").all()))
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_the_terminals_sentences_are_set_for_the_page(visit, slow_loader):
    long = "The device waits for the host, which takes 426 us a step to launch 10 kernels worth 133 us. Run `this`."
    page = visit(with_verdict(rankwise.analyze(slow_loader), long))
    expect(page.locator("h1")).to_have_text("The device waits for the host")
    expect(page.locator(".lead")).to_have_text("It takes 426 µs a step to launch 10 kernels worth 133 µs. Run this.")
    page = visit(with_verdict(rankwise.analyze(slow_loader), "Products are slow: aten::mm takes 3 us."))
    expect(page.locator(".lead")).to_have_text("aten::mm takes 3 µs.")
    assert not re.search(r"`|\d us\b", page.locator("main").text_content())


def with_verdict(result, verdict):
    object.__setattr__(result, "verdict", verdict)
    return result


def test_a_sweep_is_plotted_with_its_ranges(visit, healthy):
    result = rankwise.what_if(healthy, microbatches=[1, 2, 4])
    page = visit(result)
    expect(page.locator("#plans tbody tr")).to_have_count(3)
    tip = hover(page, page.locator("#plot .plot").first, 0.85, 100)
    assert f"--microbatches 4: {duration(result.sweep[2].predicted_step_us)}, from" in tip
    expect(page.locator("#assumptions")).to_contain_text("no_sync")
