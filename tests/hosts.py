"""Several hosts on one machine: network namespaces on a bridge. Making them needs root and iproute2."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from tests.programs import program

WORLD = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "eth0"}


@contextmanager
def hosts(count):
    """Yields a function that gives the arguments which run a command on one of them."""
    ip, _ = program("ip"), program("tc")
    *names, switch = (f"rankwise{os.getpid()}-{name}" for name in (*range(count), "switch"))

    def inside(index, command=""):
        return [ip, "netns", "exec", (*names, switch)[index], *command.split()]

    try:
        if subprocess.run([ip, "netns", "add", switch], capture_output=True).returncode:
            pytest.skip("making a network namespace needs root")
        commands = [inside(count, "ip link add name switch up type bridge")]
        for index, name in enumerate(names):
            cable = f"ip link add name port{index} up master switch type veth peer name eth0 netns {name}"
            commands += [
                [ip, "netns", "add", name],
                inside(count, cable),
                inside(index, f"ip address add 10.77.0.{index + 1}/24 dev eth0"),
                *(inside(index, f"ip link set {device} up") for device in ("eth0", "lo")),
            ]
        for command in commands:
            subprocess.run(command, check=True)
        yield inside
    finally:
        for name in (*names, switch):
            subprocess.run([ip, "netns", "delete", name], capture_output=True)
