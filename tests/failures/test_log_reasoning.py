"""Logs in which no one line is the answer. Several are written after public reports whose cause was established."""

import pytest

import rankwise
from tests.failures.test_logs import EXAMPLES, LAUNCHER, OOM, PEER

TRACEBACK = ["Traceback (most recent call last):", '  File "/job/fit.py", line 3, in step', "    table[key]"]
CANCELLED = "slurmstepd: error: *** STEP 7001.0 ON n1 CANCELLED AT 2026-03-04T10:41:19 ***"
IB_ERROR = "n1:3:5 [0] net_ib.cc:839 NCCL WARN NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129"


@pytest.fixture
def read(tmp_path):
    def run(*lines):
        (tmp_path / "job.log").write_text("\n".join(lines))
        return rankwise.logs(tmp_path / "job.log")

    return run


def timeout(rank, seq=40, kind="ALLREDUCE", elements=4096, member=None):
    return (
        f"[rank{rank}]:[E304 10:41:00.123456789 ProcessGroupNCCL.cpp:632] [Rank {rank if member is None else member}] "
        f"Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, OpType={kind}, NumelIn={elements}, "
        f"NumelOut={elements}, Timeout(ms)=600000) ran for 6000{rank % 100:02} milliseconds before timing out."
    )


def timeouts(world_size, odd=None, **differences):
    """With no differences, the odd rank says nothing."""
    lines = [timeout(rank, **(differences if rank == odd else {})) for rank in range(world_size)]
    return [line for rank, line in enumerate(lines) if differences or rank != odd]


def behind(prefix, lines):
    return [f"{prefix}{line}" for line in lines]


@pytest.mark.parametrize(
    "engine", ["(EngineCore_0 pid=5) ERROR 03-04 10:41:07 [core.py:700] ", "ERROR 03-04 10:41:07 [core.py:700] "]
)
def test_an_engines_error_beats_those_of_its_front_end_and_its_client(read, engine):
    result = read(
        "(APIServer pid=4) ERROR 03-04 10:41:06 [api_server.py:2] ValueError: the prompt is too long",
        *behind(engine, [*TRACEBACK, "plugins.NoAdapter: 7"]),
        f"(APIServer pid=4) ERROR 03-04 10:41:07 [async_llm.py:450] {EXAMPLES['engine_gone']}",
        *TRACEBACK,
        "KeyError: 'choices'",
    )
    assert (result.cause.line, result.cause.role) == ("plugins.NoAdapter: 7", "cause")


def test_a_workers_error_beats_the_engines_that_passes_it_on(read):
    result = read(
        "(Worker_TP1 pid=6) ERROR 03-04 10:41:07 [multiproc_executor.py:671] IndexError: index 9 is out of range",
        "(EngineCore_DP0 pid=5) ERROR 03-04 10:41:07 [core.py:700] RuntimeError: Worker failed with error 'index 9'",
    )
    assert (result.cause.rank, result.cause.line) == (1, "IndexError: index 9 is out of range")


@pytest.mark.parametrize("error", ["AssertionError: no slot", "pool.Exhausted: no slot"])
def test_an_exception_takes_its_rank_from_the_first_line_of_its_traceback(read, error):
    result = read(
        f"[2026-03-04 10:41:07 TP2] Scheduler hit an exception: {TRACEBACK[0]}",
        *TRACEBACK[1:],
        error,
        "[2026-03-04 10:41:07] Received sigquit from a child process. It usually means the child failed.",
        *TRACEBACK,
        "asyncio.exceptions.CancelledError",
    )
    assert (result.cause.rank, result.cause.line) == (2, error)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], ["Received sigquit from a child process.", "Killed"]),
        ([], [LAUNCHER, "run.sh: line 9:  4300 Killed      nvidia-smi dmon"]),
        ([], ["Exception ignored in: <function Adam.__del__ at 0x7f>", *TRACEBACK, "AttributeError: no state"]),
        ([f"2026-03-04 10:41:07,000 - fit - INFO - Caught {OOM}", *["step"] * 200], []),
    ],
    ids=["a server kills itself", "a script cleans up", "a finaliser fails", "an error was dealt with"],
)
def test_what_surrounds_the_exception_is_no_cause(read, before, after):
    assert read(*before, *TRACEBACK, "KeyError: 'loss'", *after).cause.line == "KeyError: 'loss'"


