"""Traces on a real S3-compatible server and a real web server, both on loopback."""

import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rankwise
from tests.handmade import verdicts


def test_s3_past_a_thousand_objects(cli, s3, slow_loader, healthy):
    store, settings = s3

    def analyse(url, *options):
        return json.loads(cli("analyze", url, "--json", *options, env=os.environ | settings).stdout)

    def upload(folder):
        store.pipe({f"traces/run/z/{path.name}": path.read_bytes() for path in folder.iterdir()})

    store.pipe({f"traces/run/logs/{index}.txt": b"loss" for index in range(1050)})  # listed before the traces
    upload(slow_loader)
    printed = analyse("s3://traces/run", "--workers", "2")
    assert (printed["verdict"], printed["warnings"]) == (rankwise.analyze(slow_loader).verdict, [])
    assert printed["ranks"][3]["files"] == ["s3://traces/run/z/rank3_trace.json.gz"]
    upload(healthy)
    assert analyse("s3://traces/run/z/rank*.gz")["verdict"] == "No rank holds the job back."


@pytest.mark.parametrize(
    ("url", "secret"), [("s3://traces/nothing", "test"), ("s3://absent/x", "test"), ("s3://traces", "wrong")]
)
def test_s3_refusals_are_one_message(cli, s3, url, secret):
    result = cli("analyze", url, env=os.environ | s3[1] | {"AWS_SECRET_ACCESS_KEY": secret})
    assert (result.returncode, "credentials" in result.stderr) == (2, True)


def test_a_web_server_without_ranges(slow_loader, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=slow_loader)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        result = rankwise.analyze(f"http://user:hunter2@127.0.0.1:{server.server_port}/")
        result.write_timeline(tmp_path / "merged.json")
        server.shutdown()
    assert verdicts(result) == [("straggler", (2,), "data_loading")]
    assert "hunter2" not in str(result.ranks[0].files)


def test_an_unknown_protocol():
    with pytest.raises(rankwise.RankwiseError, match="Cannot list pigeon://loft"):
        rankwise.analyze("pigeon://loft")
