"""Exports and reports as files: read-only, damaged, remote, and with the job's environment in them."""

import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import fsspec
import pytest

import rankwise
from tests.handmade import verdicts
from tests.simulator import Fault, Job
from tests.simulator.nsight import SECRET, TABLES, write_exports

JOB = Job(dp=2, layers=2, faults=(Fault("data_loading", 10_000, (1,)),))
EXPORTS = 'tail -c +7 "$7" > "$6"'
LATE_LOADER = [("straggler", (1,), "data_loading")]


@pytest.fixture
def export(tmp_path):
    return write_exports(JOB, tmp_path / "job?#%20") / "node0.sqlite"


def edit(path, script):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def as_report(export, folder):
    """Something that is no SQLite file, and that EXPORTS turns into one."""
    report = folder / "run.nsys-rep"
    report.write_bytes(b"NVIDIA" + export.read_bytes())
    return report


def stand_in_for_nsys(folder, monkeypatch, body):
    """A program that takes `nsys export`'s arguments, and notes each time that it is run."""
    program = folder / "bin" / "nsys"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\necho "$@" >> "{folder}/runs"\n{body}\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    return folder / "runs"


def test_an_export_is_left_as_it_was(export):
    before = export.read_bytes()
    assert verdicts(rankwise.analyze(export.parent)) == LATE_LOADER
    assert export.read_bytes() == before
    assert list(export.parent.iterdir()) == [export]
    with pytest.raises(rankwise.RankwiseError, match="is one of the traces"):
        rankwise.analyze(export).write_html(export)


def test_every_command_reads_a_report_and_none_repeats_its_environment(
    export, tmp_path, monkeypatch, cli, cache_folder
):
    report = as_report(export, tmp_path)
    runs = stand_in_for_nsys(tmp_path, monkeypatch, EXPORTS)
    out = tmp_path / "out"
    commands = [
        ("analyze", report, "--json", "--html", out / "page.html", "--export", out / "tables", "--format", "csv"),
        ("ops", report, "--rank", 1, "--verbose"),
        ("timeline", report, "-o", out / "timeline.json"),
        ("what-if", report, "--like-peers", 1),
        ("diff", report, report),
    ]
    for command in commands:
        done = cli(*command)
        assert done.returncode == 0, done.stderr
        assert SECRET not in done.stdout + done.stderr
    assert SECRET.encode() in report.read_bytes()
    written = [path for folder in (out, cache_folder) for path in folder.rglob("*") if path.is_file()]
    assert {".html", ".csv", ".json", ".nsight", ".summary"} <= {path.suffix for path in written}
    assert not [path for path in written if SECRET.encode() in path.read_bytes()]
    (only_run,) = runs.read_text().splitlines()
    assert only_run.startswith("export --type sqlite --include-blobs=true --output ")


def test_a_changed_report_takes_the_place_of_its_old_copy(export, tmp_path, monkeypatch, cache_folder):
    stand_in_for_nsys(tmp_path, monkeypatch, EXPORTS)
    report = as_report(export, tmp_path)
    assert verdicts(rankwise.analyze(report)) == LATE_LOADER
    as_report(write_exports(Job(dp=2, layers=2), tmp_path / "healthy") / "node0.sqlite", tmp_path)
    assert verdicts(rankwise.analyze(report)) == []
    assert len(list(cache_folder.glob("*.nsight"))) == 1


def test_without_nsys_a_report_gets_the_command_unless_its_export_is_beside_it(export, monkeypatch):
    monkeypatch.setenv("PATH", "")
    report = export.with_suffix(".nsys-rep")
    report.write_bytes(b"NVIDIA Tegra Profiler Report")
    assert not [
        warning for warning in rankwise.analyze(export.parent).warnings if "nsys" in warning and "PATH" in warning
    ]
    export.unlink()
    with pytest.raises(rankwise.RankwiseError, match=r"run `nsys export --type sqlite --include-blobs=true .*-rep'`"):
        rankwise.analyze(export.parent)


def test_an_export_of_an_earlier_recording_does_not_stand_in_for_its_report(export, tmp_path, monkeypatch):
    earlier = write_exports(Job(dp=2, layers=2), tmp_path / "again") / "node0.sqlite"
    as_report(export, earlier.parent).rename(earlier.with_suffix(".nsys-rep"))
    os.utime(earlier, (1e9, 1e9))
    with monkeypatch.context() as without_nsys:
        without_nsys.setenv("PATH", "")
        with pytest.raises(rankwise.RankwiseError, match=r"older than its report.*--force-overwrite=true"):
            rankwise.analyze(earlier.parent)
    stand_in_for_nsys(tmp_path, monkeypatch, EXPORTS)
    result = rankwise.analyze(earlier.parent)
    assert verdicts(result) == LATE_LOADER
    assert any("node0.sqlite is older than its report" in warning for warning in result.warnings)
    assert verdicts(rankwise.analyze(earlier)) == []


