"""The speed of `rankwise logs` on 1 GB, beside `grep` looking for a few words in the same file.

    python -m benchmarks.logs

Target: 100 MB/s.
"""

import gzip
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZE = 10**9
USUAL = [
    "[rank{rank}]: step {step} | loss {value:.4f} | lr 3.0e-04 | grad_norm {value:.3f} | tokens/s {step}",
    "node{rank}:{step}:{step} [0] NCCL INFO Channel 0{rank}/0 : 0[0] -> 1[1] via P2P/CUMEM/read",
    "2026-01-02T03:04:05.{step}Z test_ops.py::TestCommon::test_errors_{step} PASSED [{value:.4f}s] [ {rank}%]",
    "[{step}/9999] Building CXX object caffe2/CMakeFiles/torch_cpu.dir/src/Error{rank}.cpp.o",
]
STYLES = {
    "plain": USUAL,
    "coloured": ["\x1b[32mINFO\x1b[0m " + line for line in USUAL],
    "a flood of errors": [
        *USUAL,
        "[rank{rank}]: RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.1]:{step}",
    ],
    "a flood of warnings": [*USUAL, "WARNING: CUDA out of memory at step {step}, retrying"],
}


def seconds(*command):
    begin = time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return time.perf_counter() - begin, output


def main():
    rng = random.Random(0)
    for style, zipped in [*((each, False) for each in STYLES), ("plain", True)]:
        fields = (
            {"rank": rng.randrange(8), "step": rng.randrange(10**6), "value": rng.random()} for _ in range(100_000)
        )
        block = "".join(rng.choice(STYLES[style]).format(**each) + "\n" for each in fields).encode()
        pack = gzip.compress if zipped else bytes
        with tempfile.TemporaryDirectory() as scratch, (path := Path(scratch, "job.log")).open("wb") as file:
            file.writelines([pack(block)] * (SIZE // len(block) + 1) + [pack(b"[rank5]: KeyError: 'loss'\n")])
            file.flush()
            ours, output = seconds(sys.executable, "-m", "rankwise", "logs", path)
            grep, _ = seconds("zgrep" if zipped else "grep", "-cE", "Error: |out of memory|Xid|FAILED|timeout", path)
        assert "on rank 5: KeyError" in output, output
        print(f"{style}{', gzipped' * zipped}: {SIZE / ours / 1e6:.0f} MB/s; grep {SIZE / grep / 1e6:.0f} MB/s")


if __name__ == "__main__":
    main()
