"""Real jobs on gloo under `rankwise watch`. Each runs until the test has seen enough."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rankwise
from tests.programs import free_ports, wait_until
from tests.ranks import LOOPBACK
from tests.step_logs import Fault, Run, write

# A file in the working directory switches each fault on.
TRAIN = """
import contextlib, os, sys, time, torch, torch.distributed as dist
from pathlib import Path

dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")

class Data(torch.utils.data.Dataset):
    def __len__(self): return 4000
    def __getitem__(self, step):
        if rank == 1 and step >= 40 and Path("slow").exists(): time.sleep(0.06)
        return torch.ones(4)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimiser, done = torch.optim.SGD(model.parameters()), torch.zeros(1)
from_code = sys.argv[1:] == ["from code"]
if from_code: import rankwise
with rankwise.watch("run", on_alert="cat >> sent") if from_code else contextlib.nullcontext() as watch:
    for step, batch in enumerate(torch.utils.data.DataLoader(Data())):
        time.sleep(0.05)
        while rank == 1 and step == 25 and Path("hang").exists(): time.sleep(0.1)  # stuck here
        if rank == 1 and attempt == "0" and Path("crash").exists(): os._exit(1)
        model(batch).sum().backward()
        dist.all_reduce(done.fill_(Path("stop").exists()))
        optimiser.step()
        if watch: watch.step()
        if done: break
