"""Traces on a real S3-compatible server and a real web server, both on loopback."""

import json
import os
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import s3fs

import rankwise
from tests.handmade import verdicts
from tests.programs import free_ports, program, wait_until


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    weed, folder = program("weed"), tmp_path_factory.mktemp("s3")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "test", "secretKey": "test"}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = dict(
        zip(
            (f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")),
            free_ports(8),
            strict=True,
        )
    )
    command = [
        weed,
        "server",
        "-s3",
        f"-dir={folder}",
        f"-s3.config={folder}/s3.json",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
    ]
    command += [
        "-master.volumeSizeLimitMB=64",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    server = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    address = f"http://127.0.0.1:{ports['s3.port']}"
    store = s3fs.S3FileSystem(key="test", secret="test", endpoint_url=address, skip_instance_cache=True)

    def ready():
        assert server.poll() is None, "the server stopped"
        try:
            store.mkdirs("traces", exist_ok=True)
            store.pipe("traces/ready", b"yes")
        except Exception:
            return False
        return True

    try:
        wait_until(ready, 120)
        settings = {"AWS_ENDPOINT_URL": address, "AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test"}
        yield store, settings | {"AWS_EC2_METADATA_DISABLED": "true"}
    finally:
        server.kill()
        server.wait()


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
