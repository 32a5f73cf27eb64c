"""Two hosts on this machine: namespaces with nothing in common but veth pairs.

Each lasts as long as one idle process, so nothing is left behind.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

INTERFACE, SECOND_INTERFACE = "link0", "link1"
_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"
_HOLD = ["sh", "-c", "mount -t tmpfs tmpfs /dev/shm && echo ready && exec cat"]
_OWN_USERS = os.geteuid() != 0  # a user namespace gives anyone the rights to the others


class Host:
    def __init__(self, stack, prefix):
        holder = subprocess.Popen(
            [*prefix, "--net", "--ipc", "--mount", *_HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.enter_context(holder)
        if (answer := holder.stdout.readline().strip()) != "ready":
            _impossible(answer)
        self.pid = str(holder.pid)
        users = ["--user", "--preserve-credentials"] if _OWN_USERS else []
        self.enter_users = ["nsenter", "--target", self.pid, *users]
        self.enter = [*self.enter_users, "--net", "--ipc", "--mount", f"--wd={os.getcwd()}"]

    def ip(self, command):
        program = shutil.which("ip", path=_PATH)
        subprocess.run([*self.enter, program, *command.split()], check=True, timeout=30)


@contextlib.contextmanager
def one_host():
    for program in ("unshare", "nsenter", "ip"):
        if shutil.which(program, path=_PATH) is None:
            _impossible(f"{program} is missing (util-linux, iproute2)")
    with contextlib.ExitStack() as stack:
        host = Host(stack, ["unshare", *(["--map-root-user"] if _OWN_USERS else [])])
        host.ip("link set lo up")
        yield host


@contextlib.contextmanager
def two_hosts(second_cable=False):
    with one_host() as first, contextlib.ExitStack() as stack:
        second = Host(stack, [*first.enter_users, "unshare"])
        second.ip("link set lo up")
        _lay_cable(first, second, INTERFACE, "10.77.0")
        if second_cable:
            _lay_cable(first, second, SECOND_INTERFACE, "10.77.1")
        yield first, second


def _lay_cable(first, second, interface, subnet):
    try:
        first.ip(f"link add {interface} type veth peer name {interface} netns {second.pid}")
    except subprocess.CalledProcessError:
        _impossible("the kernel makes no veth pair")
    for number, host in enumerate((first, second), 1):
        host.ip(f"address add {subnet}.{number}/24 dev {interface}")
        host.ip(f"link set {interface} up")


def torchrun_on(hosts, command, ranks=1, settings=({}, {})):
    """Gives each host's exit status, and all that they printed."""
    script = Path(__file__).parents[2] / "launch/torchrun-nodes.sh"
    common = os.environ | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    common["TMPDIR"] = "/dev/shm"  # each host has its own
    common.pop("GLOO_SOCKET_IFNAME", None)
    with tempfile.TemporaryFile("a+") as log:
        agents = []
        try:
            for node, (host, own) in enumerate(zip(hosts, settings, strict=True)):
                words = [*host.enter, script, "10.77.0.1", "2", str(node), str(ranks), *command]
                agents.append(subprocess.Popen(words, env=common | own, stdout=log, stderr=log))
            statuses = [agent.wait(300) for agent in agents]
        finally:
            for agent in agents:
                agent.terminate()
                agent.wait(60)
        log.seek(0)
        return statuses, log.read()


def _impossible(reason):
    pytest.skip(f"cannot make network namespaces here: {reason}")
