import rankwise
from tests.snapshots import MB, Allocator, frames, save, train


def test_the_page_shows_each_rank_over_time_and_at_its_peak(tmp_path, visit):
    stack = frames("/job/<img src=x onerror=alert(1)>.py:25:main")
    for rank in range(3):
        allocator = Allocator()
        train(allocator, each_step=lambda *_, rank=rank, allocator=allocator: rank == 1 and allocator.alloc(MB, stack))
        save(tmp_path / "now" / f"rank{rank}.pickle", allocator.snapshot())
    save(tmp_path / "then/rank0.pickle", train(Allocator(), batch=2).snapshot())
    page = visit(rankwise.memory(tmp_path / "now", against=tmp_path / "then"), viewport={"width": 390, "height": 800})
    assert "from <img src=x onerror=alert(1)>.py:25 in main" in page.locator(".finding summary").text_content()
    assert page.locator("section h2").all_text_contents() == [
        "Findings",
        "What changed",
        "What a fix would save",
        "What holds it",
        "Ranks",
    ]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("#rank").input_value() == "1"

    page.locator("#rank").select_option("2")
    page.get_by_label("Memory over time").press("ArrowUp")
    assert page.locator("#tip").text_content().startswith("198 MB at ")
    flame = page.get_by_label("What is live at the peak")
    flame.press("ArrowDown")
    assert page.locator("#tip").text_content() == "optimiser state\n80 MB, 40% of the peak"
    page.get_by_label("Each rank's peak").press("ArrowDown")
    assert page.locator("#tip").text_content().startswith("Rank 1: 205 MB")