"""
WATCH = [sys.executable, "-m", "rankwise", "watch"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    Path("train.py").write_text(TRAIN)
    return tmp_path / "run"


def torchrun(python, *options):
    return [python, "-m", "torch.distributed.run", *(options or ["--standalone", "--nproc-per-node=2"]), "train.py"]


@contextmanager
def running(*command, **options):
    process = subprocess.Popen(list(map(str, command)), text=True, **({"stdout": subprocess.PIPE} | options))
    try:
        yield process
    finally:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
        process.kill()
        process.communicate()


def finished(process):
    Path("stop").touch()
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return output


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()] if Path(path).exists() else []


def alerts(kind):
    return [alert for alert in lines("run/alerts.jsonl") if alert["kind"] == kind]


def snapshot():
    return next(iter(lines("run/watch.json")), {"steps": 0, "run": {"restarts": 0, "profiles": []}})


def assert_names_the_loader(alert):
    assert (alert["kind"], alert["ranks"], alert["cause"]) == ("straggler", [1], "data_loading")
    assert alert["step"] == pytest.approx(40, abs=3)
    assert alert["gain_us"] == pytest.approx(60_000, rel=0.25)


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_a_slowdown_is_profiled_explained_sent_once_and_closed(run, job_python, cli, browser):
    Path("slow").touch()
    options = ["-o", run, "--on-alert", "cat >> sent", "--prometheus", "metrics", "--json", "--"]
    with running(*WATCH, *options, *torchrun(job_python)) as job:
        wait_until((run / "steps").exists)
        with running(*WATCH, run, "--json") as follower:
            wait_until(lambda: any(alert["profile"] for alert in alerts("straggler")), 120)
            assert rankwise.analyze(run).run.state == "running"
            Path("slow").unlink()
            wait_until(lambda: alerts("straggler")[0]["status"] == "closed")
            result = json.loads(finished(job))
            followed = [json.loads(line) for line in finished(follower).splitlines()]

    (alert,) = alerts("straggler")
    assert_names_the_loader(alert)
    assert [sent["status"] for sent in lines("sent") if sent["id"] == alert["id"]] == ["open"]
    assert [seen["status"] for seen in followed if seen["id"] == alert["id"]] == ["open", "closed"]
    assert result["verdict"].startswith("Rank 1 held the job back from step ")
    assert result["findings"][0]["evidence"]
    assert (result["source"], result["replay_error"], result["run"]["state"]) == ("steps", None, "ended")

    families = text_string_to_metric_families(Path(f"metrics/rankwise_job_{run.name}.prom").read_text())
    steps = [sample.value for family in families for sample in family.samples if sample.name == "rankwise_steps_total"]
    assert steps == [result["steps"]] * 2

    # With no snapshot, the records and the saved diagnoses tell the same story.
    (run / "watch.json").unlink()
    again = json.loads(cli("analyze", run, "--json", "--html", "pages/run.html").stdout)
    assert again["run"]["alerts"] == result["run"]["alerts"]
    page = browser.new_page()
    page.goto(Path("pages/run.html").absolute().as_uri())
    page.locator("#alerts li", has_text="data loader").locator("a").click()
    assert page.locator("h1").text_content() == "Rank 1's data loader holds the job back"


def test_a_hang_is_placed_and_the_story_goes_on_through_a_restart(run, job_python, monkeypatch):
    # In a store that outlives the restart, a gloo rank may read its peer's old address and fail to connect.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    Path("hang").touch()
    launcher = torchrun(job_python, "--standalone", "--nproc-per-node=2", "--max-restarts=1")
    with running(*WATCH, "-o", run, "--stall-timeout", 4, "--profile-budget", 0, "--", *launcher) as job:
        wait_until(lambda: alerts("no_progress") and alerts("no_progress")[-1]["step"] == 25, 120)
        Path("crash").touch()
        Path("hang").unlink()
        wait_until(lambda: snapshot()["run"]["restarts"] and snapshot()["steps"] > 50, 120)
        output = finished(job)
    alert = next(alert for alert in alerts("no_progress") if alert["step"] == 25)
    assert (alert["ranks"], alert["status"]) == ([1], "closed")
    line = TRAIN.splitlines().index(next(line for line in TRAIN.splitlines() if "stuck here" in line)) + 1
    assert f"Rank 1 was at train.py:{line} in <module> and rank 0 was waiting at" in alert["summary"]
    assert "1 restart" in output
    assert not list(run.rglob("iteration_*"))


def watchers_of(process):
    return [child for child in psutil.Process(process.pid).children() if "rankwise.live.watcher" in child.cmdline()]


def test_two_hosts_share_one_watcher_and_the_other_takes_over_when_it_dies(run, job_python):
    (port,) = free_ports(1)

    def host(number):
        nodes = ["--nnodes=2", f"--node-rank={number}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        return running(*WATCH, "-o", run, "--on-alert", "cat >> sent", "--", *torchrun(job_python, *nodes))

    Path("slow").touch()
    with host(0) as first, host(1) as second:
        wait_until(lambda: lines("sent"), 120)
        holder = int((run / ".watcher").read_text().split()[1])
        assert holder in [watcher.pid for launch in (first, second) for watcher in watchers_of(launch)]
        os.kill(holder, signal.SIGKILL)
        Path("slow").unlink()
        wait_until(lambda: alerts("straggler")[0]["status"] == "closed")
        finished(first)
        finished(second)
    (alert,) = alerts("straggler")
    assert_names_the_loader(alert)
    assert [sent["id"] for sent in lines("sent")].count(alert["id"]) == 1
    assert snapshot()["is_final"]


def test_from_code_and_into_a_folder_that_holds_an_earlier_run(run):
    write(Run(faults=(Fault("gc", 0.1, range(100, 400), [0]),)), run)
    Path("slow").touch()
    with running(*torchrun(sys.executable), "from code") as job:
        wait_until(lambda: lines("sent"), 120)
        finished(job)
    assert_names_the_loader(lines("sent")[0])
    assert rankwise.analyze(run).run.restarts == 0
    assert rankwise.analyze(run / ".earlier/1").findings[0].cause == "gc"


def test_the_view_on_a_terminal_shows_text_as_text(run):
    late = Run(faults=(Fault("loader", 0.05, range(100, 400), [3]),))
    write(late, run, header={"host": "node\x1b[31m"})
    ours, theirs = pty.openpty()
    with running(*WATCH, run, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as follower:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while part := os.read(ours, 65536):
                shown += part
        assert follower.wait(60) == 0
    screen = shown.decode().rpartition("\x1b[H")[2]
    for words in ("Step 399, 150 ms a step, 4 ranks", "Phases:", "1 open alert", "Rank 3 holds the job back"):
        assert words in screen.replace("151 ms", "150 ms").replace("152 ms", "150 ms")
    assert screen.split("Mostly in")[1].split()[:2] == ["3", "node?[31m"]


def test_a_command_that_fails_is_reported_and_an_alert_is_never_part_of_its_text(run, cli):
    write(Run(faults=(Fault("loader", 0.05, range(100, 400), [3]),)), run, header={"host": "$(touch ran)"})
    result = cli("watch", run, "--on-alert", "cat > sent; exit 3")
    assert "ended with status 3" in result.stderr
    assert lines("sent")[0]["hosts"] == ["$(touch ran)"]
    assert not Path("ran").exists()
    assert cli("watch", run, "--on-alert", "touch again").returncode == 0
    assert not Path("again").exists()


@pytest.mark.parametrize(
    ("arguments", "words", "status"),
    [
        (["train.py"], "Put python or torchrun before it", 2),
        (["-o", "run", "--profile-budget", "0.5", "--", "true"], "Write it with the % sign", 2),
        (["-o", "run", "--stall-timeout", "0", "--", "true"], "must be 3 s or more", 2),
        (["-o", "run", "--", "true"], "Nothing was watched here", 0),
        (["-o", "run", "--", "sh", "-c", "exit 7"], "", 7),
        (["nowhere"], "does not exist. Start the job with", 2),
    ],
)
def test_mistakes_are_explained(run, cli, arguments, words, status):
    result = cli("watch", *arguments)
    assert words in result.stderr
    assert result.returncode == status
