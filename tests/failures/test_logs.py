import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import rankwise
from rankwise.failures.logs.rules import RuleSet, built_in_rules
from rankwise.node.checks.xids import FATAL_XIDS
from tests.programs import free_ports
from tests.ranks import LOOPBACK

PUBLIC = Path(os.environ.get("RANKWISE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data")) / "ci-logs"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4131"
TIMEOUT = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5, OpType=ALLREDUCE) ran for 600004 ms"
LAUNCHER = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:"

# A line for each rule.
EXAMPLES = {
    "xid_hardware": "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.",
    "xid_contained": "NVRM: Xid (PCI:0000:3b:00): 94, pid=7, Contained: SM (0x1). RST: No, D-RST: No",
    "slurm_request": "sbatch: error: Batch job submission failed: Requested node configuration is not available",
    "probe_failed": "Normal Killing pod/chat-0 Container server failed startup probe, will be restarted",
    "terminal_closed": "Received Signals.SIGHUP death signal, shutting down workers",
    "shared_memory_removed": "could not unlink the shared memory file /torch_7_1_2 : No such file or directory (2)",
    "device_ordinal": "torch.AcceleratorError: CUDA error: invalid device ordinal",
    "fabric_manager": "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized",
    "unfilled_result": "DDP expects same model across all ranks, but Rank 1 has 8 params, while rank 0 has "
    "inconsistent 0 params.",
    "timeout_status": "[PG ID 0 PG GUID 0(default_pg) Rank 3]  failure detected by watchdog at work sequence id: 5",
    "told_of_timeout": "Received a dump signal from rank 1. Last enqueued NCCL work: 4, last completed NCCL work: 4.",
    "locked_memory": "n1:7:9 [0] NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory",
    "script_missing": "/usr/bin/python3: can't open file '/job/fit.py': [Errno 2] No such file or directory",
    "kernel_cache": "ImportError: /home/a/.triton/cache/Q/launcher.so: cannot stat shared object: Stale file handle",
    "engine_gone": "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.",
    "server_gone": "openai.APIConnectionError: Connection error.",
    "stopped_from_outside": "Received 15 death signal, shutting down workers",
    "bus_error": "['python', '-u', 'fit.py', '--local_rank=3'] exits with return code = -7",
    "rename_race": "FileNotFoundError: [Errno 2] No such file or directory: 'run/partial.pt' -> 'run/last.pt'",
    "rdma_protection": "NCCL WARN NET/IB : Got completion from peer 10.0.0.2<41> with error 4, opcode 0, vendor err 81",
    "engine_stalled": "Watchdog timeout (self.watchdog_timeout=300)",
    "gpu_lost": "Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error",
    "ecc_error": "RuntimeError: CUDA error: uncorrectable ECC error encountered",
    "amd_gpu_hang": "HW Exception by GPU node-2 (Agent handle: 0x55) reason :GPU Hang",
    "time_limit": "slurmstepd: error: *** JOB 12 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO TIME LIMIT ***",
    "node_lost": "slurmstepd: error: *** JOB 12 ON n1 CANCELLED AT 2026-01-02T03:04:05 DUE TO PREEMPTION ***",
    "device_out_of_memory": "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 1.00 GiB.",
    "host_out_of_memory": "slurmstepd: error: Detected 1 oom_kill event in StepId=12.0.",
    "shared_memory_full": "NCCL WARN Error: failed to extend /dev/shm/nccl-ab to 9637892 bytes",
    "disk_full": "OSError: [Errno 28] No space left on device",
    "device_assert": "RuntimeError: CUDA error: device-side assert triggered",
    "illegal_access": "Memory access fault by GPU node-4 (Agent handle: 0x55) on address 0x7f. Reason: Unknown.",
    "xid_program": "NVRM: Xid (PCI:0000:3b:00): 31, pid=7, Ch 00000008, MMU Fault",
    "driver": "Failed to initialize NVML: Driver/library version mismatch",
    "device_error": "torch.AcceleratorError: CUDA error: unspecified launch failure",
    "collective_mismatch": "what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 16 vs 8",
    "monitored_barrier": "RuntimeError: Rank 3 failed to pass monitoredBarrier in 2000 ms",
    "collective_timeout": TIMEOUT,
    "peer_gone": "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting.",
    "store_gone": "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.",
    "scratch_reclaim": "NCCL WARN HSA_NO_SCRATCH_RECLAIM=1 must be set to avoid performance degradation",
    "duplicate_gpu": "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000",
    "rdma_setup": "n1:7:9 [0] ibvwrap.cc:262 NCCL WARN Call to ibv_modify_qp failed with error Invalid argument",
    "network_fault": "NCCL WARN NET/IB : Got completion from peer 10.0.0.2<41> with error 12, opcode 0, vendor err 129",
    "network_interface": "NCCL WARN Bootstrap : no socket interface found",
    "port_in_use": "DistNetworkError: The server socket has failed to listen. name: EADDRINUSE",
    "rendezvous_timeout": "DistStoreError: Timed out after 601 seconds waiting for clients. 7/8 clients joined.",
    "nccl_usage": "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    "nccl_error": "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error",
    "compiler_killed": "c++: fatal error: Killed signal terminated program cc1plus",
    "compile_error": "src/kernel.cu(41): error: identifier is undefined",
    "link_error": "main.cpp:(.text+0x1): undefined reference to `f()'",
    "build_step_failed": "make[2]: *** [Makefile:3: all] Error 1",
    "wheel_failed": "ERROR: Failed building wheel for flash-attn",
    "cmake_error": "CMake Error at CMakeLists.txt:4 (find_package):",
    "benchmark_regression": "REGRESSION: benchmark ('add', 'instruction_count') failed, actual result 5 is 25% higher",
    "model_check": "resnet50    FAIL:     accuracy=fail_accuracy, expected=pass",
    "import_error": "ModuleNotFoundError: No module named 'apex'",
    "test_failed": "FAILED tests/test_a.py::test_b - assert 1 == 2",
    "rate_limit": "toomanyrequests: You have reached your pull rate limit.",
    "runner_lost": "The runner has received a shutdown signal.",
    "image_missing": "Error response from daemon: pull access denied for team/image",
    "artifact_missing": "Unable to download artifact(s): Artifact not found for name: wheel",
    "package_missing": "ERROR: No matching distribution found for torch==9",
    "ci_timeout": "The job running on runner a has exceeded the maximum execution time of 60 minutes.",
    "network_error": "fatal: unable to access 'https://example.com/': Could not resolve host: example.com",
    "launcher": LAUNCHER,
    "segmentation_fault": "failed (exitcode: -11) local_rank: 2 (pid: 7) of binary: python",
    "killed": "ProcessExitedException: process 1 terminated with signal SIGKILL",
    "spawn_exit": "ProcessExitedException: process 1 terminated with exit code 1",
    "exception": "KeyError: 'loss'",
    "access_denied": "git@example.com: Permission denied (publickey).",
    "command_missing": "run.sh: line 3: nvcc: command not found",
    "cancelled": "The operation was canceled.",
    "benchmark_untracked": "MISSING REGRESSION TEST: benchmark ('add', 'instruction_count') does not have one",
    "rank_failed": "failed (exitcode: 1) local_rank: 0 (pid: 7) of binary: python",
    "rank_in_summary": "rank      : 9 (local_rank: 1)",
    "exit_status": "Process completed with exit code 1.",
}


