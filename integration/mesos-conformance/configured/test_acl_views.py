"""What a missing permission hides. The answer is 200, and looks like that of a cluster with less in it."""

import pytest
from client import ROLE, Executor, Scheduler, total, until
from principals import (
    ADMIN,
    ANY,
    AUTHENTICATING_AGENT,
    AUTHENTICATING_MASTER,
    USER,
    AuthenticatedScheduler,
    Operator,
    acls_without,
    create_volume,
    values,
)

# For each permission, the lists that are empty without it: on the master, and on an agent.
HIDDEN = {
    "view_frameworks": ({"frameworks", "executors", "tasks"}, {"frameworks", "executors", "tasks"}),
    "view_executors": ({"executors"}, {"executors", "tasks"}),
    "view_tasks": ({"tasks"}, {"tasks"}),
    "view_containers": (set(), {"containers"}),
}


def start(cluster, *withheld, **rules):
    master = cluster.start_master(acls=acls_without(*withheld) | rules, **AUTHENTICATING_MASTER)
    return Operator(master, USER), Operator(master, ADMIN)


def empty_lists(state):
    lists = {name: state[f"get_{name}"][name] for name in ("frameworks", "executors")}
    lists["tasks"] = state["get_tasks"].get("tasks") or state["get_tasks"].get("launched_tasks")
    return {name for name, items in lists.items() if not items}


def test_without_view_roles_reservations_and_allocations_are_missing_from_agents_but_not_from_offers(cluster):
    user, admin = start(cluster, "view_roles")
    cluster.start_agent(resources=f"cpus:2;mem:1024;mem({ROLE}):512;disk:1000")
    scheduler = AuthenticatedScheduler(cluster.master, USER)
    create_volume(scheduler, 10, USER)
    Executor(scheduler).run()
    states = [user.ask("GET_STATE"), user.subscribe().take("SUBSCRIBED")["get_state"]]
    for agent in [user.agent(), *[state["get_agents"]["agents"][0] for state in states]]:
        assert (total(agent["total_resources"], "disk"), total(agent["total_resources"], "mem")) == (990, 1024)
        assert total(agent["agent_info"]["resources"], "mem") == 1024
        assert "allocated_resources" not in agent and "offered_resources" not in agent
    assert total(admin.agent()["total_resources"], "disk") == 1000
    assert any("persistence" in resource.get("disk", {}) for resource in scheduler.offer()["resources"])
    assert total(user.ask("GET_FRAMEWORKS")["frameworks"][0]["allocated_resources"], "mem") == 64


def test_a_principal_that_may_see_only_its_own_role_gets_a_smaller_agent(cluster):
    user, _ = start(cluster, view_roles=[{"principals": ANY, "roles": values(ROLE)}])
    events = user.subscribe()
    events.take("SUBSCRIBED")
    cluster.start_agent(resources=f"cpus:2;mem:1024;mem({ROLE}):512;mem(other):256")
    assert total(events.take("AGENT_ADDED")["agent"]["total_resources"], "mem") == 1536
    assert total(user.agent()["total_resources"], "mem") == 1536


@pytest.mark.parametrize("permission", HIDDEN)
def test_a_framework_cannot_see_even_its_own_without_permission(cluster, permission):
    user, admin = start(cluster, permission)
    agent = cluster.start_agent(acls=acls_without(permission), **AUTHENTICATING_AGENT).address
    Executor(AuthenticatedScheduler(cluster.master, USER)).run()
    on_master, on_agent = HIDDEN[permission]
    assert empty_lists(user.subscribe().take("SUBSCRIBED")["get_state"]) == on_master
    for operator, hidden in [(user, on_master), (admin, set()), (Operator(agent, USER), on_agent - {"containers"})]:
        separate = {f"get_{name}": operator.ask(f"GET_{name.upper()}") for name in ("frameworks", "executors", "tasks")}
        assert empty_lists(operator.ask("GET_STATE")) == empty_lists(separate) == hidden
    assert ("containers" not in Operator(agent, USER).ask("GET_CONTAINERS")) == ("containers" in on_agent)


