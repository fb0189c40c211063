import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import free_ports, wait_until
from tests.ranks import LOOPBACK
from tests.recorded import log_lines, step_numbers, trace

TRAIN = """
import os, sys, time, torch, torch.distributed as dist

class Data(torch.utils.data.Dataset):
    augment = torch.nn.Linear(4, 4).requires_grad_(False)
    def __len__(self): return int(os.environ.get("STEPS", 9))
    def __getitem__(self, _): return self.augment(torch.ones(4))

def train(rank, address=None):
    dist.init_process_group("gloo", address, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimiser = torch.optim.SGD(model.parameters())
    for step, batch in enumerate(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")):
        time.sleep(0.01 + 0.08 * rank * (step >= int(os.environ.get("LATE_FROM", 0))))
        model(batch).sum().backward()
        optimiser.step()
    dist.destroy_process_group()

if __name__ == "__main__":
    if sys.argv[1:2] in (["spawn"], ["fork"]):
        torch.multiprocessing.start_processes(train, (sys.argv[2],), 2, start_method=sys.argv[1])
    else:
        train(int(os.environ.get("RANK") or os.environ["SLURM_PROCID"]), *sys.argv[1:])
"""
RECORD = [sys.executable, "-m", "rankwise", "record"]
WINDOW = ["--skip", "2", "--steps", "6"]


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    Path("train.py").write_text(TRAIN)
    return tmp_path / "out"


def without_greetings(output):
    """In some releases of torch, gloo prints these for the job."""
    return re.sub(r"(?s)^.*connected peer ranks is : \d+", "", output).strip()


def assert_recorded(out):
    files = sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())
    logs = [f"collectives/rank{rank}_collectives.jsonl.gz" for rank in (0, 1)]
    assert files == logs + [f"iteration_2/rank{rank}_trace.json.gz" for rank in (0, 1)]
    for rank in (0, 1):
        loaded = trace(out, rank)
        assert (loaded["distributedInfo"]["rank"], step_numbers(loaded)) == (rank, [2, 3, 4, 5, 6, 7])
        assert log_lines(out, rank, "state")[-1]["closed"]


@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "fork"])
def test_an_unmodified_script_is_recorded_and_analysed(cli, script, job_python, launcher):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", *free_ports(1), "train.py"]
    job = torchrun if launcher == "torchrun" else ["train.py", launcher, f"file://{script}.rendezvous"]
    result = cli("record", "-o", "out", *WINDOW, "--", job_python, *job)
    assert (result.returncode, "rankwise:" in result.stderr) == (0, False)
    assert without_greetings(result.stdout).startswith("Rank 1's")
    assert_recorded(script)


def test_with_one_launch_for_each_task_none_analyses_half_a_job(script):
    command = [*RECORD, "-o", "out", *WINDOW, "--", sys.executable, "train.py", f"file://{script}.rendezvous"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    tasks = [subprocess.Popen(command, env=os.environ | {"SLURM_PROCID": rank}, **pipes) for rank in "01"]
    outputs = [task.communicate(timeout=120) for task in tasks]
    assert [(task.returncode, without_greetings(out)) for task, (out, _) in zip(tasks, outputs, strict=True)] == [
        (0, "")
    ] * 2
    assert ["rankwise analyze out" in errors for _, errors in outputs] == [True, False]
    assert_recorded(script)


def test_collectives_alone_name_the_late_rank_and_its_first_step(cli, script, job_python, monkeypatch):
    monkeypatch.setenv("STEPS", "60")
    monkeypatch.setenv("LATE_FROM", "35")
    job = [job_python, "train.py", "fork", f"file://{script}.rendezvous"]
    assert "Rank 1 holds" in cli("record", "-o", "out", "--collectives-only", "--prometheus", "prom", *job).stdout
    assert [path.name for path in script.iterdir()] == ["collectives"]
    assert sorted(path.name for path in Path("prom").iterdir()) == ["rankwise_rank0.prom", "rankwise_rank1.prom"]
    (finding,) = json.loads(cli("analyze", "out", "--json").stdout)["findings"]
    assert (finding["ranks"], finding["began"]["step"]) == ([1], pytest.approx(35, abs=2))
    assert finding["gain_us"] == pytest.approx(80_000, rel=0.3)
    assert "needs traces" in cli("ops", "out").stderr
    assert "Bus GB/s" in cli("analyze", "out", "--verbose").stdout


def test_the_exit_status_arguments_and_environment_pass_through(cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.own = 'ran'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import os, sys; print(own, sys.argv[1:], 'OPENBLAS_NUM_THREADS' in os.environ, input()); sys.exit(7)"
    result = cli("record", "-o", tmp_path, sys.executable, "-c", code, "--steps", "a b", "$HOME", input="typed")
    assert (result.returncode, result.stdout) == (7, "ran ['--steps', 'a b', '$HOME'] False typed\n")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, 3), (signal.SIGTERM, -15), (signal.SIGINT, -2)])
