import json

import pytest


def static(index, is_recent):
    return {
        "gpu": index,
        "asic": {"market_name": "AMD Instinct MI300X", "target_graphics_version": "gfx942" if is_recent else "N/A"},
        "bus": {"bdf": f"0000:0{index + 1}:00.0"},
        "ifwi" if is_recent else "vbios": {"name": "N/A", "part_number": "113-M3"},
        "driver": {"version" if is_recent else "driver_version": "6.12.12"},
        "vram": {"size": {"value": 196592, "unit": "MB"}} if is_recent else {"vram_size_mb": 196592},
        "limit": "N/A",
    }


def answer(tree, is_recent, link_type="XGMI"):
    firmware = [{"fw_id": "CP_MEC2", "fw_version": "9"}, {"fw_id": "CP_MEC1", "fw_version": "176"}]
    answers = {
        "static": [static(index, is_recent) for index in (0, 1)],
        "firmware": [{"gpu": 0, "fw_list": "N/A"}, {"gpu": 1, "fw_list": firmware}],
        "topology": [
            {"gpu": own, "links": [{"gpu": gpu, "link_type": "SELF" if gpu == own else link_type} for gpu in (0, 1)]}
            for own in (0, 1)
        ],
    }
    for name, gpus in answers.items():
        text = json.dumps({"gpu_data": gpus} if is_recent else gpus, indent=4)
        tree.answer(f"amd-smi {name} --json", f"WARNING: User is missing the following required groups: render\n{text}")
    return tree


@pytest.mark.parametrize("is_recent", [True, False])
def test_a_node_with_only_amd_smi(tree, is_recent):
    result = answer(tree, is_recent).examine()
    first, second = result.inventory.gpus
    assert (second.name, second.address, second.architecture) == ("AMD Instinct MI300X", "0000:02:00.0", "gfx942")
    assert second.memory_bytes == 206_141_652_992
    assert (first.firmware, second.firmware) == ({"vbios": "113-M3"}, {"vbios": "113-M3", "mec": "176"})
    assert result.inventory.versions["amd_driver"] == "6.12.12"
    checks = {check.id: check for check in result.checks}
    assert checks["vendor_tools"].seen == "amd-smi answers."
    assert checks["gpu_links"].seen == "1 pair on XGMI."
    assert checks["hsa_no_scratch_reclaim"].status == "fail"


@pytest.mark.parametrize(("link_type", "status"), [("PCIE", "warn"), ("N/A", "unknown")])
def test_other_links(tree, link_type, status):
    assert answer(tree, True, link_type).checks()["gpu_links"].status == status


@pytest.mark.parametrize("text", ["", "[1]", '{"gpu_data": 3}', '[{"gpu": [], "asic": 1}]', '[{"gpu": 0, "as'])
def test_garbled_output_passes_nothing(tree, text):
    assert tree.answer("amd-smi", text).checks()["vendor_tools"].status == "unknown"


def test_rocm_smis_missing_values_are_not_taken_for_values(tree):
    card = {"Card Series": "N/A", "Device Name": "Instinct MI210", "PCI Bus": "N/A", "VBIOS version": "N/A"}
    (gpu,) = tree.answer("rocm-smi", json.dumps({"card0": card})).examine().inventory.gpus
    assert (gpu.name, gpu.address, gpu.architecture, gpu.firmware) == ("Instinct MI210", None, "gfx90a", {})