@pytest.mark.parametrize(
    ("permission", "expected"), [("view_frameworks", set()), ("view_tasks", {"FRAMEWORK_ADDED", "FRAMEWORK_REMOVED"})]
)
def test_events_about_what_is_hidden_are_not_sent(cluster, permission, expected):
    events, all_events = (operator.subscribe() for operator in start(cluster, permission))
    cluster.start_agent()
    executor = Executor(AuthenticatedScheduler(cluster.master, USER))
    executor.run()
    executor.scheduler.teardown()
    for kind in ("FRAMEWORK_ADDED", "TASK_ADDED", "TASK_UPDATED", "FRAMEWORK_REMOVED"):
        all_events.take(kind)
    events.silent("FRAMEWORK_REMOVED", 0.2)
    assert {event["type"] for event in events.events} == expected | {"SUBSCRIBED", "HEARTBEAT", "AGENT_ADDED"}


def test_a_hidden_maintenance_schedule_is_empty_while_offers_show_it(cluster):
    user, admin = start(cluster, "get_maintenance_schedules", "get_maintenance_statuses")
    cluster.start_agent()
    admin.agent()
    machine, unavailability = {"hostname": "localhost", "ip": "127.0.0.1"}, {"start": {"nanoseconds": 1}}
    schedule = {"schedule": {"windows": [{"machine_ids": [machine], "unavailability": unavailability}]}}
    admin.ask("UPDATE_MAINTENANCE_SCHEDULE", schedule)
    scheduler = AuthenticatedScheduler(cluster.master, USER)
    assert scheduler.offer()["unavailability"] == unavailability
    (inverse,) = scheduler.stream.take("INVERSE_OFFERS")["inverse_offers"]
    scheduler.call("DECLINE_INVERSE_OFFERS", {"inverse_offer_ids": [inverse["id"]]})
    assert (user.ask("GET_MAINTENANCE_SCHEDULE"), admin.ask("GET_MAINTENANCE_SCHEDULE")) == ({"schedule": {}}, schedule)
    assert user.ask("GET_MAINTENANCE_STATUS") == {"status": {}}
    (draining,) = admin.ask("GET_MAINTENANCE_STATUS")["status"]["draining_machines"]
    (answer,) = draining["statuses"]
    assert (draining["id"], answer["framework_id"], answer["status"]) == (machine, scheduler.id, "DECLINE")


def test_a_subscriber_with_no_permission_at_all_is_not_refused(cluster):
    master = cluster.start_master(acls={"permissive": False})
    events = Operator(master).subscribe()
    assert empty_lists(events.take("SUBSCRIBED")["get_state"]) == {"frameworks", "executors", "tasks"}
    events.take("HEARTBEAT")


def test_one_subscriber_too_many_ends_the_oldest_stream_with_no_error(cluster):
    operator = Operator(cluster.start_master(max_operator_event_stream_subscribers=2))
    streams = []
    for _ in range(3):
        streams.append(operator.subscribe())
        streams[-1].take("SUBSCRIBED")
    until("the oldest stream to end", lambda: streams[0].ended)
    assert {event["type"] for event in streams[0].events} <= {"HEARTBEAT"}
    Scheduler(cluster.master)
    assert all(stream.take("FRAMEWORK_ADDED") for stream in streams[1:])


@pytest.mark.parametrize("withheld", ["view_frameworks", "view_roles"])
def test_a_role_is_hidden_only_without_view_roles_and_names_even_hidden_frameworks(cluster, withheld):
    user, admin = start(cluster, withheld)
    AuthenticatedScheduler(cluster.master, USER)
    [framework] = admin.ask("GET_FRAMEWORKS")["frameworks"]
    roles = {role["name"]: role["frameworks"] for role in user.ask("GET_ROLES").get("roles", [])}
    assert roles == ({} if withheld == "view_roles" else {ROLE: [framework["framework_info"]["id"]]})
