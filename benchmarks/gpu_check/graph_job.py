"""Warms a model up and captures it for each batch size, as a server does, and then replays. Argument: DEVICE.

Under `rankwise record` each call of the model is a step, so the window opens and closes among the captures. On a CPU
nothing can be captured, and the model is simply called again.
"""

import hashlib
import statistics
import sys
import time

import torch
from torch import nn

from benchmarks.gpu_check.running import report


def captured(model, batch):
    """A function that runs the model on that batch."""
    if batch.is_cpu:
        model(batch)
        return lambda: model(batch)
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model(batch)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = model(batch)

    def replay():
        graph.replay()
        return output

    return replay


@torch.no_grad()
def main(device):
    torch.manual_seed(0)
    width = 1024 if device == "cuda" else 32
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(8))).to(device).eval()
    began = time.perf_counter()
    runs = [captured(model, torch.randn(size, width).to(device)) for size in range(1, 21)]
    capture_s, times, digest = time.perf_counter() - began, [], hashlib.sha256()
    for _ in range(20):
        began = time.perf_counter()
        outputs = [run().cpu() for run in runs]
        times.append(time.perf_counter() - began)
        digest.update(torch.cat(outputs).numpy().tobytes())
    report(
        digest=digest.hexdigest(),
        capture_s=capture_s,
        replay_ms=1000 * statistics.median(times),
        peak_memory_bytes=torch.cuda.max_memory_allocated() if device == "cuda" else None,
    )


if __name__ == "__main__":
    main(sys.argv[1])