@pytest.fixture
def read(tmp_path):
    def run(*lines, **options):
        (tmp_path / "job.log").write_text("\n".join(lines))
        return rankwise.logs(tmp_path / "job.log", **options)

    return run


@pytest.mark.parametrize(
    "rule", [rule.name for rule in built_in_rules() if rule.role != "ignore" and not rule.traceback]
)
def test_each_rule_wins_its_line_behind_colours_and_prefixes(read, rule):
    cause = read("step 1", f"2026-01-02T03:04:05.1234567Z \x1b[31m 3: {EXAMPLES[rule]}\x1b[0m", "done").cause
    assert (cause.rule, cause.line, cause.line_number) == (rule, EXAMPLES[rule], 2)


@pytest.mark.parametrize(
    ("prefix", "ranks"),
    [
        ("[rank12]: ", (12, None)),
        ("[rank12]:[E102 03:04:05.123456789 ProcessGroupNCCL.cpp:632] ", (12, None)),
        ("[E ProcessGroupNCCL.cpp:475] [Rank 12] ", (12, None)),
        (" 45%|####  | 45/100 [00:10<00:12,  4.5it/s, loss=2][rank12]: ", (12, None)),
        (" 12: ", (12, None)),
        ("[1,12]<stderr>:", (12, None)),
        ("1: [default4]:[rank12]: ", (12, None)),
        ("1: [default4]:", (None, 4)),
        ("node7: \x1b[36m(RayTrainWorker pid=71, ip=10.0.0.2)\x1b[0m [rank12]: ", (12, None)),
        ("(Worker_TP12 pid=7) ERROR 03-04 10:41:07 [multiproc_executor.py:671] ", (12, None)),
        ("(VllmWorker rank=12 pid=7) ERROR 03-04 10:41:07 worker_base.py:620] ", (12, None)),
        ("(Worker_PP1_TP2 pid=7) ERROR 03-04 10:41:07.123 [v1/core.py:7] ", (None, None)),
        ("[2026-03-04 10:41:07 DP1 TP12 EP12] ", (12, None)),
        ("[rank12]: ERROR:trainer.loop:", (12, None)),
        ("2026-03-04 10:41:07,123 - trainer.loop - ERROR - ", (None, None)),
        ("[rank12]:[titan] 2026-03-04 10:41:07,123 - root - ERROR - ", (12, None)),
        ("03/04/2026 10:41:07 - ERROR - __main__ - ", (None, None)),
        ("2026-03-04 10:41:07.123 | ERROR    | trainer:fit:12 - ", (None, None)),
        ("2026-03-04 10:41:07,123 ERROR [trainer] ", (None, None)),
        ("2026-03-04 10:41:07,123 ERROR trainer.loop: ", (None, None)),
        ("2026-03-04 10:41:07,123 trainer CRITICAL ", (None, None)),
        ("2026-03-04 10:41:07,123\tERROR worker.py:421 -- ", (None, None)),
        ("[2026-03-04 10:41:07,123] [ERROR] [launch.py:325:sigkill_handler] ", (None, None)),
        ("[2026-03-04 10:41:07,123][__main__][ERROR] - ", (None, None)),
        ("[ERROR|trainer.py:12] 2026-03-04 10:41:07,123 >> ", (None, None)),
        ("(APIServer pid=4) ERROR:    ", (None, None)),
        ("chat-server  | ", (None, None)),
        ("test\tRun\t2026-01-02T03:04:05.1Z ", (None, None)),
        ("Epoch 1:  10%|#  | 1/10\rEpoch 1:  20%|## | 2/10\r[rank12]: ", (12, None)),
    ],
)
def test_launchers_prefixes_give_the_rank(read, prefix, ranks):
    cause = read(prefix + "KeyError: 'loss'").cause
    assert (cause.line, cause.rank, cause.local_rank) == ("KeyError: 'loss'", *ranks)