def test_signals_reach_the_job(tmp_path, number, status):
    code = "import os, signal, sys, time; signal.signal(signal.SIGUSR1, lambda *_: os._exit(3)); "
    code += "open(sys.argv[1], 'w'); time.sleep(100)"
    command = [*RECORD, "-o", tmp_path, "--", sys.executable, "-c", code, tmp_path / "up"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_until((tmp_path / "up").exists)
        process.send_signal(number)
        assert process.wait(30) == status


@pytest.mark.parametrize(
    ("arguments", "words", "status"),
    [
        ("record -- train.py", "python train.py", 2),
        ("record -o train.py/x -- true", "Cannot write", 2),
        ("record -o s3://bucket -- true", "Record to a folder", 2),
        ("record --collectives-only --shapes -- true", "runs no profiler", 2),
        ("record -- true", "Nothing was recorded", 0),
        ("request . --timeout 0.1", "--on-request", 2),
        ("record --step-function train:step -- true", "no process called train:step", 0),
    ],
)
def test_mistakes_are_explained(cli, script, arguments, words, status):
    result = cli(*arguments.split())
    assert (words in result.stderr, result.returncode) == (True, status)


def test_a_signal_to_the_whole_group_reaches_the_job_once(tmp_path):
    code = "import signal, sys, time; seen = []; signal.signal(signal.SIGTERM, lambda *_: seen.append(1)); "
    code += "time.sleep(0.3); open(sys.argv[1], 'w'); time.sleep(1.5); sys.exit(len(seen))"
    command = [*RECORD, "-o", tmp_path, "--", sys.executable, "-c", code, tmp_path / "up"]
    with subprocess.Popen(command, start_new_session=True) as process:
        wait_until((tmp_path / "up").exists)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(30) == 1


AWKWARD = """
import sys, time, torch, torch.distributed as dist, rankwise

def rank(number):
    dist.init_process_group("gloo", sys.argv[1], rank=number, world_size=2)
    model = torch.nn.Linear(2, 2)
    with rankwise.record_collectives() as recorder:
        for _ in range(9):
            dist.all_reduce(model(torch.ones(2)).detach())
            recorder.step()
    time.sleep(number)
    dist.all_reduce(torch.ones(1), async_op=True)  # still in flight when rank 0 exits

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, nprocs=2)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with torch.profiler.profile(with_stack=True) as own:
        model(torch.ones(2))
    assert "nn.Module: Linear_0" in [event.name for event in own.events()] or torch.__version__ < "2.12"
    for _ in range(20):
        model(torch.ones(2))
"""


def test_a_job_with_unfinished_work_its_own_marks_and_a_parent_that_evaluates(cli, script):
    Path("train.py").write_text(AWKWARD)
    result = cli("record", "-o", "out", *WINDOW, "--stacks", sys.executable, "train.py", f"file://{script}.rendezvous")
    assert (result.returncode, "2 ranks, 6 steps" in result.stdout) == (0, True), result.stderr
    assert_recorded(script)
    assert log_lines(script, 0)[8]["step"] == 9
