import gzip
import json
from collections import Counter
from decimal import Decimal

import torch
from torch import nn

import rankwise
from rankwise.capture import pack
from rankwise.records.trace_notes import CallNote, Notes, unpacked_paths
from tests.handmade import kernel, launch, save, span, step, trace

NO_NOTES = Notes({"version": 1}, [], [], [], None)


def events_of(text):
    return Counter(
        json.dumps(each, sort_keys=True, default=str) for each in json.loads(text, parse_float=Decimal)["traceEvents"]
    )


def test_a_transformers_trace_shrinks_16_times_and_keeps_every_digit(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 4)
    optimiser = torch.optim.AdamW(model.parameters())
    with torch.profiler.profile() as profiler:
        for _ in range(4):
            model(torch.randn(2, 8, 32)).sum().backward()
            optimiser.step()
    profiler.export_chrome_trace(str(raw := tmp_path / "raw.json"))
    pack.pack(raw, NO_NOTES, packed := tmp_path / "packed.json.gz")
    assert events_of(gzip.decompress(packed.read_bytes())) == events_of(raw.read_bytes())
    assert raw.stat().st_size > 16 * packed.stat().st_size


def test_a_large_trace_with_an_unescaped_name_becomes_valid_json(tmp_path, monkeypatch):
    monkeypatch.setattr(pack, "_MEMBER_BYTES", 100_000)
    events = [span("user_annotation", f"part {number} QUOTE", number, 1) for number in range(6000)]
    raw = save(tmp_path / "raw.json", json.dumps(trace(events)).replace("77 QUOTE", '77 "q" r').encode())
    pack.pack(raw, NO_NOTES, packed := tmp_path / "packed.json.gz")
    names = [each["name"] for each in json.loads(gzip.decompress(packed.read_bytes()))["traceEvents"]]
    assert (len(names), names[77]) == (6000, 'part 77 "q" r')


def test_a_cut_export_is_kept_as_it_is_with_a_warning(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("os.nice", int)
    raw, notes = unpacked_paths(target := tmp_path / "rank0_trace.json.gz")
    raw.write_text(json.dumps(trace([step(1, 0, 9)] * 9))[:-50])
    notes.write_text(json.dumps(NO_NOTES._asdict()))
    pack.main(str(target))
    assert [path.name for path in tmp_path.iterdir()] == ["rank0_trace.json"]
    assert "full disk" in capsys.readouterr().err


def nccl_rank(rank):
    """An all-reduce and a batch of a send and a recv in each step. PyTorch's own numbers are the same for all."""
    host, device, calls = [], [], []
    for number in range(6):
        at = number * 10_000
        host.append(step(number, at, 10_000))
        ids = [f"{number:08x}{end:08x}" for end in (9, rank, 1 - rank)]
        for index, (kind, name) in enumerate((("all_reduce", "allreduce"), ("send", "send"), ("recv", "recv"))):
            start, own = at + 100 * index + 10, len(calls) + 1
            described = {"External id": own, "Collective name": name, "Seq": 1, "Process Group Name": "0"}
            host += [span("cpu_op", f"c10d::{name}", start, 50), span("cpu_op", f"rankwise.call#{own}", start + 1, 1)]
            host.append(span("cpu_op", "record_param_comms", start + 5, 40, **described))
            calls.append(CallNote(own, ids[index], kind, "0", 4000, 1 - rank if index else None, 0, 0, 0, 1))
        host += [launch(at + 20, 2 * number), span("user_annotation", "nccl:all_reduce", at + 18, 20)]
        host += [span("user_annotation", "nccl:coalesced", at + 400, 30), launch(at + 410, 2 * number + 1)]
        link = {"correlation": 2 * number, "External id": len(calls) - 2}
        device.append(kernel("ncclDevKernel_AllReduce", at + 50, 1000, 20, **link))
        device.append(kernel("ncclDevKernel_SendRecv", at + 2000, 1000, 21, correlation=2 * number + 1))
    return trace(host + device, rank, 2), NO_NOTES._replace(
        calls=calls, facts={"groups": [{"name": "0", "ranks": [0, 1]}]}
    )


def test_nccls_kernels_and_batches_are_matched_by_our_ids_where_pytorchs_collide(tmp_path):
    for rank in range(2):
        content, notes = nccl_rank(rank)
        pack.pack(save(tmp_path / ".raw", content), notes, packed := tmp_path / f"rank{rank}_trace.json.gz")
    kernels = [
        each for each in json.loads(gzip.decompress(packed.read_bytes()))["traceEvents"] if "AllR" in each["name"]
    ]
    assert [each["args"]["comms_id"] for each in kernels] == [f"{number:08x}00000009" for number in range(6)]
    collectives = rankwise.analyze(tmp_path).collectives
    assert (collectives.matched, collectives.unmatched) == (18, 0)
    assert {row.size_bytes for row in collectives.bandwidth} == {4000}
