"""What is read from an export's tables."""

import gzip
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import rankwise
from rankwise.core.collectives import Kind
from rankwise.inputs.discover import discover
from rankwise.traces.columns import Role
from rankwise.traces.nsight.nvtx import name_and_role, parse_range
from rankwise.traces.readers import reader_for, split_into_ranks
from tests.simulator.nsight import ExportWriter, collective_blob, init_blob, peer_blob
from tests.test_public_traces import TRACES

REAL_EXPORT = TRACES.parent / "other-profilers" / "nsight-2gpu.sqlite"
# Two processes that call NCCL 2.32 under Nsight Systems 2026.1, on a machine with no GPU. So its ranges and payloads
# are real, and it has no kernels. The tables and strings that describe the machine were deleted.
REAL_PAYLOADS = Path(__file__).with_name("nccl_payloads.sqlite.gz")
NCCL_KERNEL = "ncclDevKernel_Generic(ncclDevKernelArgsStorage<(unsigned long)4096>)"


def read_ranks(path):
    sources, warnings = split_into_ranks(discover([str(path)])[0], workers=1)
    assert not warnings
    return [reader_for(source).read(source, every_input=True, every_frame=True) for source in sources]


def names_of(trace, *roles):
    return [trace.events.names[name] for name in trace.events.name[trace.events.rows(*roles)]]


def specs_of(trace):
    return [trace.parts.specs[index] for index in trace.parts.spec]


@pytest.mark.skipif(not REAL_EXPORT.is_file(), reason="needs the public export")
def test_a_real_exports_kernels_are_those_that_sql_finds():
    query = "SELECT count(*), sum(end - start) FROM CUPTI_ACTIVITY_KIND_KERNEL GROUP BY deviceId ORDER BY deviceId"
    with closing(sqlite3.connect(f"{REAL_EXPORT.as_uri()}?mode=ro&immutable=1", uri=True)) as database:
        expected = database.execute(query).fetchall()
    kernels = [(trace.events, trace.events.rows(Role.COMPUTE, Role.COMM)) for trace in read_ranks(REAL_EXPORT)]
    assert [(len(rows), (events.end - events.start)[rows].sum()) for events, rows in kernels] == expected
    result = rankwise.analyze(REAL_EXPORT)
    assert (result.world_size, result.collectives.matched, result.conclusive) == (2, 33, False)
    assert any("no NCCL payloads" in warning and "nsys profile" in warning for warning in result.warnings)
    assert rankwise.ops(REAL_EXPORT).operators[0].name == "flash_attn::_flash_attn_forward"


def test_real_payloads_give_the_group_the_size_and_the_peer(tmp_path):
    path = tmp_path / "report.sqlite"
    path.write_bytes(gzip.decompress(REAL_PAYLOADS.read_bytes()))
    with closing(sqlite3.connect(path)) as database, database:  # a kernel for each call that would have launched one
        database.executescript(f"""
            INSERT INTO StringIds VALUES (9001, 'cuLaunchKernelEx'), (9002, '{NCCL_KERNEL}');
            CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME AS
                SELECT start, end, globalTid, NVTX_EVENTS.rowid AS correlationId, 9001 AS nameId
                FROM NVTX_EVENTS JOIN StringIds ON id = textId
                WHERE value IN ('ncclAllReduce', 'ncclAllGather', 'ncclReduceScatter', 'ncclGroupEnd');
            CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL AS
                SELECT end AS start, end + 100 AS end, globalTid >> 24 << 24 AS globalPid, 0 AS deviceId,
                    7 AS streamId, correlationId, 9002 AS demangledName FROM CUPTI_ACTIVITY_KIND_RUNTIME;
        """)
    for rank, trace in enumerate(read_ranks(path)):
        assert [(spec.kind, spec.size_bytes, spec.peer) for spec in specs_of(trace)] == 3 * [
            (Kind.ALL_REDUCE, 1000 * 4, None),
            (Kind.ALL_GATHER, 2 * 300 * 2, None),
            (Kind.REDUCE_SCATTER, 2 * 200 * 2, None),
            (Kind.SEND, 50 * 4, 1 - rank),
            (Kind.RECV, 50 * 4, 1 - rank),
        ]
        assert trace.header.groups == (("0x2a2a2a2a2a2a2a2a", range(2)),)


def test_real_ranges_give_steps_and_modules_also_from_a_compressed_export():
    first, _ = read_ranks(REAL_PAYLOADS)
    assert names_of(first, Role.PYTHON) == 3 * ["nn.Module: Sequential", "nn.Module: Linear", "nn.Module: ReLU"]
    assert set(names_of(first, Role.ANNOTATION)) >= {"train_step", "Forward", "backward", "Optimizer.step#SGD.step"}
    result = rankwise.analyze(REAL_PAYLOADS, step_marker="train_step")
    assert (result.world_size, result.steps) == (2, 3)
    assert any("no kernels" in warning for warning in result.warnings)


@pytest.mark.parametrize(
    ("text", "name", "role"),
    [
        ("aten::add, op_id = 314359", "aten::add", Role.OPERATOR),
        ("aten::mm, seq = 7, op_id = 3, sizes = [[8, 4], [4, 2]], input_op_ids = [(2,0)]", "aten::mm", Role.OPERATOR),
        ("aten::mm, seq = 7, sizes = [[8, 4], [4, 2]]", "aten::mm", Role.OPERATOR),
        ("FlashAttnFunc, seq = 9, op_id = 4", "FlashAttnFunc", Role.WRAPPER),
        ("FSDP::pre_forward (blocks.1), op_id = 5", "FSDP::pre_forward (blocks.1)", Role.ANNOTATION),
        ("nccl:all_to_all, op_id = 6", "nccl:all_to_all", Role.COMM_NOTE),
        ("ProfilerStep#3, op_id = 1", "ProfilerStep#3", Role.STEP),
        ("load, then train", "load, then train", Role.ANNOTATION),
    ],
)
def test_a_ranges_text_gives_its_name_and_role(text, name, role):
    parsed = parse_range(text)
    assert name_and_role(parsed.name, is_differentiated=parsed.sequence >= 0) == (name, role)


