"""CSV as pandas, spreadsheets and scripts write it, and the limits on files."""

import json
from datetime import UTC, datetime

import pandas as pd
import pytest

from rankwise import RankwiseError, history
from rankwise.history.importers.recognise import read_results
from rankwise.history.suite.plan import read_plan
from tests.histories import write


def read(text):
    reading = read_results(text.encode(), "results.csv")
    assert reading.problems == []
    return reading.results


def figures(text):
    return [(each.model, each.params, each.metric, each.value) for each in read(text)]


FRAME = pd.DataFrame({"model": ["a", "b"], "tokens_per_second": [5100, 410]})
EXPECTED = [("a", {}, "tokens_per_second", 5100), ("b", {}, "tokens_per_second", 410)]


@pytest.mark.parametrize(
    "text",
    [
        FRAME.to_csv(),
        FRAME.to_csv(sep=";"),
        "Nightly run\n\n" + FRAME.to_csv(),
        FRAME.to_csv(index_label="Unnamed: 0"),
        FRAME.reset_index().to_csv(),
        FRAME.set_index("model").rename_axis(None).to_csv(),
        FRAME.set_index(pd.date_range("2026-03-04", periods=2)).to_csv(),
        '"","model","tokens_per_second"\n"1","a",5100\n"2","b",410\n',
        "#,model,tokens_per_second\n1,a,5100\n2,b,410\n",
        *(
            FRAME.to_csv(index=False) + row
            for row in ("Total,5510", "TOTAL (2 models):,5510", "Average,2755", "sum,5510", "a Total,5100")
        ),
        FRAME.to_csv() + "Total,,5510",
        FRAME.pivot_table(index="model", margins=True).to_csv(),
    ],
)
def test_an_index_and_a_total_are_no_results(text):
    assert figures(text) == EXPECTED


def test_an_operator_named_sum_is_a_result_and_a_total_is_mentioned():
    added = history.add(write("r.csv", "model,latency (ms)\nadd,1\nmul,2\nsum,5\nmean,7\nTotal,15\n"), commit="a")
    assert (added.added, added.warnings) == (4, ("In r.csv, line 6 (Total) sums up other rows, and is left out.",))


NOON = datetime(2026, 3, 4, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("heading", "cell", "time"),
    [
        ("started_at", "2026-03-04T12:00:00", NOON),
        ("startedAt", "2026-03-04 13:00:00+01:00", NOON),
        ("Run Date", "2026/03/04 12:00", NOON),
        ("start_time", str(int(NOON.timestamp())), NOON),
        ("date", "46085.5", NOON),
        ("created", "46085.5", NOON),
        ("measured", "03/04/2026 12:00", None),
        ("on", "Wed Mar  4 12:00:00 2026", None),
        ("start_time", "12:00:00", None),
        ("stamp", "20260304-120000", None),
        ("run_id", "8841", None),
        ("Build URL", "https://ci.example.com/8841", None),
        ("id", "123e4567-e89b-12d3-a456-426614174000", None),
    ],
)
def test_what_is_new_in_each_run_starts_no_series(heading, cell, time):
    (result,) = read(f"model,{heading},latency (ms)\na,{cell},10\n")
    assert (result.params, result.metric, result.time) == ({}, "latency(ms)", time)


@pytest.mark.parametrize(
    "dates",
    ["04/03/2026;14/03/2026", "3/4/2026;3/14/2026", "04.03.2026;14.03.2026", "4 Mar 2026;March 14, 2026 12:00 AM"],
)
def test_dates_in_any_spelling_that_the_column_makes_clear(dates):
    found = read("model;date;latency (ms)\n" + "".join(f"a;{date};1\n" for date in dates.split(";")))
    assert [each.time for each in found] == [datetime(2026, 3, day, tzinfo=UTC) for day in (4, 14)]
    assert "is not clear" in read_results(b"model,date,latency (ms)\na,04/03/2026,1\n", "r.csv").problems[0][1]


def test_dates_that_tell_rows_apart_are_parameters():
    found = read("model,release,latency (ms)\na,2024-05-13,1\na,2024-08-06,2\n")
    assert [each.params for each in found] == [{"release": "2024-05-13"}, {"release": "2024-08-06"}]


def test_a_time_that_may_be_a_date_is_refused_unless_it_is_the_only_figure():
    with pytest.raises(RankwiseError, match="spreadsheet's date or a duration"):
        read("model,time,latency (ms)\na,46085.5,10\n")
    assert figures("model,time\na,46085.5\n") == [("a", {}, "elapsed", 46085.5)]


