"""The isolator disk/du. A quota belongs to the executor's container, so breaking it ends every task there."""

import os
from pathlib import Path

import pytest
from client import Executor, Scheduler, scalar, total, until
from principals import create_volume

WATCHING = {"isolation": "disk/du", "container_disk_watch_interval": "20ms"}
# Long enough for several checks.
CHECKS_SECONDS = 0.6


@pytest.fixture
def scheduler(cluster):
    scheduler = Scheduler(cluster.start_master())
    cluster.start_agent(enforce_container_disk_quota=True, **WATCHING)
    return scheduler


def fill(executor, name, mebibytes):
    Path(executor.env["MESOS_DIRECTORY"], name).write_bytes(os.urandom(mebibytes << 20))


def add_task(executor, name, disk):
    executor.scheduler.launch(executor.scheduler.offer(), executor.task(name, resources=[scalar("cpus", 0.1), disk]))


def assert_survives(executor):
    assert executor.scheduler.stream.silent("UPDATE", CHECKS_SECONDS) and executor.alive()


def assert_destroyed(executor, task, quota):
    status = executor.scheduler.status(task)
    assert (status["state"], status["reason"]) == ("TASK_FAILED", "REASON_CONTAINER_LIMITATION_DISK")
    assert status["message"].startswith("Disk usage (") and status["message"].endswith(f"exceeds quota ({quota}MB)")
    assert total(status["limitation"]["resources"], "disk") == quota
    until("the executor to be gone", lambda: not executor.alive())


def test_a_sandbox_has_no_quota_until_one_task_asks_for_disk_and_then_all_tasks_fail(executor):
    executor.run()
    fill(executor, "binary", 3)
    assert_survives(executor)
    add_task(executor, "u", scalar("disk", 2))
    assert_destroyed(executor, "t", 2)
    assert_destroyed(executor, "u", 2)


def test_the_quota_is_the_sum_for_the_executor_and_its_tasks_and_shrinks_when_one_ends(scheduler, executor):
    executor.info["resources"].append(scalar("disk", 2))
    executor.run()
    add_task(executor, "u", scalar("disk", 2))
    executor.stream.take("LAUNCH")
    fill(executor, "file", 3)
    assert_survives(executor)
    executor.update("u", "TASK_FINISHED")
    assert_destroyed(executor, "t", 2)


def test_a_volume_has_its_own_quota_and_breaking_it_fails_all_tasks(scheduler, executor):
    volume = create_volume(scheduler, 3)
    executor.info["resources"].append(scalar("disk", 1))
    executor.run()
    add_task(executor, "u", volume)
    executor.stream.take("LAUNCH")
    fill(executor, "data/first", 2)
    assert_survives(executor)
    fill(executor, "data/second", 2)
    assert_destroyed(executor, "t", 3)


def test_a_volume_gives_the_sandbox_no_quota_and_is_watched_only_while_a_task_holds_it(scheduler, executor):
    volume = create_volume(scheduler, 1)
    executor.run()
    add_task(executor, "u", volume)
    executor.stream.take("LAUNCH")
    data = Path(executor.env["MESOS_DIRECTORY"], "data").resolve()
    fill(executor, "file", 2)
    executor.update("u", "TASK_FINISHED")
    scheduler.acknowledge(scheduler.status("u"))
    (data / "file").write_bytes(os.urandom(2 << 20))
    assert_survives(executor)
    offer = scheduler.offer_where("the volume", lambda free: any("disk" in resource for resource in free))
    scheduler.launch(offer, executor.task("v", resources=[volume]))
    assert_destroyed(executor, "t", 1)


def test_holes_and_the_targets_of_links_do_not_count(executor, tmp_path):
    executor.run(resources=[scalar("disk", 3)])
    sandbox = Path(executor.env["MESOS_DIRECTORY"])
    (tmp_path / "outside").write_bytes(os.urandom(4 << 20))
    (sandbox / "link").symlink_to(tmp_path)
    (sandbox / "sparse").touch()
    os.truncate(sandbox / "sparse", 1 << 30)
    fill(executor, "file", 2)
    os.link(sandbox / "file", sandbox / "same file")
    assert_survives(executor)


@pytest.mark.parametrize("flags", [{}, {"isolation": "posix/cpu", "enforce_container_disk_quota": True}])
def test_a_quota_needs_both_the_isolator_and_the_flag(cluster, flags):
    executor = Executor(Scheduler(cluster.start_master()))
    cluster.start_agent(**WATCHING | flags)
    executor.run(resources=[scalar("disk", 1)])
    fill(executor, "file", 2)
    assert_survives(executor)


def test_a_volume_whose_path_has_a_slash_is_held_but_neither_mounted_nor_measured(scheduler, executor):
    volume = create_volume(scheduler, 1)
    volume["disk"]["volume"]["container_path"] = "/dev/null"
    executor.run()
    add_task(executor, "u", volume)
    executor.stream.take("LAUNCH")
    sandbox = Path(executor.env["MESOS_DIRECTORY"])
    [data] = sandbox.parents[7].glob("volumes/roles/*/*")
    (data / "file").write_bytes(os.urandom(2 << 20))
    assert_survives(executor)
    assert not any(path.resolve() == data for path in sandbox.iterdir())
    assert not any("disk" in resource for resource in scheduler.offer()["resources"])
