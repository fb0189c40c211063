import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from rankwise import RankwiseError, history
from rankwise.history.storage.files import StoreFiles
from rankwise.history.storage.store import Store
from tests.histories import commit, git, plant, rows, write

COUNT = "SELECT count(*), count(DISTINCT model) FROM results"


def result(number, value=1):
    return write(f"r{number}.csv", f"model,metric,value\nm{number},latency_ms,{value}\n")


def files():
    return {path: path.read_bytes() for path in Path(".rankwise").rglob("*") if path.is_file()}


def test_adding_twice_changes_nothing_even_renamed_or_compacted():
    history.add([result(0), result(1)], commit="a")
    for _ in range(2):
        before = files()
        assert (history.add(shutil.copy("r0.csv", "other.csv"), commit="a").added, files()) == (0, before)
        Store().compact()
    assert len(files()) == 1


def test_a_rerun_is_a_new_attempt_and_the_service_tells_the_run(monkeypatch):
    settings = {"SHA": "f" * 40, "REF_NAME": "7/merge", "HEAD_REF": "main", "RUN_ID": "12", "REPOSITORY": "o/r"}
    for attempt in ("1", "1", "2"):
        for name, value in (settings | {"RUN_ATTEMPT": attempt}).items():
            monkeypatch.setenv(f"GITHUB_{name}", value)
        history.add(result(0))
    history.add(result(0, value=2))
    assert rows("SELECT attempt, run_attempt, value FROM results ORDER BY 1") == [(1, 1, 1), (2, 2, 1), (3, 2, 2)]
    assert rows("SELECT DISTINCT commit, branch, run, repo FROM results") == [("f" * 40, "pull/main", "12", "o/r")]


def test_git_tells_the_commit_and_orders_results_that_come_late():
    git("init", "-b", "trunk")
    git("remote", "add", "origin", "https://user:password@example.com/o/r.git")
    commits = [commit(str(at)) for at in range(8)]
    history.add(result(0, 2))
    for at in (3, 6, 0, 5, 2, 4, 1):
        history.add(result(0, 1 + (at >= 4)), commit=commits[at][:10])
    assert rows("SELECT DISTINCT branch, repo, machine LIKE '%cores%' FROM results") == [("trunk", "o/r", True)]
    assert [(each.last_commit_before, each.commit) for each in history.check().regressions] == [tuple(commits[3:5])]


def work(store, first):
    for number in range(first, first + 6):
        history.add([result(number), "r0.csv"], store, commit="a")
        if number % 2:
            Store(store).compact()
        assert rows("SELECT count(*) FROM results WHERE model IN ('m0', 'm" + str(number) + "')", store) == [(2,)]


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_many_jobs_write_compact_and_read_at_once(kind, request, monkeypatch):
    store = "odd [name]'s a=b"
    if kind == "s3":
        store = "s3://traces/history"
        for name, value in request.getfixturevalue("s3")[1].items():
            monkeypatch.setenv(name, value)
    result(0)
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        pool.starmap(
            exec,
            [
                ("from tests.history.test_store import work; work(*own)", {"own": (store, 1 + 6 * each)})
                for each in range(4)
            ],
        )
        assert pool.apply(rows, (COUNT, store)) == [(25, 25)]


def killed_at(call, action):
    """Runs it in a child that dies just before its `call`th change to the disk."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    calls = iter(range(call))

    def fatal(function):
        return lambda *own: function(*own) if next(calls, None) is not None else os.kill(os.getpid(), signal.SIGKILL)

    try:
        os.fsync, Path.replace, StoreFiles.remove = fatal(os.fsync), fatal(Path.replace), fatal(StoreFiles.remove)
        action()
    finally:
        os._exit(0)


def test_a_writer_or_compaction_killed_at_any_step_loses_nothing():
    history.add([result(0), result(1)], commit="a")
    expected, kills = 2, 0
    for call in range(7):
        name = result(2 + call)
        kills += killed_at(call % 3, lambda name=name: history.add(name, commit="a"))
        assert rows(COUNT) in ([(expected,) * 2], [(expected + 1,) * 2])
        history.add(name, commit="a")
        expected += 1  # noqa: SIM113
        kills += killed_at(call, Store().compact)
        assert rows(COUNT) == [(expected,) * 2]
    assert (kills, Store().compact()[1], rows(COUNT)) == (14, 1, [(9, 9)])


def test_damage_and_a_later_version_are_named_and_nothing_is_removed():
    history.add([result(0), result(1)])
    victim = next(iter(files()))
    victim.write_bytes(victim.read_bytes()[:-20])
    for action in (history.check, Store().compact):
        with pytest.raises(RankwiseError, match=f"{victim.name} in the store .* is damaged"):
            action()
    assert len(files()) == 2
    victim.rename(victim.with_name("v2-new.parquet"))
    with pytest.raises(RankwiseError, match="later rankwise"):
        history.check()


def test_commands(cli):
    assert "no results" in cli("history", "check").stderr
    done = cli("history", "add", result(0), write("bad.csv", "model,metric,value\n=SUM(A1),ms,2\nb,ms,\n"), "missing")
    assert (done.returncode, "bad.csv, line 3" in done.stderr, "missing does not exist" in done.stderr) == (
        2,
        True,
        True,
    )
    assert "'=SUM(A1)" in cli("history", "export", "--format", "csv").stdout
    assert cli("history", "query", "SELECT sum(value) AS total FROM results", "--csv").stdout.split() == [
        "total",
        "3.0",
    ]
    for sql, words in (("COPY results TO 'x.csv'", "one SELECT"), ("SELECT nothing FROM results", "nothing")):
        with pytest.raises(RankwiseError, match=words):
            history.query(sql)


def test_private_results_and_host_names_stay_out_of_exports():
    plant({"open": [1]})
    plant({"secret": [1]}, private=True)
    plant({"regretted": [1]})
    plant({"regretted": [1]}, private=True)
    history.add(write("phone.json", '{"name": "secret", "metric": "ms", "actual": 1, "device": "Phone (private)"}'))
    history.add(write("box-7.csv", "metric,value,host\nms,failed on box-7.example.com,box-7\n"))
    for format in ("v3", "csv"):
        assert history.export("public", format=format) == 2
        assert [word for word in ("secret", "regretted", "box-7") if word in Path("public").read_text()] == []
        assert (history.export("all", format=format, private=True), "box-7" in Path("all").read_text()) == (5, True)


def test_only_the_same_run_or_a_note_hides_a_public_copy():
    history.add(result(0), commit="a")
    history.add(result(0), commit="b")
    history.add(result(0), commit="b", private=True)
    (batch, hidden), (_, other) = rows("SELECT batch, private FROM results ORDER BY commit")
    assert (hidden, other) == (False, True)
    write(f".rankwise/history/private/v1-{batch}.json", "{}")
    assert rows("SELECT DISTINCT private FROM results") == [(True,)]


def test_a_pack_that_is_replaced_while_it_is_open_is_read_again(monkeypatch):
    from s3fs.utils import FileExpired  # not at the top, where every spawned writer would import it

    history.add([result(0), result(1)], commit="a")
    Store().compact()
    faults, read = [FileExpired("pack", "tag")], pq.read_metadata

    def expiring(file):
        if faults:
            raise faults.pop()
        return read(file)

    monkeypatch.setattr(pq, "read_metadata", expiring)
    assert (rows(COUNT), faults) == ([(2, 2)], [])