def test_a_report_that_nsys_refuses_gets_its_reason(tmp_path, monkeypatch):
    stand_in_for_nsys(tmp_path, monkeypatch, "echo 'Report was created in a newer version' >&2; exit 1")
    (tmp_path / "run.nsys-rep").write_bytes(b"NVIDIA")
    with pytest.raises(rankwise.RankwiseError, match=r"could not export it \(Report was created in a newer version\)"):
        rankwise.analyze(tmp_path / "run.nsys-rep")


@pytest.mark.skipif(not shutil.which("nsys"), reason="needs Nsight Systems")
def test_a_real_report_is_exported(tmp_path, cache_folder):
    pytest.importorskip("nvtx")
    code = "import nvtx, time\nfor _ in range(4):\n    with nvtx.annotate('turn'): time.sleep(0.01)"
    command = ["nsys", "profile", "--trace=nvtx", "--sample=none", "-o", tmp_path / "run", sys.executable, "-c", code]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"HF_TOKEN": SECRET})
    assert rankwise.analyze(tmp_path, step_marker="turn").steps == 4
    assert not [path for path in cache_folder.iterdir() if SECRET.encode() in path.read_bytes()]


def test_an_export_at_a_url_is_read(export):
    store = fsspec.filesystem("memory")
    store.pipe("/exports/node0.sqlite", export.read_bytes())
    assert verdicts(rankwise.analyze("memory://exports", workers=1)) == LATE_LOADER
    store.rm("/exports", recursive=True)


def test_an_export_is_known_by_its_content_under_any_name(export):
    assert verdicts(rankwise.analyze(export.rename(export.with_name("profile.db")))) == LATE_LOADER


def test_another_programs_database_is_passed_over_unless_it_is_named(export):
    other = export.with_name("mlflow.sqlite")
    edit(other, "CREATE TABLE runs (id)")
    assert not [warning for warning in rankwise.analyze(export.parent).warnings if "mlflow" in warning]
    with pytest.raises(rankwise.RankwiseError, match="an SQLite file, but no export of Nsight Systems"):
        rankwise.analyze(other)


@pytest.mark.parametrize(
    ("table", "lost"),
    [
        ("NVTX_EVENTS", "no NVTX ranges, so no steps or operators"),
        ("NVTX_PAYLOAD_SCHEMA_ENTRIES", "no NCCL payloads"),
        ("CUPTI_ACTIVITY_KIND_RUNTIME", "no CUDA calls"),
        ("CUPTI_ACTIVITY_KIND_KERNEL", "no kernels"),
        ("META_DATA_CAPTURE", "No export gives the job's size"),
        ("TARGET_INFO_SESSION_START_TIME", "no shapes"),
        ("TARGET_INFO_SYSTEM_ENV", "no shapes"),
    ],
)
def test_a_missing_table_is_normal_and_what_is_lost_is_said(export, table, lost):
    edit(export, f"DROP TABLE {table}")
    result = rankwise.analyze(export)
    assert result.world_size == 2
    assert any(lost in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "damaged or cut short .*export it again"),
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_text("<html>Sign in</html>"), "it is no SQLite file"),
        (lambda path: edit(path, "ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP COLUMN end"), "has no column end"),
    ],
)
def test_a_damaged_export_gets_a_clear_message(export, damage, reason):
    damage(export)
    with pytest.raises(rankwise.RankwiseError, match=reason):
        rankwise.analyze(export.parent)


def test_a_view_in_place_of_a_table_is_never_run(export):
    endless = (
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i AS start, i AS end, 1 AS globalPid"
    )
    edit(export, f"CREATE VIEW CUPTI_ACTIVITY_KIND_MEMSET AS {endless} FROM n")
    assert verdicts(rankwise.analyze(export)) == LATE_LOADER


@pytest.mark.parametrize("seed", range(20))
def test_values_of_any_type_give_a_result_or_an_error_of_ours(export, seed):
    draw = random.Random(seed)
    values = ["NULL", "'text'", "x'ff00'", "-1", "1.5", "1e300", str(2**63 - 1), str(-(2**63)), "CAST(x'ff' AS TEXT)"]
    with closing(sqlite3.connect(export)) as database, database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master")]
        for table in draw.choices(tables, k=12):
            column = draw.choice(TABLES[table].split(", ")[table == "StringIds" :])
            database.execute(
                f"UPDATE {table} SET {column} = {draw.choice(values)} WHERE rowid % 9 = {draw.randrange(9)}"
            )
    with suppress(rankwise.RankwiseError):
        assert rankwise.analyze(export).verdict
        assert rankwise.ops(export, rank=None).schema == 1
