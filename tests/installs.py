"""Installs rankwise into clean environments outside the checkout, and uses it there. It needs only Python and git.

python -m tests.installs [wheel] [git] [EXTRA...]
"""

import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
TORCH = next(each for each in EXTRAS.pop("dev") if each.startswith("torch=="))

PRELUDE = f"""
import os, subprocess, sys
from pathlib import Path
import rankwise
assert Path(rankwise.__file__).is_relative_to(sys.prefix)
TRACES = {str(ROOT / "examples/slow_loader")!r}

def cli(*words, status=0):
    done = subprocess.run([Path(sys.executable).with_name("rankwise"), *words], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr
"""
BASE = """
import importlib.util
assert importlib.util.find_spec("torch") is None
assert cli("analyze", TRACES, "--html", "report.html").startswith("Rank 2's data loader")
assert "<script" in Path("report.html").read_text()
Path("job.log").write_text("torch.OutOfMemoryError: CUDA out of memory.")
assert "device_out_of_memory" in cli("logs", "job.log")
for words in (["bench"], ["history", "check"], ["checkpoint", "verify", "."], ["analyze", TRACES, "--export", "out"]):
    assert "pip install 'rankwise[" in cli(*words, status=2)
"""
NORM = """
import torch
x = torch.randn(4, 8)
torch.testing.assert_close(rankwise.kernels.rms_norm(x), torch.nn.functional.rms_norm(x, (8,), eps=1e-6))
"""
USES = {
    "torch": """
import torch
assert "all_reduce" in cli("bench", "--sizes", "1K")
assert rankwise.parallel.check_rules("neg.default").ok
with torch.no_grad(), rankwise.graph.ParallelExecutor(torch.nn.ReLU(), (torch.ones(1),)) as executor:
    assert executor(torch.ones(1)) == 1
with rankwise.profile("traces", skip=1, steps=2) as profile:
    for _ in range(4):
        torch.ones(9).sum(), profile.step()
assert rankwise.analyze("traces").steps == 2
""",
    "comms": """assert "shared_memory" in cli("bench", "--ops", "fused_all_reduce", "--sizes", "1K", "--json")""",
    "kernels": NORM,
    "triton": 'os.environ.update(RANKWISE_KERNELS="triton", TRITON_INTERPRET="1")' + NORM,
    "checkpoint": """
import torch
rankwise.checkpoint.save({"x": torch.ones(3)}, "saved")
assert "Wrote 1 tensor" in cli("checkpoint", "export", "saved", "-o", "x.safetensors")
""",
    "embedding": """
import torch
with rankwise.embedding.Table("table", dim=4) as table:
    table.put(torch.tensor([7]), torch.ones(1, 4))
    rankwise.checkpoint.save({"rows": rankwise.embedding.KVEmbedding(table)}, "saved")
    assert table.get(torch.tensor([7])).sum() == 4
""",
    "plot": 'cli("bench", "--sizes", "1K,4K", "--plot", "sweep.png")\nassert Path("sweep.png").stat().st_size',
    "tables": 'assert rankwise.analyze(TRACES).table("steps").num_rows == 24',
    "remote": """
import functools, http.server, threading, s3fs
handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=TRACES)
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
assert cli("analyze", f"http://127.0.0.1:{server.server_port}/").startswith("Rank 2")
""",
    "history": """
Path("results.csv").write_text("model,latency_ms\\nm,1\\n")
assert "Added 1" in cli("history", "add", "results.csv")
cli("history", "check"), cli("history", "dashboard", "-o", "site")
assert Path("site/index.html").exists()
""",
    "dask": """
from distributed import LocalCluster
with LocalCluster(n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None) as cluster:
    assert cli("analyze", TRACES, "--no-cache", "--scheduler", cluster.scheduler_address).startswith("Rank 2")
""",
}


def try_alone(name, wheel):
    with tempfile.TemporaryDirectory() as folder:
        python = f"{folder}/env/bin/python"
        source = {"wheel": wheel, "git": f"git+{ROOT.as_uri()}"}.get(name, f"{wheel}[{name}]")
        needs_torch = any(each.startswith("torch") for each in EXTRAS.get(name, ()))
        for command in (
            [sys.executable, "-m", "venv", "env"],
            [python, "-m", "pip", "install", "--quiet", "--no-compile", source, *[TORCH] * needs_torch],
            [python, "-I", "-c", PRELUDE + (USES[name] if name in EXTRAS else BASE)],
        ):
            subprocess.run(command, cwd=folder, check=True)


def main():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
        for name in sys.argv[1:] or ["wheel", "git", *EXTRAS]:
            try_alone(name, *Path(folder).glob("*.whl"))
            print(f"{name} installs and works alone.", flush=True)


if __name__ == "__main__":
    main()
