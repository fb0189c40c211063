"""A real S3-compatible server on loopback."""

import json
import subprocess

import s3fs

from tests.programs import free_ports, program, wait_until


def s3_server(folder):
    """Yields a client, and the environment that reaches the bucket `traces`."""
    weed = program("weed")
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
            # A new server takes one write, and holds the next for 15 s while it adds volumes. The client times out and
            # sends it again, and the first request may still land seconds later. In a test that would undo a removal.
            for _ in range(2):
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