def test_the_cause_wins_over_its_echoes_wherever_they_stand(read):
    result = read(f"[rank0]: {TIMEOUT}", f"[rank1]: {PEER}", f"[rank3]: {OOM}", f"[rank2]: {PEER}", LAUNCHER)
    assert (result.cause.rank, result.cause.line, result.retry, result.confidence) == (3, OOM, "unlikely", "high")
    assert [(each.first.rule, each.ranks) for each in result.others[:2]] == [
        ("collective_timeout", (0,)),
        ("peer_gone", (1, 2)),
    ]


def test_between_ranks_the_earlier_wins_and_between_files_the_clock_tells(read, tmp_path):
    assert read("[rank1]: KeyError: 'loss'", f"[rank0]: {OOM}").cause.rank == 1
    (tmp_path / "job.log").unlink()
    for rank, second in enumerate((9, 7, 8)):
        (tmp_path / f"rank{rank}.txt").write_text(f"[2026-01-02 03:04:0{second},5] {OOM}\n")
    result = rankwise.logs(tmp_path)
    assert (result.cause.rank, result.ranks) == (1, (0, 1, 2))


def test_a_hardware_fault_explains_the_error_that_it_caused(read):
    result = read(f"[rank5]: {EXAMPLES['device_error']}", f"[ 9876.543210] {EXAMPLES['xid_hardware']}")
    assert (result.cause.captures["xid"], result.retry) == ("79", "elsewhere")


