import csv
import sys

import duckdb
import polars
import pytest

import rankwise
from tests.handmade import kernel, load, save, trace
from tests.simulator import Job, Style, write_traces


def test_tables_go_to_pandas_polars_and_duckdb(slow_loader):
    result = rankwise.analyze(slow_loader)
    steps = result.table("steps").to_pandas()
    assert (len(steps), steps.groupby("rank").caused_wait_us.sum().idxmax()) == (24, 2)
    events = polars.from_arrow(result.table("events"))
    assert len(events) == sum(len(load(slow_loader, rank)["traceEvents"]) for rank in range(4))
    kernels = polars.from_arrow(result.table("kernels"))
    assert kernels["total_us"].sum() == pytest.approx(events.filter(category="compute")["duration_us"].sum())
    collectives = duckdb.from_arrow(result.table("collectives"))
    assert collectives.aggregate("count(distinct collective), mode(last_rank), min(size_bytes)").fetchall()[0] == (
        24,
        2,
        40e6,
    )


@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_exported_events_join_their_collectives_on_one_clock(cli, tmp_path, format):
    write_traces(Job(ranks_per_host=1), tmp_path / "job", Style(clock_skew_us=50_000))
    assert cli("analyze", tmp_path / "job", "--export", tmp_path / "out", "--export-format", format).returncode == 0
    assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == ["collectives", "events", "kernels", "steps"]
    query = f"""
        select count(*), max(abs(e.start_us - c.start_us)),
            max(e.start_us + e.duration_us) - min(e.start_us + e.duration_us)
        from '{tmp_path}/out/events.{format}' e join '{tmp_path}/out/collectives.{format}' c using (rank, collective)
        group by collective"""
    rows = duckdb.sql(query).fetchall()
    assert len(rows) == 24
    assert all(members == 4 and apart == 0 and spread < 10 for members, apart, spread in rows)


def test_csv_keeps_names_as_text(tmp_path):
    names = ["=cmd|' /C calc'!A0", 'a,"b"\nc', "核"]
    path = save(tmp_path / "trace.json", trace([kernel(name, 10 * index, 5) for index, name in enumerate(names)]))
    rankwise.analyze(path).export(tmp_path / "out", "csv")
    with (tmp_path / "out" / "events.csv").open(encoding="utf-8", newline="") as file:
        assert [(row["name"], row["step"]) for row in csv.DictReader(file)] == [
            ("'" + names[0], ""),
            (names[1], ""),
            ("核", ""),
        ]


def test_a_missing_extra_gives_its_install_command(healthy, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(rankwise.RankwiseError, match=r"pip install 'rankwise\[tables\]'"):
        rankwise.analyze(healthy).table("steps")


def test_a_trace_that_changed_since_is_refused_and_the_old_file_kept(tmp_path):
    result = rankwise.analyze(write_traces(Job(dp=2), tmp_path / "job"))
    before = result.export(tmp_path / "out")[0].read_bytes()
    write_traces(Job(dp=2, steps=3), tmp_path / "job")
    with pytest.raises(rankwise.RankwiseError, match="has changed"):
        result.export(tmp_path / "out")
    assert ((tmp_path / "out" / "events.parquet").read_bytes(), len(list((tmp_path / "out").iterdir()))) == (before, 4)
