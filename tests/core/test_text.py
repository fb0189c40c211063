from rankwise.core import text


def test_numbers_read_as_a_person_would_write_them():
    assert [text.duration(us) for us in (0.4, 999, 59_400, 2.2e6)] == ["0.4 us", "999 us", "59.4 ms", "2.20 s"]
    assert [text.size(size) for size in (4, 8_196_000, 2e9)] == ["4 B", "8.2 MB", "2.0 GB"]


def test_ranks_are_listed_in_runs():
    assert text.numbered("rank", [2]) == "rank 2"
    assert text.numbered("rank", [7, 6]) == "ranks 6 and 7"
    assert text.numbered("rank", [0, 1, 2, 3, 8]) == "ranks 0-3 and 8"
    assert text.numbered("rank", range(0, 2000, 2)).startswith("1,000 ranks")
