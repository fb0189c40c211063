"""How the time of `rankwise.hang` grows with the ranks, where each waits for a message from the one before.

    python -m benchmarks.hang

Target: 8,000 ranks take about 10 times as long as 800.
"""

import pickle
import tempfile
import time
from pathlib import Path

import rankwise

FINISHED_CALLS = 20


def write_chain(folder, ranks, in_pairs):
    """Rank 0 never sends. The messages go through the world's group, which each dump lists, or through pairs."""
    for rank in range(ranks):
        groups = {"0": range(ranks)}
        if in_pairs:
            groups = {str(first + 1): [first, first + 1] for first in (rank - 1, rank) if 0 <= first < ranks - 1}
        group = str(rank) if in_pairs and rank else next(iter(groups))
        common = {"process_group": (group, ""), "pg_id": 0, "input_sizes": [[8]], "input_dtypes": ["Float"]}
        entries = [
            common | {"profiling_name": "nccl:all_reduce", "collective_seq_id": seq + 1, "state": "completed"}
            for seq in range(FINISHED_CALLS)
        ]
        if rank:
            ends = "1<-0" if in_pairs else f"{rank}<-{rank - 1}"
            entries.append(common | {"profiling_name": f"nccl:recv {ends}", "p2p_seq_id": 1})
        config = {name: {"ranks": str(list(members))} for name, members in groups.items()}
        (folder / f"dump_{rank}").write_bytes(pickle.dumps({"entries": entries, "pg_config": config}, 2))


def seconds(ranks, in_pairs):
    with tempfile.TemporaryDirectory() as folder:
        write_chain(Path(folder), ranks, in_pairs)
        times = []
        for _ in range(3):
            begin = time.perf_counter()
            result = rankwise.hang(folder)
            times.append(time.perf_counter() - begin)
    assert result.culprits == (0,), result.verdict
    return min(times)


if __name__ == "__main__":
    for name, pairs in {"in pairs": True, "in the world's group": False}.items():
        small, large = seconds(800, pairs), seconds(8000, pairs)
        print(f"{name}: {small:.2f} s for 800 ranks and {large:.2f} s for 8,000, or {large / small:.1f} times as long")
