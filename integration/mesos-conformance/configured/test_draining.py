"""A drain, as the agent carries it out."""

import pytest
from client import Executor, Scheduler, until
from principals import Operator


def seconds(count):
    return {"grace_period": {"nanoseconds": count * 10**9}}


@pytest.fixture
def agent(cluster):
    cluster.start_master()
    return cluster.start_agent(executor_reregistration_timeout="2secs")


@pytest.fixture
def operator(cluster, agent):
    return Operator(cluster.master)


@pytest.fixture
def scheduler(cluster, agent):
    return Scheduler(cluster.master)


def change(operator, kind, **more):
    operator.ask(kind, {"agent_id": operator.agent()["agent_info"]["id"]} | more)


def drain_state(operator):
    return operator.agent()["drain_info"]["state"]


def launch_more(executor, *tasks):
    executor.scheduler.launch(executor.scheduler.offer(), *tasks)
    for _ in tasks:
        executor.stream.take("LAUNCH")


def test_an_idle_executor_makes_a_reactivated_agent_drop_every_frameworks_launches(cluster, agent, operator, executor):
    executor.run()
    executor.update("t", "TASK_FINISHED")
    executor.scheduler.acknowledge(executor.scheduler.status("t"))
    change(operator, "DRAIN_AGENT")
    until("the master to call it drained", lambda: drain_state(operator) == "DRAINED")
    executor.scheduler.call("SUPPRESS")
    change(operator, "REACTIVATE_AGENT")
    other = Executor(Scheduler(cluster.master))
    other.scheduler.launch(other.scheduler.offer(), other.task("u"))
    status = other.scheduler.acknowledge(other.scheduler.status("u"))
    assert (status["state"], status["reason"]) == ("TASK_DROPPED", "REASON_AGENT_DRAINING")
    assert "drain_info" not in operator.agent(), "only the agent knows that it still drains"
    assert executor.stream.silent("SHUTDOWN", 0) and executor.alive()

    executor.die()
    until("the agent's drain to end", lambda: "drain_config" not in Operator(agent.address).ask("GET_AGENT"))
    assert other.run("v")["state"] == "TASK_RUNNING"


@pytest.mark.parametrize(
    ("maximum", "expected"),
    [({}, [None, None, None, None]), ({"max_grace_period": {"seconds": 30}}, [seconds(30), None, None, seconds(30)])],
    ids=["no maximum", "a maximum"],
)
def test_a_kill_has_a_policy_only_if_that_shortens_the_tasks_own(operator, executor, maximum, expected):
    executor.run("none")
    own = {"shorter": 20, "equal": 30, "longer": 40}
    launch_more(executor, *[executor.task(name, kill_policy=seconds(count)) for name, count in own.items()])
    change(operator, "DRAIN_AGENT", **maximum)
    kills = [
        executor.stream.take("KILL", lambda it, name=name: it["task_id"]["value"] == name) for name in ["none", *own]
    ]
    assert [kill.get("kill_policy") for kill in kills] == expected


def test_only_killing_and_killed_get_the_drains_reason(operator, scheduler, executor):
    executor.run()
    launch_more(executor, executor.task("u"))
    change(operator, "DRAIN_AGENT")
    executor.stream.take("KILL")
    for task, state, reason in [
        ("t", "TASK_KILLING", "REASON_AGENT_DRAINING"),
        ("t", "TASK_KILLED", "REASON_AGENT_DRAINING"),
        ("u", "TASK_FAILED", "REASON_COMMAND_EXECUTOR_FAILED"),
    ]:
        assert drain_state(operator) == "DRAINING"
        executor.update(task, state, reason="REASON_COMMAND_EXECUTOR_FAILED")
        status = scheduler.acknowledge(scheduler.status(task))
        assert (status["state"], status["reason"]) == (state, reason)
    until("the drain to end", lambda: drain_state(operator) == "DRAINED")


def test_with_mark_gone_killing_is_terminal_and_its_acknowledgement_ends_the_agent(operator, scheduler, executor):
    agent_id = executor.run(kill_policy=seconds(300))["agent_id"]
    change(operator, "DRAIN_AGENT", mark_gone=True)
    executor.stream.take("KILL")
    executor.update("t", "TASK_KILLING")
    status = scheduler.status("t")
    assert (status["state"], status["reason"]) == ("TASK_GONE_BY_OPERATOR", "REASON_AGENT_DRAINING")
    assert executor.stream.silent("SHUTDOWN", 0.2) and executor.alive()
    scheduler.acknowledge(status)
    executor.stream.take("SHUTDOWN")
    assert scheduler.stream.take("FAILURE") == {"agent_id": agent_id}
    until("the executor to be killed, within the task's grace period", lambda: not executor.alive())


def test_with_mark_gone_a_task_that_stays_running_keeps_the_agent(operator, scheduler, executor):
    executor.run()
    change(operator, "DRAIN_AGENT", mark_gone=True)
    executor.stream.take("KILL")
    executor.update("t", "TASK_RUNNING", message="stopping")
    assert scheduler.acknowledge(scheduler.status("t"))["state"] == "TASK_RUNNING"
    assert executor.stream.silent("SHUTDOWN", 0.2) and drain_state(operator) == "DRAINING"
    executor.update("t", "TASK_KILLED")
    assert scheduler.status("t")["state"] == "TASK_GONE_BY_OPERATOR"


def test_mark_gone_changes_no_state_for_a_framework_that_is_not_partition_aware(cluster, operator):
    scheduler = Scheduler(cluster.master, capabilities=[{"type": "MULTI_ROLE"}, {"type": "TASK_KILLING_STATE"}])
    executor = Executor(scheduler)
    executor.run()
    change(operator, "DRAIN_AGENT", mark_gone=True)
    executor.stream.take("KILL")
    executor.update("t", "TASK_KILLING")
    assert scheduler.status("t")["state"] == "TASK_KILLING"


def test_an_agent_still_drains_after_reactivation_and_a_restart(agent, operator, scheduler, executor):
    executor.run()
    change(operator, "DRAIN_AGENT")
    executor.stream.take("KILL")
    executor.update("t", "TASK_KILLED")
    scheduler.acknowledge(scheduler.status("t"))
    until("the master to call it drained", lambda: drain_state(operator) == "DRAINED")
    change(operator, "REACTIVATE_AGENT")
    own = Operator(agent.address)
    until("the acknowledgement to arrive", lambda: own.ask("GET_TASKS")["completed_tasks"])
    agent.restart()
    until("a new subscription", lambda: executor.subscribe().status == 200)
    until("the end of recovery", lambda: own.post("GET_HEALTH") == 200)
    assert "drain_config" in own.ask("GET_AGENT")


def test_a_teardown_does_not_end_a_drain_until_it_is_asked_for_again(agent, operator, scheduler, executor):
    executor.run()
    change(operator, "DRAIN_AGENT")
    executor.stream.take("KILL")
    scheduler.teardown()
    until("the agent's drain to end", lambda: "drain_config" not in Operator(agent.address).ask("GET_AGENT"))
    assert drain_state(operator) == "DRAINING"
    change(operator, "DRAIN_AGENT")
    until("the drain to end", lambda: drain_state(operator) == "DRAINED")