def test_the_xids_of_hardware_are_those_that_fail_a_node():
    rules = RuleSet(built_in_rules())
    matched = {xid: rules.first_match(b"NVRM: Xid (PCI:0000:3b:00): %d, pid=1" % xid) for xid in range(200)}
    assert {
        xid for xid, at in matched.items() if at is not None and rules.rules[at].name == "xid_hardware"
    } == FATAL_XIDS


@pytest.mark.parametrize(("lines", "words"), [(0, "is empty"), (1, "the only line"), (2, "any of the 2 lines")])
def test_a_log_with_no_match(read, lines, words):
    assert words in read(*["fine"] * lines).verdict


def test_what_a_job_got_over_is_not_the_cause(read):
    noise = [
        "ModuleNotFoundError: No module named 'apex'",
        f"x.py:3: UserWarning: {OOM}",
        "+ grep 'CUDA out of memory'",
        f"(Worker pid=7) WARNING 03-04 10:41:07 [core.py:7] {OOM}",
        f"2026-03-04 10:41:07,123 - trainer - WARNING - {OOM}",
        f"2026-03-04 10:41:07.123 | WARNING  | trainer:fit:12 - {OOM}",
        f"[2026-03-04 10:41:07,123] [WARNING] [engine.py:3:step] {OOM}",
        f"2026-03-04 10:41:07,123 trainer WARNING {OOM}",
    ]
    assert read(*noise, "[rank1]: OSError: gone", "[rank1]: ValueError: bad").cause.line == "ValueError: bad"
    assert read(*noise[1:], "loss 0.1", "errors: 0").cause is None


def test_an_exception_of_any_name_ends_its_traceback(read):
    frames = [
        "Traceback (most recent call last):",
        '  File "a.py", line 1, in f',
        "    Loader",
        "data.Exhausted: shard 7",
    ]
    cause = read(
        "OSError: caught", *(line for frame in frames for line in (f"[rank1]: {frame}", "[rank0]: Done"))
    ).cause
    assert (cause.line, cause.rank, cause.line_number) == ("data.Exhausted: shard 7", 1, 8)


def test_an_error_long_before_the_end_was_survived(read):
    assert read("[rank2]: OSError: bad jpeg", *["step"] * 300, f"[rank5]: {OOM}").cause.rank == 5
    old = f"[Mon Nov  2 10:00:00 2026] {EXAMPLES['xid_program']}"
    assert read(old, "2026-12-01 10:00:00 [rank1]: KeyError: 'loss'").cause.rank == 1


def test_echoes_alone_are_not_passed_off_as_a_cause(read):
    result = read(f"[rank0]: {TIMEOUT}", LAUNCHER)
    assert (result.cause.role, result.confidence, "rankwise hang" in result.advice) == ("symptom", "low", True)
    assert "only what followed" in result.verdict


def test_a_killed_rank_gets_its_global_number_from_torchruns_summary(read):
    result = read(
        f"[rank8]: {PEER}", "failed (exitcode: -9) local_rank: 1 (pid: 7)", LAUNCHER, "  rank   : 9 (local_rank: 1)"
    )
    assert (result.cause.rule, result.cause.rank) == ("killed", 9)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("utf-8-sig"),
        lambda text: text.replace(" ", "\xa0").encode(),
        lambda text: b"\xff\x00\x00" * 9 + text.encode(),
        lambda text: gzip.compress(text.encode() + os.urandom(99))[:-40],
    ],
)
def test_a_log_as_it_is_really_saved(tmp_path, encode):
    (tmp_path / "log").write_bytes(encode("start\n[rank1]: KeyError: 'loss'\nend\n"))
    cause = rankwise.logs(tmp_path / "log").cause
    assert (cause.line, cause.line_number, cause.rank) == ("KeyError: 'loss'", 2, 1)


