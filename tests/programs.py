"""System programs that some tests need. They skip without them, unless RANKWISE_REQUIRE_PROGRAMS is set."""

import os
import shutil
import socket
import time

import pytest


def program(*names):
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    reason = f"{names[0]} is not on PATH"
    return pytest.fail(reason) if os.environ.get("RANKWISE_REQUIRE_PROGRAMS") else pytest.skip(reason)


def free_ports(number):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(number)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.05)
