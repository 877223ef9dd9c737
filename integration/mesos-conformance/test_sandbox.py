"""An executor's processes, user, environment and files, and tasks with no executor."""

import os
import tarfile
from pathlib import Path

import pytest

from client import request, scalar


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    except OSError:
        return False


def test_an_executor_takes_its_children_with_it(executor, tmp_path):
    command = executor.info["command"]
    command["value"] = f"(sleep 200 & echo $! >{tmp_path}/orphan); {command['value']}"
    executor.run()
    orphan = int((tmp_path / "orphan").read_text())
    assert running(orphan)
    executor.die()
    executor.scheduler.status("t")
    assert not running(orphan)


def test_an_executor_inherits_nothing_but_gets_its_own_variables(executor):
    executor.info["command"]["environment"] = {"variables": [{"name": "OWN", "value": "a b"}]}
    executor.start()
    others = {name for name in executor.env if not name.startswith(("MESOS_", "LIBPROCESS_"))}
    assert others - {"PWD", "SHLVL", "_"} == {"OWN", "PATH", "PID"}
    assert executor.env["OWN"] == "a b"


def test_an_executor_runs_as_its_commands_user(executor):
    os.chmod(executor.folder.name, 0o777)
    executor.info["command"]["user"] = "nobody"
    executor.start()
    assert Path(f"/proc/{executor.pid}").owner() == Path(executor.env["MESOS_DIRECTORY"]).owner() == "nobody"


def test_a_task_of_an_unknown_user_is_dropped(scheduler, executor):
    executor.info["command"]["user"] = "no-such-user"
    scheduler.launch(scheduler.offer(), executor.task("t"))
    assert scheduler.status("t")["state"] == "TASK_DROPPED"


def test_a_missing_program_is_an_executor_that_ended(scheduler, executor):
    executor.info["command"] = {"value": "./missing", "shell": False, "arguments": ["missing"]}
    scheduler.launch(scheduler.offer(), executor.task("t"))
    status = scheduler.status("t")
    assert (status["state"], status["reason"]) == ("TASK_FAILED", "REASON_EXECUTOR_TERMINATED")
    assert scheduler.stream.take("FAILURE")["status"] != 0


@pytest.mark.parametrize("cache", [False, True])
def test_an_archive_is_extracted_and_kept_unless_it_is_cached(executor, tmp_path, cache):
    (tmp_path / "inside").write_text("text")
    with tarfile.open(tmp_path / "archive.tgz", "w:gz") as archive:
        archive.add(tmp_path / "inside", "inside")
    executor.info["command"]["uris"] = [{"value": f"{tmp_path}/archive.tgz", "cache": cache}]
    executor.start()
    sandbox = Path(executor.env["MESOS_DIRECTORY"])
    assert (sandbox / "inside").read_text() == "text"
    assert (sandbox / "archive.tgz").exists() != cache


def test_a_cached_uri_is_fetched_once(scheduler, executor, tmp_path):
    source = tmp_path / "file"
    source.write_text("first")
    executor.info["command"]["uris"] = [{"value": str(source), "cache": True, "output_file": "deep/copy"}]
    executor.run()
    executor.die()
    scheduler.acknowledge(scheduler.status("t"))
    executor.report.unlink()
    source.write_text("later")
    executor.info["executor_id"] = {"value": "second"}
    executor.start("u")
    assert Path(executor.env["MESOS_DIRECTORY"], "deep/copy").read_text() == "first"


def test_only_sandboxes_can_be_read(scheduler, executor, tmp_path):
    def read(path):
        call = {"type": "READ_FILE", "read_file": {"path": str(path), "offset": 0}}
        return request(executor.env["MESOS_AGENT_ENDPOINT"], "/api/v1", call, {})

    executor.run()
    sandbox, outside = Path(executor.env["MESOS_DIRECTORY"]), tmp_path / "outside"
    outside.write_text("private")
    (sandbox / "link").symlink_to(outside)
    assert read(f"/frameworks/{scheduler.id['value']}/executors/executor/runs/latest/stderr") == 200
    assert read(sandbox.with_name("latest") / "stderr") == 200
    assert (read(sandbox / "missing"), read(outside)) == (404, 404)
    assert (read(sandbox), read(sandbox / "link"), read(f"{sandbox}{'/..' * 20}{outside}")) == (400, 400, 400)


def test_an_update_of_an_unknown_task_is_forwarded_but_never_acknowledged(scheduler, executor):
    executor.run()
    sent = executor.update("stranger", "TASK_KILLED")
    assert scheduler.acknowledge(scheduler.status("stranger"))["uuid"] == sent["uuid"]
    assert executor.stream.silent("ACKNOWLEDGED", 0.5)


def test_an_update_after_the_terminal_one_is_acknowledged_but_not_forwarded(scheduler, executor):
    executor.run()
    executor.update("t", "TASK_FINISHED")
    executor.stream.take("ACKNOWLEDGED")
    late = executor.update("t", "TASK_FAILED")
    assert executor.stream.take("ACKNOWLEDGED")["uuid"] == late["uuid"]
    assert scheduler.acknowledge(scheduler.status("t"))["state"] == "TASK_FINISHED"
    assert scheduler.stream.silent("UPDATE", 0.5)


def test_a_task_that_never_reached_its_executor_has_no_container_status(scheduler, executor):
    scheduler.launch(scheduler.offer(), executor.task("t"))
    assert executor.pid
    scheduler.call("KILL", {"task_id": {"value": "t"}})
    assert "container_status" not in scheduler.status("t")


def test_tasks_with_only_a_command_finish_fail_and_are_killed(scheduler):
    def task(name, command):
        resources = [scalar("cpus", 0.1), scalar("mem", 64)]
        return {"name": name, "task_id": {"value": name}, "resources": resources, "command": {"value": command}}

    def states(name, count):
        return [scheduler.acknowledge(scheduler.status(name))["state"] for _ in range(count)]

    scheduler.launch(scheduler.offer(), task("good", "true"), task("bad", "exit 7"), task("long", "sleep 200"))
    assert states("good", 3) == ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"]
    assert states("bad", 3)[-1] == "TASK_FAILED"
    assert states("long", 2)[-1] == "TASK_RUNNING"
    scheduler.call("KILL", {"task_id": {"value": "long"}})
    assert states("long", 2) == ["TASK_KILLING", "TASK_KILLED"]


def test_the_cause_of_a_failed_fetch_is_in_the_sandbox_and_not_in_the_status(scheduler, executor, tmp_path):
    executor.run()
    executors, missing = Path(executor.env["MESOS_DIRECTORY"]).parents[2], f"{tmp_path}/missing"
    executor.info["executor_id"] = {"value": "second"}
    executor.info["command"]["uris"] = [{"value": missing}]
    scheduler.launch(scheduler.offer(), executor.task("u"))
    start, container, end = scheduler.status("u")["message"].split("'")
    assert start == "Failed to launch container: Failed to fetch all URIs for container "
    assert end == ": exited with status 1"
    assert f"Failed to fetch '{missing}'" in (executors / "second/runs" / container / "stderr").read_text()
