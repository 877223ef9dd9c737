"""What a missing permission refuses, and how the caller learns of it."""

import time

import pytest
from client import ROLE, Executor, Scheduler, Stream, until
from principals import (
    ADMIN,
    ANY,
    AUTHENTICATING_AGENT,
    AUTHENTICATING_MASTER,
    USER,
    AuthenticatedScheduler,
    Operator,
    acls_without,
    apply,
    create_volume,
    reserved_disk,
    values,
    volume,
)

MACHINES = [{"hostname": "other", "ip": "127.0.0.2"}]
SCHEDULE = {"schedule": {"windows": [{"machine_ids": MACHINES, "unavailability": {"start": {"nanoseconds": 1}}}]}}


def start(cluster, *withheld, **rules):
    master = cluster.start_master(acls=acls_without(*withheld) | rules, **AUTHENTICATING_MASTER)
    cluster.start_agent()
    return Operator(master, USER), Operator(master, ADMIN)


def test_a_role_that_is_not_allowed_gets_an_error_event_or_403(cluster):
    start(cluster, register_frameworks=[{"principals": ANY, "roles": values(ROLE)}])
    scheduler = AuthenticatedScheduler(cluster.master, USER, principal=USER)
    scheduler.info["roles"] = [ROLE, "other"]
    assert scheduler.post("UPDATE_FRAMEWORK", {"framework_info": scheduler.info}) == 403
    stream = Stream(cluster.master, scheduler.PATH, scheduler.subscription(), scheduler.credentials)
    expected = f"Not authorized to register framework {scheduler.id['value']} with roles {{ {ROLE}, other }}"
    assert stream.take("ERROR")["message"] == expected
    scheduler.call("REVIVE")


@pytest.mark.parametrize("part", ["master", "agent"])
def test_the_master_and_the_agent_each_check_the_user_of_a_task(cluster, part):
    acls = {"acls": acls_without() | {"run_tasks": [{"principals": values(USER), "users": values("root")}]}}
    scheduler = Scheduler(cluster.start_master(**acls if part == "master" else {}), principal=USER)
    cluster.start_agent(**acls if part == "agent" else {})
    refused, allowed = Executor(scheduler), Executor(scheduler)
    refused.info["executor_id"], refused.info["command"]["user"] = {"value": "refused"}, "nobody"
    scheduler.launch(scheduler.offer(), refused.task("u"))
    status = scheduler.status("u")
    expected = ("TASK_ERROR", "REASON_TASK_UNAUTHORIZED", f"SOURCE_{part.upper()}")
    assert (status["state"], status["reason"], status["source"]) == expected
    assert allowed.run()["state"] == "TASK_RUNNING"


OPERATIONS = [
    ("reserve_resources", "RESERVE_RESOURCES", "RESERVE", {"resources": [reserved_disk(10, USER)]}),
    ("create_volumes", "CREATE_VOLUME", "CREATE", {"volumes": [volume(10, USER)]}),
    ("resize_volumes", "RESIZE_VOLUME", "SHRINK_VOLUME", {"volume": volume(10, USER), "subtract": {"value": 1}}),
    ("destroy_volumes", "DESTROY_VOLUME", "DESTROY", {"volumes": [volume(9, USER)]}),
    ("unreserve_resources", "UNRESERVE_RESOURCES", "UNRESERVE", {"resources": [reserved_disk(10, USER)]}),
]


@pytest.mark.parametrize("index", range(len(OPERATIONS)), ids=[it[0] for it in OPERATIONS])
def test_a_refused_operation_is_dropped_and_only_its_status_names_the_action(cluster, index):
    permission, action, kind, body = OPERATIONS[index]
    _, admin = start(cluster, permission)
    scheduler = AuthenticatedScheduler(cluster.master, USER)
    for _, _, earlier, earlier_body in OPERATIONS[:index]:
        assert apply(scheduler, earlier, earlier_body)["state"] == "OPERATION_FINISHED"
    before = admin.agent()["total_resources"]
    scheduler.accept(scheduler.offer(), {"type": kind, kind.lower(): body})
    status = apply(scheduler, kind, body)
    assert status["state"] == "OPERATION_ERROR"
    assert f"Principal 'user' no authorized to perform action {action} on " in status["message"]
    assert admin.agent()["total_resources"] == before and scheduler.stream.silent("UPDATE_OPERATION_STATUS", 0)


def test_volumes_and_reservations_are_protected_by_who_made_them(cluster):
    rules = {
        "destroy_volumes": [{"principals": values(USER), "creator_principals": values(USER)}],
        "unreserve_resources": [{"principals": values(USER), "reserver_principals": values(USER)}],
    }
    start(cluster, **rules)
    for principal, state in [(USER, "OPERATION_FINISHED"), (ADMIN, "OPERATION_ERROR")]:
        maker = AuthenticatedScheduler(cluster.master, principal)
        made = create_volume(maker, 10, principal)
        apply(maker, "RESERVE", {"resources": [reserved_disk(5, principal)]})
        maker.teardown()
        user = AuthenticatedScheduler(cluster.master, USER)
        assert apply(user, "DESTROY", {"volumes": [made]})["state"] == state
        assert apply(user, "UNRESERVE", {"resources": [reserved_disk(5, principal)]})["state"] == state
        user.teardown()