def test_a_refused_request_is_no_failure(read):
    assert read("(APIServer pid=4) ERROR 03-04 10:41:06 [serving_chat.py:2] ValueError: too long").cause is None


def test_a_client_alone_shows_no_cause(read):
    assert read(*TRACEBACK, EXAMPLES["server_gone"]).cause.role == "symptom"


def test_the_ranks_that_missed_a_monitored_barrier_are_blamed(read):
    result = read(
        "[rank1]: RuntimeError: Rank 1 successfully reached monitoredBarrier, but received errors while waiting",
        "[rank0]: RuntimeError: [Rank 0]: Ranks 3, 5 failed to pass monitoredBarrier in 2000 ms",
        LAUNCHER,
    )
    assert (result.culprits, result.cause.rank, result.cause.role) == ((3, 5), 3, "cause")


@pytest.mark.parametrize("world_size", [8, 2000])
@pytest.mark.parametrize(
    ("differences", "rule"),
    [
        ({"elements": 513}, "collective_differs"),
        ({"kind": "BROADCAST"}, "collective_differs"),
        ({"seq": 39}, "rank_behind"),
        ({}, "silent_rank"),
    ],
)
def test_the_odd_one_among_the_timeouts_is_blamed(read, world_size, differences, rule):
    odd = world_size * 5 // 8
    result = read(*timeouts(world_size, odd, **differences), CANCELLED)
    assert (result.culprits, result.cause.rank, result.cause.rule) == ((odd,), odd, rule)


@pytest.mark.parametrize(
    "telling",
    [
        ["world_size=4"],
        [*(f"Sending process {pid} closing signal SIGTERM" for pid in (7, 8, 9)), EXAMPLES["rank_failed"]],
    ],
)
def test_the_last_ranks_silence_shows_where_the_jobs_size_is_known(read, telling):
    assert read(*timeouts(3)).culprits == ()
    assert read(*timeouts(3), *telling).culprits == (3,)


def test_a_rank_that_was_told_of_the_timeout_says_whether_it_had_arrived(read):
    def told(rank, enqueued):
        return (
            f"[rank{rank}]: Received a dump signal. Last enqueued NCCL work: {enqueued}, last completed NCCL work: 39"
        )

    result = read(timeout(0), told(1, 40), told(2, 39), told(3, 41))
    assert (result.culprits, result.confidence) == ((2,), "high")


@pytest.mark.parametrize(
    "lines",
    [
        timeouts(8),
        [timeout(2), timeout(7)],
        [timeout(rank) for rank in range(8, 16)],
        [timeout(rank, kind="ALLTOALL_BASE", elements=9 + (rank == 1)) for rank in range(4)],
        [timeout(rank, elements=8 + (rank == 4), member=rank % 4) for rank in range(5)],
        [timeout(0, 39, "BROADCAST"), timeout(1), timeout(2)],
    ],
    ids=["all alike", "most were killed first", "one host's log", "uneven", "two groups", "a broadcast's last rank"],
)
def test_timeouts_that_blame_nobody(read, lines):
    result = read(*lines, CANCELLED)
    assert (result.culprits, result.cause.role, result.confidence) == ((), "symptom", "low")


def test_two_ranks_that_differ_are_a_cause_with_no_culprit(read):
    result = read(*timeouts(2, 1, elements=7))
    assert (result.culprits, result.cause.rule, result.retry) == ((), "collective_differs", "unlikely")


def test_a_silent_ranks_own_error_is_the_cause_and_a_waiting_ranks_is_not(read):
    assert read("[rank5]: KeyError: 'loss'", *timeouts(8, 5)).cause.line == "KeyError: 'loss'"
    assert read("[rank2]: OSError: bad image", *timeouts(8, 5)).culprits == (5,)


def test_an_error_long_before_the_timeouts_is_in_doubt(read):
    assert read("[rank2]: OSError: bad image", *["step"] * 300, *timeouts(8)).confidence == "low"


