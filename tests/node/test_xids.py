import pytest

from rankwise.node.checks.xids import xid_errors

QUERY = "nvidia-smi -q"
LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.1"


def xid(number, bus=2, text="pid=1"):
    return f"NVRM: Xid (PCI:0000:0{bus}:00): {number}, {text}"


def recovered(bus):
    return xid(154, bus, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)")


def run(tree, *lines):
    log = "\n".join(f"[{number:5}.000000] {line}" for number, line in enumerate(lines))
    return xid_errors.run(tree.answer("dmesg", log).node())


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        ([LOADED, xid(119)], "fail"),
        ([xid(119), LOADED], "ok"),
        ([xid(119), LOADED, xid(119)], "fail"),
        ([xid(79, bus=3), LOADED], "fail"),  # that GPU has not come back
        ([xid(119), recovered(2)], "ok"),
        ([xid(119), recovered(1)], "fail"),
        ([xid(119), xid(154, text="GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)")], "fail"),
        ([xid(74), "GPU reset executed: GPU-2, success: true"], "ok"),
        ([xid(74), "GPU reset executed: GPU-2, success: false"], "fail"),
        ([xid(74), "GPU reset executed: GPU-1, success: true"], "fail"),
        ([xid(94), LOADED], "ok"),
    ],
)
def test_an_xid_counts_until_the_log_shows_a_reset(tree, lines, status):
    assert run(tree.nvidia(), *lines).status == status


def test_counts_that_are_back_at_zero_show_a_reset_only_in_persistence_mode(tree):
    assert run(tree.nvidia(), xid(48)).status == "fail"
    tree.edit(QUERY, "Disabled", "Enabled")
    assert run(tree, xid(48)).seen == "Only from before a reset: Xid 48 at 0000:02:00."
    assert run(tree, xid(119)).status == "fail"
    assert run(tree.edit(QUERY, "Uncorrectable            : 0", "Uncorrectable : 1"), xid(48)).status == "fail"


@pytest.mark.parametrize(("action", "status"), [("None", "warn"), ("Reset", "fail")])
def test_the_drivers_own_word_on_recovery(tree, action, status):
    tree.nvidia().edit(QUERY, "    MIG Mode", f"    GPU Recovery Action : {action}\n    MIG Mode")
    assert run(tree, xid(119)).status == status
