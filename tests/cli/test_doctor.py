import json
import os
import subprocess
import sys

import pytest

import rankwise
from tests.node_trees import Tree


def test_the_json_and_the_exit_status_without_torch(cli, tmp_path):
    tree = Tree(tmp_path).nvidia().write({"torch/__init__.py": "raise ImportError"})  # in place of the installed build
    run = {"env": os.environ | tree.environment | {"PYTHONPATH": str(tmp_path)}}
    assert cli("doctor", "--root", tmp_path, **run).returncode == 0
    tree.edit("nvidia-smi -q", "Occurred        : No", "Occurred : Yes")
    result = cli("doctor", "--root", tmp_path, "--json", **run)
    (failed,) = [check for check in json.loads(result.stdout)["checks"] if check["status"] == "fail"]
    assert (result.returncode, failed["id"], bool(failed["why"] and failed["fix"])) == (1, "gpu_health", True)
    assert cli("doctor", "--root", tmp_path, **run).stdout.startswith("node1 fails 1 check: gpu_health.")
    code = "import sys, rankwise; rankwise.node.examine(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_validate_lets_a_job_refuse(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    with pytest.raises(rankwise.node.NodeError, match=r"gloo_address: .*absent0") as caught:
        rankwise.node.validate()
    failed = [check.id for check in caught.value.examination.checks if check.status == "fail"]
    assert rankwise.node.validate(ignore=failed).status == "fail"
    with pytest.raises(rankwise.RankwiseError, match="no check typo"):
        rankwise.node.validate(ignore="typo")


def test_the_odd_nodes_out(cli, tmp_path):
    from rankwise.core.terminal import to_json

    (saved := tmp_path / "saved").mkdir()
    for number in range(5):
        tree = Tree(tmp_path / str(number)).nvidia()
        tree.write(
            {"proc/sys/kernel/hostname": f"node{number}", "proc/meminfo": f"MemTotal: {10**9 + 999 * number} kB"}
        )
        if number == 3:
            tree.edit("nvidia-smi -q", "570.1", "565.2").set(NCCL_IB_HCA="mlx5")
        text = "srun: started\n" + to_json(tree.examine())
        (saved / f"{number}.json").write_bytes(text.encode("utf-16" if number else "utf-8"))
    (saved / "cut.json").write_text(text[:500])
    result = json.loads(cli("doctor", saved, "--json").stdout)
    assert (result["odd_hosts"], "cut.json is damaged" in result["warnings"][0]) == (["node3"], True)
    assert [(each["what"], each["usual"]) for each in result["differences"]] == [
        ("nvidia_driver", "570.1"),
        ("NCCL_IB_HCA", "absent"),
    ]
    assert "no majority" in cli("doctor", saved / "3.json", saved / "4.json").stdout
    assert "two nodes or more" in cli("doctor", saved / "3.json").stderr
