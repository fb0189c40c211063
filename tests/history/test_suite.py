import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from rankwise import RankwiseError
from rankwise.history.suite.plan import read_plan
from tests.histories import commit, git, rows, write
from tests.programs import program, wait_until

ROOT = Path(__file__).parents[2]
SCRIPT = """
import os, pathlib, subprocess, sys, time
model, output = sys.argv[1:]
first = not pathlib.Path(model).exists()
pathlib.Path(model).touch()
if model == "hang":
    stubborn = "import os, signal, time; signal.signal(15, signal.SIG_IGN); os.fork() and os._exit(0); "
    stubborn += "print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(99)"
    subprocess.run([sys.executable, "-c", stubborn], start_new_session=True)
    time.sleep(99)
if model == "down" or (model == "blip" and first):
    sys.exit("torch.distributed.DistNetworkError: The server socket has failed to listen. EADDRINUSE")
if model == "bug":
    raise TypeError("a bug")
if model != "silent":
    pathlib.Path(output).write_text("metric,value\\nlatency_ms,2\\n")
"""


def suite(models, top="", matrix=""):
    write("bench.py", SCRIPT)
    command = 'command = "{python} bench.py {model} {output}"'
    return write("suite.toml", f'{top}\n[matrix]\nmodel = {models}\n{matrix}\n[[benchmark]]\nname = "b"\n{command}\n')


def orphan_is_gone():
    try:
        return psutil.Process(int(Path("pid").read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_only_transient_failures_are_retried_and_every_attempt_is_recorded(cli):
    name = suite(["fine; $(x)", "blip", "down", "bug", "silent"], "retries = 2", "ranks = [1, 100000]")
    done = cli("history", "run", name, "--json")
    jobs = json.loads(done.stdout)["jobs"]
    assert (done.returncode, {each["status"] for each in jobs[1::2]}) == (1, {"unfit"})
    assert [(each["status"], each["attempts"]) for each in jobs[::2]] == [
        ("ok", 1),
        ("ok", 2),
        ("failed", 3),
        ("failed", 1),
        ("failed", 1),
    ]
    assert rows(
        "SELECT model, count(*), count(value) FROM results WHERE metric = 'wall_time' GROUP BY 1 ORDER BY 1"
    ) == [("blip", 2, 1), ("bug", 1, 0), ("down", 3, 0), ("fine; $(x)", 1, 1), ("silent", 1, 0)]
    assert rows("SELECT model, params FROM results WHERE value = 2 ORDER BY 1") == [
        ("blip", "ranks=1"),
        ("fine; $(x)", "ranks=1"),
    ]


def test_a_timeout_ends_even_an_orphan_and_fail_fast_records_the_rest(cli):
    assert cli("history", "run", suite(["hang", "fine"], "timeout_s = 4"), "--fail-fast").returncode == 1
    assert orphan_is_gone()
    assert rows("SELECT model, status, text FROM results ORDER BY 1") == [
        ("fine", "skipped", "the suite stopped at b-hang"),
        ("hang", "failed", "timeout after 4 s"),
    ]


def test_a_cancelled_run_leaves_a_record_and_no_process():
    run = subprocess.Popen([sys.executable, "-m", "rankwise", "history", "run", suite(["hang"])])
    wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
    run.send_signal(signal.SIGTERM)
    assert (run.wait(60), orphan_is_gone(), rows("SELECT text FROM results")) == (1, True, [("interrupted",)])


def test_the_matrix_for_github(cli):
    name = suite(["a", "b"], matrix='devices = ["cpu", "cuda"]\n[[exclude]]\nmodel = "b"\ndevice = "cpu"')
    include = json.loads(cli("history", "run", name, "--github-matrix").stdout)["include"]
    assert [(each["id"], each["device"]) for each in include] == [
        ("b-a-cpu", "cpu"),
        ("b-a-cuda", "cuda"),
        ("b-b-cuda", "cuda"),
    ]


@pytest.mark.parametrize(
    ("top", "matrix", "words"),
    [
        ("timeout = 3", "", "Did you mean timeout_s"),
        ("retries = 1000", "", "<= 10"),
        ("version = 2", "", "later rankwise"),
        ("", "ranks = [0]", "whole numbers"),
        ("", "[[exclude]]\ndtype = 'x'", "has no dtype"),
        ("", "\n".join(f"{name} = {[*range(100)]}" for name in "abcdef"), "limit of 10,000"),
        ("[", "", "line 1"),
        ("retries =\xa01", "", r"That line is 'retries =\\xa01'"),
        ("", "[[exclude]]\nmodel = 'A'", "no model 'A' to exclude, only a"),
    ],
    ids=range(9),
)
def test_mistakes_in_a_suite(top, matrix, words):
    with pytest.raises(RankwiseError, match=words):
        read_plan(suite(["a"], top, matrix))


def test_the_example_suite_benchmarks_real_ranks(cli):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = cli(
        "history", "run", ROOT / "examples/ci/suite.toml", "--only", "gloo-float32*", env=os.environ | {"PATH": path}
    )
    assert done.returncode == 0, done.stdout
    assert rows("SELECT count(*) FROM results WHERE model = 'all_reduce' AND metric = 'latency' AND value > 0") == [
        (2,)
    ]


def test_the_workflow_and_the_action_pass_actionlint():
    git("init")
    for source, folder in (("examples/ci/benchmarks.yml", ".github/workflows"), ("action.yml", "tools/rankwise")):
        Path(folder).mkdir(parents=True)
        shutil.copy(ROOT / source, folder)
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    scripts = [write(f"step{at}.sh", each["run"]) for at, each in enumerate(steps) if "run" in each]
    for command in ([program("actionlint")], [program("shellcheck"), "--shell=bash", *scripts]):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_actions_steps_record_and_judge_a_pull_request(tmp_path):
    Path("rankwise").symlink_to(sys.prefix)
    steps = {each["name"]: each for each in yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]}
    settings = dict.fromkeys(steps["Record"]["env"], "") | {"RESULTS": "my results.csv\n", "PRIVATE": "false"}
    settings |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "summary"}

    def step(name, **more):
        return subprocess.run(
            ["bash", "-eo", "pipefail", "-c", steps[name]["run"]], env=os.environ | settings | more
        ).returncode

    git("init", "-b", "main")
    for accuracy in ("pass", "fail_accuracy"):
        commit(accuracy)
        write("my results.csv", f"model,accuracy\nm,{accuracy}\n")
        assert step("Record") == 0
    git("update-ref", "refs/remotes/origin/main", "HEAD~1")
    assert (step("Judge", GITHUB_BASE_REF="main"), step("Judge")) == (1, 1)
    assert all(words in Path("summary").read_text() for words in ("1 new failure", "1 open regression"))
