"""The metrics, and the rules and the dashboard in monitoring/, as Prometheus's own promtool sees them.

No test spells out a series. Each is read from the text that rankwise writes, so a renamed metric or label fails here.
"""

import json
import re
import subprocess
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from rankwise.capture import prometheus
from rankwise.capture.latency import CollectiveStatistics
from rankwise.live import metrics
from rankwise.live.follower import Follower
from rankwise.live.snapshot import take_snapshot
from tests.programs import program
from tests.step_logs import Fault, Run, simulate, write, write_rank

MONITORING = Path(__file__).parents[2] / "monitoring"
RULES = MONITORING / "alerts.yml"
DASHBOARD = json.loads((MONITORING / "grafana-dashboard.json").read_text())
ALERTS = {rule["alert"]: rule for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"] if "alert" in rule}

LATE_LOADER = Run(faults=(Fault("loader", 0.05, range(100, 400), [3]),))
AWKWARD = 'a "quoted"\\host\nname'
MINUTES = 30  # of scrapes, one a minute
ONE = [{"labels": "{}", "value": 1}]


def promtool(*arguments, text=None):
    command = [program("promtool"), *map(str, arguments)]
    result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stdout + result.stderr


def snapshot_of(folder):
    follower = Follower(folder)
    follower.catch_up()
    return take_snapshot(follower, follower.found([]))


def running(run, folder, idle_s=0, silent=()):
    """The snapshot of a job whose last step was `idle_s` ago. The `silent` ranks have not been heard from since."""
    records = simulate(run)
    records["end_ns"] -= idle_s * 10**9
    for rank in range(run.ranks):
        status = {} if rank in silent else {"time_ns": time.time_ns(), "idle_s": idle_s}
        write_rank(folder, rank, records[:, rank], run.ranks, ended=False, **status)
    return snapshot_of(folder)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    return {
        "healthy": running(Run(), folder("healthy")),
        "late": running(LATE_LOADER, folder("late")),
        "slow": running(Run(faults=(Fault("forward", 0.05, range(100, 400)),)), folder("slow")),
        "hung": running(Run(), folder("hung"), idle_s=100, silent=[2, 3]),
        "starting": snapshot_of(folder("starting")),
    }


def job_file(snapshot, minute, steps=None, run="run", **changes):
    """The file as the watcher writes it at this minute. By default the job has been taking steps all along."""
    records = [400 + 600 * minute if steps is None else steps] * snapshot.world_size
    snapshot = replace(snapshot, saved_s=60 * minute, recent=replace(snapshot.recent, records=records), **changes)
    return metrics.exposition(snapshot, run)


def rank_file(minute, waiting_s=0.0, group="0"):
    """One rank's file from the recorder, with a hundred calls of 2 ms in each minute."""
    calls = 100 * (minute + 1)
    statistics = CollectiveStatistics(
        kind="all_reduce",
        group=group,
        group_size=4,
        size_bytes=2_000_000,
        clock="host",
        count=calls,
        total_us=2000.0 * calls,
        p50_us=2000.0,
        p99_us=3000.0,
        max_us=4000.0,
        algorithm_gb_per_s=1.0,
        bus_gb_per_s=1.5,
    )
    return prometheus.exposition(0, [statistics], 0, waiting_s)


def scraped(*files):
    """promtool's input series. Each of the `files` is on a host of its own, and gives its text for a minute."""
    values = defaultdict(lambda: ["stale"] * (MINUTES + 1))
    for host, file in enumerate(files):
        for minute in range(MINUTES + 1):
            for series, value in re.findall(r"^(\w+\{.*)\} (\S+)$", file(minute), re.MULTILINE):
                values[f'{series},job="node",instance="node{host}:9100"}}'][minute] = value
    return [{"series": series, "values": " ".join(row)} for series, row in values.items()]


def run_unit_test(folder, files, rule_files=(), **checks):
    path = folder / "test.yml"
    test = {"interval": "1m", "input_series": scraped(*files), **checks}
    path.write_text(yaml.safe_dump({"rule_files": list(map(str, rule_files)), "tests": [test]}))
    promtool("test", "rules", path)


@pytest.fixture
def assert_fires(tmp_path):
    """Checks that only the expected alerts fire at any time. Each is named with the first and last minute of that."""

    def check(*files, **expected):
        checks = [
            {
                "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
                "eval_time": f"{minute}m",
                "exp_samples": [
                    {"labels": f'{{alertname="Rankwise{name}"}}', "value": 1}
                    for name, (first, last) in expected.items()
                    if first <= minute <= last
                ],
            }
            for minute in range(MINUTES + 1)
        ]
        run_unit_test(tmp_path, files, [RULES], promql_expr_test=checks)

    return check


def test_the_command_writes_valid_metrics_whatever_the_names(tmp_path, cli):
    write(LATE_LOADER, tmp_path / AWKWARD, header={"host": AWKWARD})
    cli("watch", tmp_path / AWKWARD, "--prometheus", tmp_path)
    (path,) = tmp_path.glob("*.prom")
    text = path.read_text()
    promtool("check", "metrics", text=text)
    escaped = r'"a \"quoted\"\\host\nname"'
    assert f'rankwise_steps_total{{run={escaped},rank="3",host={escaped}}} 400\n' in text
    assert f"rankwise_job_running{{run={escaped}}} 0\n" in text


def test_two_jobs_share_a_collectors_folder(tmp_path, cli):
    for name in ("a", "b"):
        write(Run(), tmp_path / name)
        cli("watch", tmp_path / name, "--prometheus", tmp_path)
    assert 'rankwise_job_running{run="a"}' in (tmp_path / "rankwise_job_a.prom").read_text()
    assert 'rankwise_job_running{run="b"}' in (tmp_path / "rankwise_job_b.prom").read_text()


@pytest.mark.parametrize("job", ["healthy", "late", "hung", "starting"])
def test_the_metrics_of_a_running_job_are_valid(jobs, job):
    promtool("check", "metrics", text=metrics.exposition(jobs[job], "run"))


def test_the_metrics_of_ranks_with_no_step_yet_are_valid(tmp_path):
    records = simulate(Run(steps=1))
    for rank in range(4):
        path = write_rank(tmp_path, rank, records[:, rank], 4)
        path.write_bytes(path.read_bytes().partition(b"\0")[0].ljust(8192, b"\0"))  # only the header
    text = metrics.exposition(snapshot_of(tmp_path), "run")
    promtool("check", "metrics", text=text)
    assert 'rankwise_steps_total{run="run",rank="3",host="node1"} 0\n' in text
    assert "rankwise_step_seconds" not in text


def test_the_collective_metrics_are_valid():
    promtool("check", "metrics", text=rank_file(0, group=AWKWARD))
    promtool("check", "metrics", text=prometheus.exposition(0, [], 0, None))


def test_the_rules_are_valid():
    promtool("check", "rules", RULES)


def test_a_healthy_job_fires_nothing(jobs, assert_fires):
    assert_fires(lambda minute: job_file(jobs["healthy"], minute), rank_file)


def test_a_late_rank_fires_until_it_recovers(jobs, assert_fires):
    assert_fires(
        lambda minute: job_file(jobs["late" if minute <= 20 else "healthy"], minute),
        AlertOpen=(0, 20),
        StepsSlow=(15, 20),
        RankLate=(15, 20),
    )


def test_a_brief_slowdown_fires_only_the_watchers_own_alert(jobs, assert_fires):
    assert_fires(lambda minute: job_file(jobs["late" if 5 <= minute <= 15 else "healthy"], minute), AlertOpen=(5, 15))


def test_a_slowdown_of_all_ranks_blames_none(jobs, assert_fires):
    assert_fires(lambda minute: job_file(jobs["slow"], minute), AlertOpen=(0, MINUTES), StepsSlow=(15, MINUTES))


def test_a_hang_fires_until_the_job_is_restarted(jobs, assert_fires):
    def file(minute):
        if 5 <= minute <= 22:
            return job_file(jobs["hung"], minute, steps=3400)
        return job_file(jobs["healthy"], minute, steps=None if minute < 5 else 10 * (minute - 23))

    assert_fires(file, AlertOpen=(5, 22), HeartbeatStale=(6, 22), NoStep=(20, 22))


def test_a_count_that_stays_below_its_peak_after_a_restart_is_progress(jobs, assert_fires):
    assert_fires(lambda minute: job_file(jobs["healthy"], minute, steps=None if minute < 5 else max(minute - 10, 0)))


def test_a_job_that_never_takes_a_step_fires(jobs, assert_fires):
    assert_fires(lambda minute: job_file(jobs["starting"], minute, steps=0), NoStep=(10, MINUTES))


@pytest.mark.parametrize("job", ["late", "hung"])
def test_the_file_of_a_job_that_is_over_fires_nothing(jobs, assert_fires, job):
    assert_fires(lambda _: job_file(jobs[job], 0, is_final=True))


def test_a_watcher_that_stops_is_not_taken_for_a_job_that_stops(jobs, assert_fires):
    assert_fires(lambda minute: job_file(jobs["late"], min(minute, 5)), AlertOpen=(0, 7), WatcherStopped=(11, MINUTES))


def test_the_file_that_is_left_when_another_host_takes_over_is_ignored(jobs, assert_fires):
    assert_fires(
        lambda minute: job_file(jobs["late"], min(minute, 5)),
        lambda minute: job_file(jobs["healthy"], minute, is_final=minute > 20) if minute > 5 else "",
        AlertOpen=(0, 5),
    )


def test_one_run_does_not_hide_another(jobs, assert_fires):
    assert_fires(
        lambda minute: job_file(jobs["healthy"], minute, run="other"),
        lambda minute: job_file(jobs["healthy"], minute, steps=400),
        lambda _: job_file(jobs["healthy"], 0, run="killed"),
        NoStep=(10, MINUTES),
        WatcherStopped=(6, MINUTES),
    )


def test_an_old_collective_fires_until_its_job_is_killed(assert_fires):
    assert_fires(lambda minute: rank_file(0, waiting_s=60.0 * min(minute, 15)), CollectiveStuck=(6, 17))


def test_each_alert_fires_once_and_says_where(jobs, tmp_path):
    def late(minute):
        # Round figures, so that the text does not depend on the simulation's noise.
        figures = {"median_us": 150_000, "usual_us": 100_000, "lateness_us": [0, 0, 0, 45_000]}
        return job_file(replace(jobs["late"], recent=replace(jobs["late"].recent, **figures)), minute, run="a")

    def hung(minute):
        recent = replace(jobs["hung"].recent, heartbeat_age_s=[1, 1, 100, 100])
        return job_file(replace(jobs["hung"], recent=recent), minute, steps=400, run="b")

    files = [
        late,
        late,  # two hosts that export one shared folder
        hung,
        lambda _: job_file(jobs["healthy"], 0, run="c"),
        lambda minute: rank_file(0, waiting_s=60.0 * minute),
    ]
    warning, critical = {"severity": "warning"}, {"severity": "critical"}
    expected = {
        "RankwiseAlertOpen": {
            "Run a has an open straggler alert.": warning | {"run": "a", "kind": "straggler"},
            "Run b has an open no_progress alert.": critical | {"run": "b", "kind": "no_progress"},
        },
        "RankwiseNoStep": {"Run b has taken no step for at least 10 minutes.": critical | {"run": "b"}},
        "RankwiseHeartbeatStale": {
            "A rank of run b on node1 has been silent for 1m 40s.": critical | {"run": "b", "host": "node1"}
        },
        "RankwiseStepsSlow": {"Steps of run a take 1.5 times as long as usual.": warning | {"run": "a"}},
        "RankwiseRankLate": {
            "Rank 3 of run a on node1 is late by 30% of a step.": warning | {"run": "a", "rank": "3", "host": "node1"}
        },
        "RankwiseWatcherStopped": {"The metrics of run c have not been updated for 20m 0s.": warning | {"run": "c"}},
        "RankwiseCollectiveStuck": {
            "A collective on node4:9100 has been open for 20m 0s.": critical | {"instance": "node4:9100"}
        },
    }
    checks = [
        {
            "alertname": name,
            "eval_time": "20m",
            "exp_alerts": [
                {"exp_labels": labels, "exp_annotations": rule["annotations"] | {"summary": summary}}
                for summary, labels in expected[name].items()
            ],
        }
        for name, rule in ALERTS.items()
    ]
    run_unit_test(tmp_path, files, [RULES], alert_rule_test=checks)


def queries():
    """The dashboard's expressions as Grafana would send them, by panel and legend."""
    variables = {"$run": "run", "$instance": ".*", "$__rate_interval": "4m"}
    return {
        (panel["title"], target["legendFormat"]): re.sub(r"\$\w+", lambda match: variables[match[0]], target["expr"])
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", ())
    }


def assert_hold(folder, files, conditions):
    """Each condition is an expression that must give some series. The dashboard must not need the rules."""
    checks = [{"expr": f"group({condition})", "eval_time": "20m", "exp_samples": ONE} for condition in conditions]
    run_unit_test(folder, files, promql_expr_test=checks)


def test_every_query_of_the_dashboard_has_data_with_the_labels_that_it_shows(jobs, tmp_path):
    labelled = [(query, re.findall(r"\{\{(\w+)\}\}", legend)) for (_, legend), query in queries().items()]
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            labelled.append((metric, [label]))
    # vector(1) has no labels, so it takes away the series that lack this one.
    conditions = [
        f"({query})" + "".join(f" unless on ({label}) vector(1)" for label in labels) for query, labels in labelled
    ]
    assert_hold(tmp_path, [lambda minute: job_file(jobs["late"], minute), rank_file], conditions)


def test_the_dashboard_shows_the_planted_fault_among_other_runs_and_old_files(jobs, tmp_path):
    many = running(Run(ranks=16, faults=LATE_LOADER.faults), tmp_path / "many")
    files = [
        lambda _: job_file(jobs["hung"], 0, steps=10**6),
        lambda minute: job_file(many, minute),
        lambda minute: job_file(many, minute),
        lambda minute: job_file(jobs["hung"], minute, run="other"),
        rank_file,
    ]
    query = queries()
    latest = query["The ten latest ranks", "Rank {{rank}} on {{host}}"]
    conditions = [
        f"{query['Steps', 'Steps']} == 12400",
        f"{query['Alerts open now', 'Alerts']} == 1",
        f"{query['Step time', 'Median']} > 0.145 < 0.16",
        f"{query['Step time', 'Usual']} > 0.095 < 0.11",
        f"sum({query['Phases of a step', '{{phase}}']}) > 0.145 < 0.16",
        f"count({latest}) == 10",
        f'topk(1, {latest}) > 0.045 < 0.055 and on (rank) label_replace(vector(1), "rank", "3", "", "")',
        f"{query['Heartbeat age', 'Oldest']} < 60",
        f"{query['Mean latency', '{{kind}}']} > 0.00199 < 0.00201",
    ]
    assert_hold(tmp_path, files, conditions)