def test_a_transfer_that_fails_at_once_is_put_down_to_the_settings(read):
    start = "n1:3:3 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/RoCE ; OOB eth0:192.0.2.5<0>"
    at_start = read(start, IB_ERROR)
    assert (at_start.retry, "On RoCE, NCCL_IB_GID_INDEX" in at_start.advice) == ("unlikely", True)
    assert read(start, "step 900 loss 2.1", IB_ERROR).retry == "elsewhere"
    assert read(start, " 41%|####  | 719/1752 [5:00:29<1:22:01,  2.83s/it]", IB_ERROR).retry == "elsewhere"
    assert read(IB_ERROR).retry == "elsewhere"


@pytest.mark.parametrize(
    ("lines", "rank", "advice"),
    [
        ([f"[rank6]: {EXAMPLES['kernel_cache']}", *timeouts(8, 6)], 6, "TRITON_CACHE_DIR"),
        (["Tokenizing:  58%|###  |", *timeouts(4, 0)], 0, "raise the timeout"),
        (
            [
                "9: cuda.py:1: UserWarning: CUDA initialization: Error 802: system not yet initialized",
                "9: ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
            ],
            9,
            "nvidia-fabricmanager",
        ),
        ([f"[rank0]: {EXAMPLES['peer_gone']}", f"[rank3]: {EXAMPLES['locked_memory']}"], 3, "ulimit -l"),
        (["KeyboardInterrupt: terminated", EXAMPLES["probe_failed"]], None, "failureThreshold"),
        (["[rank2]: OSError: bad image", "epoch 4", EXAMPLES["terminal_closed"]], None, "setsid"),
        ([f"[rank{rank}]: FileNotFoundError: /local/index.npy" for rank in (4, 2, 3)], 4, "every host sees"),
        (
            [*(timeout(rank, seq=1) for rank in range(3)), f"RuntimeError: {EXAMPLES['unfilled_result']}"],
            None,
            "NCCL_P2P_DISABLE",
        ),
        (
            [f"[1,3]<stderr>: {EXAMPLES['shared_memory_removed']}", "[rank3]: RuntimeError: DataLoader worker exited"],
            3,
            "RemoveIPC",
        ),
        (["['python', 'fit.py', '--local_rank=3'] exits with return code = -9"], None, "dmesg"),
        ([EXAMPLES["bus_error"]], None, "/dev/shm"),
        ([f"[rank0]: {PEER}", f"[rank2]: {EXAMPLES['rename_race']}"], 2, "only global rank 0"),
        ([f"(Learner pid=5) {PEER}", "(Learner pid=5) ValueError: 9 is no Payload"], None, "Another rank died first"),
        (["8: KeyError: 'loss'", "srun: Terminating StepId=7.0", "srun: error: n1: task 0: Killed"], 8, "traceback"),
    ],
    ids=[
        "a shared kernel cache",
        "tokenising outlasts the timeout",
        "no fabric manager",
        "too little locked memory",
        "a startup probe",
        "a closed terminal",
        "a cache on one host's disk",
        "the first collective hangs",
        "systemd removes shared memory",
        "DeepSpeed's rank is killed",
        "a bus error",
        "two ranks rename one file",
        "a swallowed transport error",
        "Slurm kills the rest",
    ],
)
def test_reported_failures(read, lines, rank, advice):
    result = read(*lines)
    assert result.cause.rank == rank
    assert advice in result.advice


def jobs_in(folder, files, **options):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    result = rankwise.logs(folder, **options)
    return sorted(sorted(name.removeprefix(f"{folder}/") for name in job.files) for job in result.jobs or [result])


CAUSE, OTHER_CAUSE, ECHO = f"[rank1]: {OOM}", "[rank1]: KeyError: 'loss'", f"[rank8]: {PEER}"