@pytest.mark.parametrize(
    ("heading", "passing", "failing"),
    [
        ("status", "Finished", "Killed"),
        ("State", "COMPLETED", "OUT_OF_MEMORY"),
        ("status", "0", "137"),
        ("result", "\u2705", "\u274c"),
        ("success", "True", "False"),
        ("success", "1", "0"),
        ("success", "OK", "FAIL"),
        ("Passed", "yes", "no"),
        ("failed", "False", "True"),
        ("returncode", "0", "1"),
        ("error", "", "CUDA launch failure"),
    ],
)
def test_an_outcome_in_any_spelling(heading, passing, failing):
    found = read(f"model,{heading},latency (ms)\na,{passing},10\nb,{failing},3\n")
    assert [(each.params, each.status, each.value) for each in found] == [({}, "ok", 10), ({}, "failed", None)]


@pytest.mark.parametrize("status", ["green", "1"])
def test_a_status_that_could_be_either_is_refused(status):
    reading = read_results(f"model,status,latency (ms)\na,{status},10\nb,diverged,\n".encode(), "r.csv")
    assert [(each.model, each.status) for each in reading.results] == [("b", "failed")]
    assert "may be a pass or a failure" in reading.problems[0][1]


@pytest.mark.parametrize(
    ("heading", "cells", "metrics"),
    [
        ("error", ("0.02", "NA"), ["error", "latency(ms)", "latency(ms)"]),
        ("rc", ("0.93", "0.91"), ["rc", "latency(ms)"] * 2),
        ("tokens_per_day", ("2500000000",) * 2, ["tokens_per_day", "latency(ms)"] * 2),
        ("ops_cache_on", ("45000",) * 2, ["ops_cache_on", "latency(ms)"] * 2),
        ("error", ("No errors", "<NA>"), ["latency(ms)"] * 2),
        ("exit_code", ("0", "NA"), ["latency(ms)"] * 2),
        ("success", ("True", "NA"), ["latency(ms)"] * 2),
    ],
)
def test_figures_and_empty_cells_are_no_outcomes_or_dates(heading, cells, metrics):
    found = read(f"model,{heading},latency (ms)\na,{cells[0]},10\nb,{cells[1]},3\n")
    assert [(each.metric, each.status, each.params, each.time) for each in found] == [
        (metric, "ok", {}, None) for metric in metrics
    ]


@pytest.mark.parametrize(
    ("heading", "cell"),
    [("stage", "decode 1"), ("split", "80/10/10"), ("checkpoint", "2024-05-13"), ("state", "cold"), ("index", "HNSW")],
)
def test_settings_that_resemble_dates_or_outcomes_stay(heading, cell):
    assert read(f"model,{heading},latency (ms)\na,{cell},10\n")[0].params == {heading: cell}


def test_an_error_beside_a_pass_and_a_failure_with_no_metric_are_failures():
    assert read("model,status,error,latency (ms)\na,finished,CUDA out of memory,0\n")[0].status == "failed"
    assert read("model,metric,value,status\na,,,crashed\n")[0].status == "failed"


def test_a_table_that_resembles_inductors_keeps_its_own_columns():
    (result,) = read("model,device,batch_size,dtype,private,speedup\na,cuda,8,bf16,true,1.5\n")
    assert (result.dtype, result.private) == ("bf16", True)
    assert read("dev,name,batch_size,speedup,private\ncuda,a,8,1.5,1\n")[0].private


def test_a_parameter_that_never_repeats_is_pointed_out():
    for number in range(6):
        history.add(write("r.csv", f"model,tag,latency (ms)\na,x{number},1\n"), commit=f"c{number}")
    assert "The parameter tag is new at each commit" in history.check().warnings[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: "model,latency (ms)\n" + "abc,1.5\n" * 1_200_000,
        lambda: "model," + ",".join(f"t{at} (ms)" for at in range(500)) + ("\nabc" + ",1" * 500) * 2500,
        lambda: (json.dumps({"metric": "t", "actual": 1}) + "\n") * 1_000_001,
    ],
    ids=["long", "wide", "json"],
)
def test_too_many_results_are_refused_before_any_is_built(make, monkeypatch):
    monkeypatch.setattr("rankwise.history.importers.record.Result", None)
    with pytest.raises(RankwiseError, match="limit of 1,000,000 results"):
        read_results(make().encode(), "r")


@pytest.mark.parametrize("line", ["{}a = 1", "[{}a]", "x = {{ {}a = 1 }}"])
@pytest.mark.parametrize("part", ["a.", '"a b" . ', "'a'."])
def test_a_deeply_dotted_key_is_refused(line, part):
    with pytest.raises(RankwiseError, match="line 2: a key passes the limit of 64 parts"):
        read_plan(write("suite.toml", "# \u00e9\n" + line.format(part * 100_000)))


def test_csv_holds_nothing_that_a_terminal_acts_on(cli):
    history.add(write("r.csv", 'model,latency (ms)\n"a\x1b[2J\x9b\rb",1\n'))
    for arguments in (("query", "SELECT model, [model] FROM results", "--csv"), ("export", "--format", "csv")):
        assert r"a\x1b[2J\x9b\rb" in cli("history", *arguments).stdout
