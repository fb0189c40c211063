"""Which rank each process of an export is."""

import pytest

import rankwise
from tests.handmade import save
from tests.simulator.nsight import ExportWriter, collective_blob, init_blob

SECOND_NS = 10**9


def export_of(devices, first_pid=100, init=None, **options):
    """A process on each device. `init` gives a device's communicator, with its size and its rank in it."""
    export = ExportWriter(**options)
    for position, device in enumerate(devices):
        pid = first_pid + position
        if init:
            export.nccl(pid, "ncclCommInitRank", 1, 2, init_blob(*init(device)))
        export.nccl(pid, "ncclAllReduce", 10, 40, collective_blob(77, 4000))
        export.call(pid, "cuLaunchKernelEx", 20, 30, 1)
        export.kernel(pid, "ncclDevKernel_AllReduce_Sum_f32_RING_LL", 100, 1_000_000, 1, device=device)
    return export


def files_by_rank(result):
    return {rank.rank: rank.files[0].rpartition("/")[2] for rank in result.ranks}


def warns(result, words):
    return any(words in warning for warning in result.warnings)


def test_ranks_in_one_file_go_by_device_and_not_by_process_id(tmp_path):
    result = rankwise.analyze(export_of([1, 0], arguments=["--nnodes=1"]).save(tmp_path / "a.sqlite"))
    assert files_by_rank(result) == {0: "a.sqlite (process 101)", 1: "a.sqlite (process 100)"}
    assert not warns(result, "job's size")


def test_a_front_end_that_barely_uses_a_device_is_no_rank(tmp_path):
    export = export_of([0, 1, 0])
    for launch in range(200):
        export.kernel(100, "gemm", 2_000_000 + launch, 2_000_001 + launch, launch + 2)
    assert rankwise.analyze(export.save(tmp_path / "a.sqlite")).world_size == 2


@pytest.mark.parametrize(
    "options",
    [
        {"arguments": ["--nnodes", "4", "--node_rank", "2"]},
        {"variables": {"SLURM_PROCID": 2, "SLURM_STEP_NUM_TASKS": 4}},
        {"variables": {"RANK": 2, "WORLD_SIZE": 4}, "arguments": ["--nnodes=4"]},
        {"variables": {"RANK": 4, "WORLD_SIZE": 8}},
        {"init": lambda device: (77, 8, 4 + device)},
        {"init": lambda device: (78, 2, device), "arguments": ["--nnodes=4", "--node-rank=2"]},
    ],
)
def test_one_hosts_export_of_a_larger_job_says_which_ranks_are_missing(tmp_path, options):
    result = rankwise.analyze(export_of([0, 1], **options).save(tmp_path / "a.sqlite"))
    assert result.missing_ranks == (0, 1, 2, 3, 6, 7)
    assert result.collectives.groups[0].ranks in (None, tuple(range(8)))
    assert not warns(result, "job's size")
    assert not result.conclusive


def test_a_process_that_left_no_work_is_a_missing_rank(tmp_path):
    result = rankwise.analyze(export_of([0, 2, 3], arguments=["--nproc-per-node", "4"]).save(tmp_path / "a.sqlite"))
    assert result.missing_ranks == (1,)
    assert result.collectives.groups[0].ranks == (0, 1, 2, 3)
    assert not warns(result, "job's size")


def test_hosts_may_have_different_numbers_of_ranks(tmp_path):
    for host, ranks in enumerate((2, 3, 1)):
        arguments = ["--nnodes=3", f"--node_rank={host}", f"--nproc_per_node={ranks}"]
        export_of(range(ranks), host=f"node{host}", arguments=arguments).save(tmp_path / f"{host}.sqlite")
    result = rankwise.analyze(tmp_path)
    assert ([rank.host[-1] for rank in result.ranks], result.world_size) == (list("001112"), 6)


def test_an_elastic_jobs_size_is_not_taken_to_be_one_hosts(tmp_path):
    path = export_of([0, 1], arguments=["--nnodes=1:4", "--nproc-per-node=2"]).save(tmp_path / "a.sqlite")
    assert warns(rankwise.analyze(path), "No export gives the job's size")
    assert warns(rankwise.analyze(save(tmp_path / "b.sqlite.gz", path.read_bytes())), "No export gives the job's size")


def test_without_numbers_the_hosts_go_in_order_and_a_warning_says_so(tmp_path):
    for name, host in (("a", "node10"), ("b", "node9")):
        export_of([0, 1], host=host).save(tmp_path / f"{name}.sqlite")
    result = rankwise.analyze(tmp_path)
    assert [rank.host for rank in result.ranks] == ["node9", "node9", "node10", "node10"]
    assert result.collectives.groups[0].ranks == (0, 1, 2, 3)
    assert warns(result, "do not give the ranks' numbers")
    assert warns(result, "taken to be 4 ranks")


