"""The isolator network/ports. It destroys an executor that listens on a port that its container does not hold."""

import os
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest
from client import Executor, Scheduler, ports, scalar, until

ENFORCING = {"isolation": "network/ports", "enforce_container_ports": True, "container_ports_watch_interval": "20ms"}
# Long enough for several checks.
CHECKS_SECONDS = 0.5
OFFERED, NOT_OFFERED = 31900, 30900

# A child of the executor. It opens a socket for each file named open-FAMILY-TYPE-PORT, and renames the file.
LISTENER = """
import os, pathlib, socket, time
pathlib.Path("pid").write_text(str(os.getpid()))
held = []
while True:
    for file in pathlib.Path().glob("open-*"):
        family, kind, port = map(int, file.name.split("-")[1:])
        held.append(socket.socket(family, kind))
        held[-1].bind(("::1" if family == socket.AF_INET6 else "127.0.0.1", port))
        if kind == socket.SOCK_STREAM:
            held[-1].listen()
        file.rename("opened")
    time.sleep(0.02)
"""


def start(cluster, **flags):
    executor = Executor(Scheduler(cluster.start_master()))
    cluster.start_agent(**ENFORCING | flags)
    command = executor.info["command"]
    command["value"] = f"{shlex.join([sys.executable, '-c', LISTENER])} & {command['value']}"
    executor.run()
    return executor


def listen(executor, port, family=socket.AF_INET, kind=socket.SOCK_STREAM):
    request = Path(executor.env["MESOS_DIRECTORY"], f"open-{family:d}-{kind:d}-{port}")
    request.touch()
    until("the socket", lambda: not request.exists() or not executor.alive())


def assert_survives(executor):
    assert executor.scheduler.stream.silent("UPDATE", CHECKS_SECONDS) and executor.alive()


def assert_destroyed(executor, port):
    status = executor.scheduler.status("t")
    assert (status["state"], status["reason"]) == ("TASK_FAILED", "REASON_CONTAINER_LIMITATION")
    assert status["message"].endswith(f" is listening on unallocated port(s): [{port}-{port}]")
    assert [it["ranges"] for it in status["limitation"]["resources"]] == [ports(port, port)["ranges"]]
    until("the executor to be gone", lambda: not executor.alive())


@pytest.mark.parametrize("family", [socket.AF_INET, socket.AF_INET6], ids=["IPv4", "IPv6"])
def test_any_port_counts_even_on_loopback_but_only_for_tcp(cluster, family):
    executor = start(cluster)
    listen(executor, NOT_OFFERED, family, socket.SOCK_DGRAM)
    assert_survives(executor)
    listen(executor, NOT_OFFERED + 1, family)
    assert_destroyed(executor, NOT_OFFERED + 1)


def test_a_tasks_port_covers_the_whole_executor_until_that_task_ends(cluster):
    executor = start(cluster)
    task = executor.task("u", resources=[scalar("cpus", 0.1), ports(OFFERED, OFFERED)])
    executor.scheduler.launch(executor.scheduler.offer(), task)
    executor.stream.take("LAUNCH")
    listen(executor, OFFERED)
    assert_survives(executor)
    executor.update("u", "TASK_FINISHED")
    assert_destroyed(executor, OFFERED)


@pytest.mark.parametrize(
    ("flags", "ignored", "watched"),
    [
        ({"check_agent_port_range_only": True}, NOT_OFFERED, OFFERED),
        ({"container_ports_isolated_range": "[30000-30999]"}, OFFERED, NOT_OFFERED),
    ],
    ids=["the agent's range", "a given range"],
)
def test_only_a_range_may_be_watched(cluster, flags, ignored, watched):
    executor = start(cluster, **flags)
    listen(executor, ignored)
    assert_survives(executor)
    listen(executor, watched)
    assert_destroyed(executor, watched)


def test_a_process_that_has_left_the_executors_cgroup_does_not_count(cluster):
    freezer = Path("/sys/fs/cgroup/freezer")
    hierarchy = freezer if freezer.exists() else freezer.parent
    cgroup = Path(f"{hierarchy}{os.environ.get('MESOLET_CGROUP_ROOT', '')}/conformance-{os.getpid()}")
    executor = start(cluster)
    listen(executor, NOT_OFFERED, kind=socket.SOCK_DGRAM)
    listener = int(Path(executor.env["MESOS_DIRECTORY"], "pid").read_text())
    cgroup.mkdir(parents=True)
    try:
        (cgroup / "cgroup.procs").write_text(str(listener))
        listen(executor, OFFERED)
        assert_survives(executor)
    finally:
        os.kill(listener, signal.SIGKILL)
        until("the listener to end", lambda: not (cgroup / "cgroup.procs").read_text())
        cgroup.rmdir()


def test_without_enforcement_nothing_is_destroyed(cluster):
    executor = start(cluster, enforce_container_ports=False)
    listen(executor, OFFERED)
    assert_survives(executor)