@pytest.mark.parametrize(
    "jobs",
    [
        [{"slurm-7001.out": CAUSE}, {"slurm-7002.out": ECHO}, {"slurm-7003.out": "fine"}],
        [{"slurm-7001_1.out": CAUSE}, {"slurm-7001_2.out": ECHO}],
        [{"fit-7001.err": OOM, "fit-7001.out": "fine"}, {"fit-7002.err": "KeyError: 'loss'", "fit-7002.out": "fine"}],
        [{"large.log": OOM}, {"small.log": "KeyError: 'loss'"}],
        [{"try1.log": CAUSE}, {"try2.log": OTHER_CAUSE}],
        [{"a.log": f"{CAUSE}\n{CANCELLED}"}, {"b.log": f"{ECHO}\n{CANCELLED.replace('7001', '7002')}"}],
        [{"large/rank0.log": PEER, "large/rank1.log": OOM}, {"small/rank0.log": "fine", "small/rank1.log": PEER}],
        [{"run1/node0.log": CAUSE, "run1/dmesg.txt": "fine"}, {"run2/node0.log": ECHO}],
        [{"node0.log": f"2026-03-04 10:41:07 {CAUSE}"}, {"node1.log": f"2026-03-09 10:41:07 {ECHO}"}],
        [{"rank0.log": PEER, "rank1.log": OOM, "launcher.log": f"{CAUSE}\n{LAUNCHER}", "config.yaml": "lr: 1"}],
        [{"gpu-a.log": CAUSE, "gpu-b.log": "[rank8]: KeyError: 'loss'", "n1-dmesg.txt": EXAMPLES["xid_hardware"]}],
        [{"alder.log": f"2026-03-04 10:41:07 {CAUSE}", "birch.log": f"2026-03-04 10:51:07 {ECHO}"}],
        [{"engine-crash.log": OOM}, {"timeout.log": ECHO}],
        [{"large_rank0.log": PEER, "large_rank1.log": OOM}, {"small_rank0.log": OOM, "small_rank1.log": PEER}],
        [{"nid001234.log": CAUSE, "nid001301.log": "[rank8]: KeyError: 'loss'"}],
        [{"fit-7001-node0.log": CAUSE, "fit-7001-node1.log": ECHO, "slurm-7001.out": CANCELLED}],
        [{"server.log": OOM, "client.log": "KeyError: 'choices'"}],
        [
            {"x_a1/attempt_0/0/stderr.log": PEER, "x_a1/attempt_0/1/stderr.log": OOM},
            {"x_a1/attempt_1/0/stderr.log": OOM},
        ],
        [{"2026-03-04/10-00-01/fit.log": OOM}, {"2026-03-04/15-30-44/fit.log": "KeyError: 'loss'"}],
        [{"fit_20260304_100001.log": OOM}, {"fit_20260304_153044.log": "KeyError: 'loss'"}],
        [{"version_0/fit.log": OOM}, {"version_1/fit.log": PEER}],
        [{"host1/train.log": CAUSE, "host2/train.log": "[rank8]: KeyError: 'loss'"}],
    ],
)
def test_logs_are_sorted_into_their_jobs(tmp_path_factory, jobs):
    files = {name: text for job in jobs for name, text in job.items()}
    assert jobs_in(tmp_path_factory.mktemp("run"), files) == sorted(sorted(job) for job in jobs)


def test_files_that_are_named_together_are_one_jobs_unless_each_has_its_own_cause(tmp_path):
    jobs_in(tmp_path, {"alder.log": CAUSE, "birch.log": ECHO, "cedar.log": "KeyError: 'loss'"})
    assert rankwise.logs([tmp_path / "alder.log", tmp_path / "birch.log"]).culprits == (1,)
    assert len(rankwise.logs([tmp_path / "alder.log", tmp_path / "cedar.log"]).jobs) == 2


def test_each_job_gets_its_answer_unless_they_are_said_to_be_one(cli, tmp_path):
    assert len(jobs_in(tmp_path, {"slurm-7001.out": CAUSE, "slurm-7002.out": OTHER_CAUSE}, one_job=True)) == 1
    result = rankwise.logs(tmp_path)
    assert result.cause is None
    assert [job.cause.rule for job in result.jobs] == ["device_out_of_memory", "exception"]
    assert cli("logs", tmp_path).stdout.count("The first cause on rank 1") == 2