def test_files_of_single_ranks_go_by_their_names_where_each_calls_its_device_0(tmp_path):
    for rank in range(3):
        export_of([0], first_pid=500 - rank).save(tmp_path / f"profile_rank{rank}.sqlite")
    assert files_by_rank(rankwise.analyze(tmp_path)) == {rank: f"profile_rank{rank}.sqlite" for rank in range(3)}


def test_a_damaged_hosts_ranks_are_missing_and_not_forgotten(tmp_path):
    export_of([0, 1]).save(tmp_path / "node0.sqlite")
    whole = export_of([0, 1], host="node1").save(tmp_path / "node1.sqlite")
    whole.write_bytes(whole.read_bytes()[:9000])
    result = rankwise.analyze(tmp_path)
    assert result.missing_ranks == (2, 3)
    assert warns(result, "node1.sqlite cannot be read: it is damaged or cut short")


@pytest.mark.parametrize("later_s", [2, 600])
def test_two_runs_in_one_folder_are_two_jobs(tmp_path, later_s):
    export_of([0, 1]).save(tmp_path / "before.sqlite")
    export_of([0, 1], first_pid=900, epoch_ns=ExportWriter().epoch_ns + later_s * SECOND_NS).save(
        tmp_path / "then.sqlite"
    )
    with pytest.raises(rankwise.MixedJobsError, match="holds 2 different jobs"):
        rankwise.analyze(tmp_path)
    assert set(files_by_rank(rankwise.analyze(tmp_path, job=2)).values()) == {
        "then.sqlite (process 900)",
        "then.sqlite (process 901)",
    }


def test_jobs_that_ran_at_once_are_kept_apart(tmp_path):
    for host in ("a", "b"):
        export_of([0, 1], host=host, arguments=["--nproc-per-node=2"]).save(tmp_path / f"{host}.sqlite")
    with pytest.raises(rankwise.MixedJobsError, match="holds 2 different jobs"):
        rankwise.analyze(tmp_path)
    assert {rank.host for rank in rankwise.analyze(tmp_path, job=2).ranks} == {"b"}


def test_a_world_size_below_one_hosts_ranks_counts_hosts(tmp_path):
    path = export_of(range(4), variables={"RANK": 1, "WORLD_SIZE": 2}).save(tmp_path / "a.sqlite")
    assert rankwise.analyze(path).missing_ranks == (0, 1, 2, 3)


@pytest.mark.parametrize(("hosts", "missing"), [(2, ()), (1, (2, 3))])
def test_a_world_size_with_no_rank_counts_ranks(tmp_path, hosts, missing):
    for host in range(hosts):
        variables = {"WORLD_SIZE": 4, "SLURM_PROCID": host}
        export_of([0, 1], host=f"node{host}", variables=variables).save(tmp_path / f"{host}.sqlite")
    result = rankwise.analyze(tmp_path)
    assert (result.world_size, result.missing_ranks) == (4, missing)
    assert not warns(result, "job's size")


@pytest.mark.parametrize("names", [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("PMI_RANK", "PMI_SIZE")])
def test_a_lone_task_does_not_give_the_jobs_size(tmp_path, names):
    path = export_of([0, 1], variables=dict(zip(names, (0, 1), strict=True))).save(tmp_path / "a.sqlite")
    assert warns(rankwise.analyze(path), "No export gives the job's size")


def test_a_communicator_is_not_the_world_if_another_reaches_beyond_it(tmp_path):
    export = export_of([0, 1], init=lambda device: (77, 2, device))
    assert not warns(rankwise.analyze(export.save(tmp_path / "whole" / "a.sqlite")), "job's size")
    export = export_of([0, 1], init=lambda device: (77, 2, device))
    for pid in (100, 101):
        export.nccl(pid, "ncclAllReduce", 50, 60, collective_blob(pid, 4000))
    assert warns(rankwise.analyze(export.save(tmp_path / "part" / "a.sqlite")), "No export gives the job's size")


def test_a_process_with_several_devices_is_said_to_be_one_rank(tmp_path):
    export = ExportWriter()
    for device in range(2):
        export.kernel(5, "gemm", 0, 100, device, device=device)
    assert warns(rankwise.analyze(export.save(tmp_path / "a.sqlite")), "A process drives 2 devices")


def test_a_copy_of_an_export_adds_no_ranks(tmp_path):
    for name in ("a", "a copy"):
        export_of([0, 1]).save(tmp_path / f"{name}.sqlite")
    result = rankwise.analyze(tmp_path)
    assert result.world_size == 2
    assert warns(result, "is a copy of")