def test_line_numbers_hold_through_floods_and_endless_lines(tmp_path):
    text = f"[rank0]: {PEER}\n" * 100_000 + "x" * 30_000_000 + f"\n[rank1]: {OOM}\nend"
    (tmp_path / "log.gz").write_bytes(gzip.compress(text.encode(), 1))
    result = rankwise.logs(tmp_path / "log.gz")
    assert (result.cause.line_number, result.lines) == (100_002, 100_003)


def test_users_rules_come_first_and_may_silence_ours(read, tmp_path):
    (rules := tmp_path / "rules.toml").write_text(
        "[[rule]]\nname = 'probe'\npattern = 'Tried to allocate 2'\nrole = 'ignore'\n"
        "[[rule]]\nname = 'diverged'\npattern = '(?i)^LOSS (?P<value>nan|[^^0-9]+)$|^(a+)+b'\nretry = true\n"
    )
    result = read(f"[rank0]: {OOM}", "a" * 3000, "[rank2]: loss nan  ", rules=rules)
    assert (result.cause.rule, result.cause.rank, result.cause.captures, result.retry) == (
        "diverged",
        2,
        {"value": "nan"},
        "likely",
    )


def test_a_users_rule_may_match_with_or_without_the_loggers_prefix(read, tmp_path):
    for pattern in ("^loss is nan", "INFO - loss is nan"):
        (rules := tmp_path / "rules.toml").write_text(f"[[rule]]\nname = 'diverged'\npattern = '{pattern}'")
        assert read("2026-03-04 10:41:07,123 - fit - INFO - loss is nan", rules=rules).cause.rule == "diverged"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[[rule]\n", "not valid TOML"),
        ("[[rule]]\nname = 'a'\npatern = 'b'", "Did you mean pattern"),
        ("[[rule]]\nname = ''\npattern = 'b'", r"rule\[0\].name"),
        ('[[rule]]\nname = "a"\npattern = "\\d"', "single quotes"),
        ("[[rule]]\nname = 'a'\npattern = 'café'", "line 3: it is not UTF-8"),
        ("[[rule]]\nname = 'a'\npattern = '(?<=b)c'", "rule 'a' is wrong"),
        ("[[rule]]\nname = 'a'\npattern = 'b*'", "empty line"),
        ("version = 2\nrule = []", "Upgrade"),
    ],
)
def test_a_bad_rule_is_explained(read, tmp_path, text, words):
    (tmp_path / "rules.toml").write_text(text, "cp1252")
    with pytest.raises(rankwise.RankwiseError, match=words):
        read("fine", rules=tmp_path / "rules.toml")


def test_a_real_crash_through_a_pipe(cli, tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch.distributed as dist\ndist.init_process_group('gloo')\n"
        "if dist.get_rank() == 1: {}['loss\\x1b[2J']\ndist.all_reduce(torch.ones(1))\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_ports(1)[0]}"]
    output = subprocess.run([*command, tmp_path / "job.py"], env=os.environ | LOOPBACK, capture_output=True, text=True)
    assert cli("logs", "-", input=output.stderr).stdout.startswith("The first cause on rank 1: KeyError: 'loss")
    assert json.loads(cli("logs", "-", "--json", input=output.stderr).stdout)["retry"] == "unlikely"


@pytest.mark.skipif(not PUBLIC.is_dir(), reason="set RANKWISE_TEST_DATA to a folder of public samples")
@pytest.mark.parametrize("path", sorted(PUBLIC.glob("*.txt")), ids=lambda path: path.stem)
def test_published_ci_logs(read, path):
    marked = path.read_text().split("\n")
    lines = [re.sub("#=MATCH=# |[\u2039\u203a]", "", line) for line in marked]
    # The published pick in the regression's log is a harmless line after it.
    mark = "Z REGRESSION: " if "regression" in path.stem else "#=MATCH=#"
    expected = next(line for line, own in zip(lines, marked, strict=True) if mark in own)
    cause = read(*lines).cause
    assert (cause.role, cause.line in expected) == ("cause", True)