def test_each_operator_call_needs_its_permission_and_the_403_names_none(cluster):
    calls = {
        "GET_FLAGS": "view_flags",
        "RESERVE_RESOURCES": "reserve_resources",
        "CREATE_VOLUMES": "create_volumes",
        "DESTROY_VOLUMES": "destroy_volumes",
        "UNRESERVE_RESOURCES": "unreserve_resources",
        "TEARDOWN": "teardown_frameworks",
        "UPDATE_MAINTENANCE_SCHEDULE": "update_maintenance_schedules",
        "START_MAINTENANCE": "start_maintenances",
        "STOP_MAINTENANCE": "stop_maintenances",
        "DEACTIVATE_AGENT": "deactivate_agents",
        "REACTIVATE_AGENT": "reactivate_agents",
        "DRAIN_AGENT": "drain_agents",
        "MARK_AGENT_GONE": "mark_agents_gone",
    }
    # One principal for each call, which has every permission but that call's.
    credentials = {"credentials": [{"principal": it, "secret": f"secret-of-{it}"} for it in [ADMIN, *calls]]}
    acls = acls_without()
    for kind, permission in calls.items():
        acls[permission][0]["principals"] = values(ADMIN, *[other for other in calls if other != kind])
    master = cluster.start_master(**AUTHENTICATING_MASTER | {"acls": acls, "credentials": credentials})
    cluster.start_agent()
    admin, scheduler = Operator(master, ADMIN), AuthenticatedScheduler(master, ADMIN)
    agent = {"agent_id": admin.agent()["agent_info"]["id"]}

    def body(kind, principal):
        created = volume(10, ADMIN) | {"disk": volume(10, principal)["disk"]}
        return {
            "GET_FLAGS": None,
            "RESERVE_RESOURCES": agent | {"resources": [reserved_disk(10, principal)]},
            "CREATE_VOLUMES": agent | {"volumes": [created]},
            "DESTROY_VOLUMES": agent | {"volumes": [volume(10, ADMIN)]},
            "UNRESERVE_RESOURCES": agent | {"resources": [reserved_disk(10, ADMIN)]},
            "TEARDOWN": {"framework_id": scheduler.id},
            "UPDATE_MAINTENANCE_SCHEDULE": SCHEDULE,
            "START_MAINTENANCE": {"machines": MACHINES},
            "STOP_MAINTENANCE": {"machines": MACHINES},
        }.get(kind, agent)

    for kind in calls:
        assert (kind, Operator(master, kind).send(kind, body(kind, kind))) == (kind, (403, b"403 Forbidden."))
        admin.ask(kind, body(kind, ADMIN))


def test_a_drain_that_marks_the_agent_gone_needs_both_permissions(cluster):
    user, _ = start(cluster, "mark_agents_gone")
    agent = {"agent_id": user.agent()["agent_info"]["id"]}
    assert (user.post("DRAIN_AGENT", agent | {"mark_gone": True}), user.post("DRAIN_AGENT", agent)) == (403, 200)


def test_a_scheduler_needs_no_permission_to_tear_itself_down(cluster):
    user, admin = start(cluster, "teardown_frameworks")
    scheduler = AuthenticatedScheduler(cluster.master, USER)
    assert user.post("TEARDOWN", {"framework_id": scheduler.id}) == 403
    scheduler.call("TEARDOWN")
    assert admin.ask("GET_FRAMEWORKS")["frameworks"] == []


def test_anyone_may_empty_the_maintenance_schedule(cluster):
    user, admin = start(cluster, "update_maintenance_schedules")
    admin.ask("UPDATE_MAINTENANCE_SCHEDULE", SCHEDULE)
    user.ask("UPDATE_MAINTENANCE_SCHEDULE", {"schedule": {}})
    assert admin.ask("GET_MAINTENANCE_SCHEDULE") == {"schedule": {}}


@pytest.mark.parametrize("permission", ["register_agents", "reserve_resources"])
def test_an_agent_needs_permission_to_register_and_for_its_static_reservations(cluster, permission):
    admin = Operator(cluster.start_master(acls=acls_without(permission), **AUTHENTICATING_MASTER), ADMIN)
    resources = "cpus:1;mem:512;mem(other):512;disk:100"
    cluster.start_agent(resources=resources)
    agent = cluster.start_agent(resources=resources, credential={"principal": ADMIN, "secret": "secret-of-admin"})
    assert admin.agent()["pid"].endswith(agent.address)
    time.sleep(0.3)
    assert len(admin.ask("GET_AGENTS")["agents"]) == 1


def test_an_agent_guards_its_flags_and_sandboxes(cluster):
    executor = Executor(Scheduler(cluster.start_master()))
    rules = [{"principals": values(ADMIN), "users": values("root")}, {"principals": ANY, "users": values("nobody")}]
    acls = acls_without("view_flags") | {"access_sandboxes": rules}
    agent = cluster.start_agent(acls=acls, **AUTHENTICATING_AGENT).address
    executor.run()
    sandbox = executor.env["MESOS_DIRECTORY"]
    calls = {
        "GET_FLAGS": None,
        "LIST_FILES": {"path": sandbox},
        "READ_FILE": {"path": f"{sandbox}/stderr", "offset": 0},
    }
    admin = Operator(agent, ADMIN)
    for kind, body in calls.items():
        assert (kind, Operator(agent, USER).post(kind, body), admin.post(kind, body)) == (kind, 403, 200)

    executor.scheduler.teardown()
    until("the framework to leave the agent", lambda: not admin.ask("GET_FRAMEWORKS")["frameworks"])
    assert admin.post("READ_FILE", calls["READ_FILE"]) == 403, "the sandbox now has no user that a rule could name"