def test_shapes_give_a_rate_of_operations_and_none_of_bytes(tmp_path):
    export = ExportWriter()
    export.add("TARGET_INFO_GPU", 0, "NVIDIA H100 80GB HBM3", 85_000_000_000)
    export.range(5, "aten::mm, seq = 7, op_id = 3, sizes = [[1000, 500], [500, 2000]], input_op_ids = []", 0, 5000)
    export.call(5, "cudaLaunchKernel", 1000, 2000, 1)
    export.kernel(5, "nvjet_tst", 3000, 23_000, 1)
    profile = rankwise.ops(export.save(tmp_path / "a.sqlite"))
    (product,) = profile.operators
    assert (product.name, product.tflops, product.gb_per_s) == ("aten::mm", 100, None)
    assert profile.peaks.device == "H100 SXM"


def test_copies_fills_and_syncs_have_the_names_that_pytorch_gives_them(tmp_path):
    export = ExportWriter()
    export.call(5, "cudaLaunchKernel_ptsz", 0, 10, 1)
    export.kernel(5, "void <unnamed>::all_reduce_kernel<float>(int)", 20, 30, 1)
    export.on_stream("MEMCPY", 5, 40, 50, 2, 2, 2, 0)
    export.on_stream("MEMSET", 5, 60, 70, 3)
    export.call(5, "cudaStreamSynchronize", 70, 80, 4)
    for correlation, sync_type in (
        (4, 3),
        (5, 1),
        (6, 2),
    ):  # one that has a call, one that lacks it, and a stream's wait
        export.on_stream("SYNCHRONIZATION", 5, 20 * correlation, 20 * correlation + 5, correlation, sync_type)
    (trace,) = read_ranks(export.save(tmp_path / "a.sqlite"))
    assert names_of(trace, Role.LAUNCH) == ["cudaLaunchKernel"]
    assert names_of(trace, Role.COMM) == ["void (anonymous namespace)::all_reduce_kernel<float>(int)"]
    assert names_of(trace, Role.MEMORY) == ["Memcpy DtoH (Device -> Pageable)", "Memset (Device)"]
    assert names_of(trace, Role.SYNC) == ["cudaStreamSynchronize", "cudaEventSynchronize"]


def test_a_kernel_is_tied_to_the_launch_of_its_own_process(tmp_path):
    export = ExportWriter()
    for device, pid in enumerate((5, 6)):
        export.range(pid, f"aten::op{pid}, op_id = 1", 100 * device, 100 * device + 50)
        export.call(pid, "cudaLaunchKernel", 100 * device + 10, 100 * device + 20, correlation=1)
        export.kernel(pid, "work", 500, 600, correlation=1, device=device)
    path = export.save(tmp_path / "a.sqlite")
    assert [rankwise.ops(path, rank=rank).operators[0].name for rank in (0, 1)] == ["aten::op5", "aten::op6"]


def grouped(calls, note=None, ranks=2):
    """Each rank makes these calls in one group, which launches one kernel."""
    export = ExportWriter(arguments=["--nnodes=1"])
    for rank in range(ranks):
        if note:
            export.range(rank + 1, f"{note}, op_id = 1", 0, 1000)
        export.nccl(rank + 1, "ncclCommInitRank", 1, 2, init_blob(77, ranks, rank))
        for position, (name, payload) in enumerate([("ncclGroupStart", None), *calls]):
            export.nccl(rank + 1, name, 10 + 10 * position, 15 + 10 * position, payload)
        export.nccl(rank + 1, "ncclGroupEnd", 800, 900)
        export.call(rank + 1, "cuLaunchKernelEx", 850, 860, 1)
        export.kernel(rank + 1, NCCL_KERNEL, 2000, 3000, 1, device=rank)
    return export


TO_EVERYONE = [(name, peer_blob(77, 100, peer)) for peer in (0, 1) for name in ("ncclSend", "ncclRecv")]


@pytest.mark.parametrize(
    ("calls", "note", "expected"),
    [
        (TO_EVERYONE, None, [(Kind.ALL_TO_ALL, 200)]),
        (TO_EVERYONE[2:], "nccl:all_to_all", [(Kind.ALL_TO_ALL, 100)]),
        (TO_EVERYONE[2:], "nccl:coalesced", [(Kind.SEND, 100), (Kind.RECV, 100)]),
        ([("ncclAllReduce", collective_blob(77, 4))], "nccl:all_reduce_barrier", [(Kind.BARRIER, 4)]),
        (3 * [("ncclAllGather", collective_blob(77, 50))], None, [(Kind.ALL_GATHER, 300)]),
        ([("ncclGroupStart", None), *TO_EVERYONE[2:3], ("ncclGroupEnd", None)], None, [(Kind.SEND, 100)]),
        ([("ncclAllReduce", collective_blob(77, 4)[:35])], "nccl:all_reduce", [(Kind.ALL_REDUCE, None)]),
    ],
)
def test_a_group_of_calls_is_one_kernels_work(tmp_path, calls, note, expected):
    first, _ = read_ranks(grouped(calls, note).save(tmp_path / "a.sqlite"))
    assert [(spec.kind, spec.size_bytes) for spec in specs_of(first)] == expected
