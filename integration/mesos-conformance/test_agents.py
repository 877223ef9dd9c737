"""What an operator does to an agent: reservations, deactivation, draining and maintenance."""

import time

from client import ROLE, ask, request, scalar, until


def operate(master, kind, body):
    return request(master, "/api/v1", {"type": kind, kind.lower(): body}, {})


def test_an_operators_reservation_rescinds_the_offer_in_its_way(master, scheduler):
    offer = scheduler.offer()
    cpus = scalar("cpus", 0.5, reservations=[{"type": "DYNAMIC", "role": "others"}])
    change = {"agent_id": offer["agent_id"], "resources": [cpus]}
    assert operate(master, "RESERVE_RESOURCES", change) == 202
    try:
        assert scheduler.stream.take("RESCIND")["offer_id"] == offer["id"]
        (listed,) = [r for r in ask(master, "GET_AGENTS")["agents"][0]["total_resources"] if "reservations" in r]
        assert (listed["role"], listed["reservation"], listed["scalar"]) == ("others", {}, {"value": 0.5})
        scheduler.call("REVIVE")
        assert not any("reservations" in resource for resource in scheduler.offer()["resources"])
    finally:
        assert operate(master, "UNRESERVE_RESOURCES", change) == 202
    assert operate(master, "UNRESERVE_RESOURCES", change) == 409


def test_a_framework_without_refinement_sees_reservations_in_the_old_format(framework):
    scheduler = framework(capabilities=[], roles=[], role=ROLE)
    offer = scheduler.offer()
    assert "allocation_info" not in offer
    assert all(r["role"] == "*" and "allocation_info" not in r for r in offer["resources"])
    cpus = scalar("cpus", 0.5, role=ROLE, reservation={})
    scheduler.accept(offer, {"type": "RESERVE", "reserve": {"resources": [cpus]}})
    offer = scheduler.offer()
    scheduler.accept(offer, {"type": "UNRESERVE", "unreserve": {"resources": [cpus]}})
    assert cpus in offer["resources"]


def test_an_operation_with_an_id_is_answered(scheduler):
    def apply(name, kind, role):
        cpus = scalar("cpus", 0.5, reservations=[{"type": "DYNAMIC", "role": role}])
        scheduler.call("REVIVE")
        scheduler.accept(scheduler.offer(), {"type": kind, "id": {"value": name}, kind.lower(): {"resources": [cpus]}})
        status = scheduler.stream.take("UPDATE_OPERATION_STATUS")["status"]
        assert status["operation_id"] == {"value": name}
        if "uuid" in status:
            route = {key: status[key] for key in ("agent_id", "operation_id")}
            scheduler.call("ACKNOWLEDGE_OPERATION_STATUS", route | {"uuid": status["uuid"]["value"]})
        return status["state"], "uuid" in status

    assert apply("foreign", "RESERVE", "others") == ("OPERATION_ERROR", False)
    assert apply("reserve", "RESERVE", ROLE) == ("OPERATION_FINISHED", True)
    assert apply("unreserve", "UNRESERVE", ROLE) == ("OPERATION_FINISHED", True)


def test_an_unknown_agent_cannot_be_marked_gone_or_drained(master):
    unknown = {"agent_id": {"value": "unknown"}}
    assert operate(master, "MARK_AGENT_GONE", unknown) == 404
    assert operate(master, "DRAIN_AGENT", unknown) == 400


def test_draining_kills_within_the_operators_grace_period(master, scheduler, executor):
    agent = {"agent_id": executor.run()["agent_id"]}

    def listed():
        return ask(master, "GET_AGENTS")["agents"][0]

    assert operate(master, "DRAIN_AGENT", agent | {"max_grace_period": {"seconds": 3}}) == 200
    try:
        assert executor.stream.take("KILL")["kill_policy"] == {"grace_period": {"nanoseconds": 3_000_000_000}}
        assert (listed()["deactivated"], listed()["active"]) == (True, False)
        assert operate(master, "REACTIVATE_AGENT", agent) == 400
    finally:
        executor.update("t", "TASK_KILLED")
        status = scheduler.acknowledge(scheduler.status("t"))
        until("the drain to end", lambda: listed()["drain_info"]["state"] == "DRAINED")
        # An offer that came while the executor started has been rescinded by the drain.
        while not scheduler.stream.silent("OFFERS", 0):
            scheduler.offer()
        assert operate(master, "REACTIVATE_AGENT", agent) == 200
    try:
        scheduler.launch(scheduler.offer(), executor.task("u"))
        late = scheduler.acknowledge(scheduler.status("u"))
    finally:
        executor.die()
        address = executor.env["MESOS_AGENT_ENDPOINT"]
        until("the agent to stop draining", lambda: "drain_config" not in ask(address, "GET_AGENT"))
    assert status["reason"] == "REASON_AGENT_DRAINING"
    assert (late["state"], late["reason"]) == ("TASK_DROPPED", "REASON_AGENT_DRAINING"), "an executor was left"


def test_a_maintenance_window_renews_offers_and_asks_for_the_agent_back(master, scheduler):
    offer = scheduler.offer()
    machine = {"hostname": offer["hostname"], "ip": offer["url"]["address"]["ip"]}
    unavailability = {"start": {"nanoseconds": time.time_ns() + 3600 * 10**9}}
    windows = [{"machine_ids": [machine], "unavailability": unavailability}]
    assert operate(master, "UPDATE_MAINTENANCE_SCHEDULE", {"schedule": {"windows": windows}}) == 200
    try:
        assert scheduler.stream.take("RESCIND")["offer_id"] == offer["id"]
        assert scheduler.offer()["unavailability"] == unavailability
        (inverse,) = scheduler.stream.take("INVERSE_OFFERS")["inverse_offers"]
        assert (inverse["agent_id"], inverse["unavailability"]) == (offer["agent_id"], unavailability)
    finally:
        assert operate(master, "UPDATE_MAINTENANCE_SCHEDULE", {"schedule": {}}) == 200
    assert scheduler.stream.take("RESCIND_INVERSE_OFFER")["inverse_offer_id"] == inverse["id"]


def test_json_state_shows_its_empty_lists(master, scheduler):
    address = scheduler.offer()["url"]["address"]
    assert ask(master, "GET_EXECUTORS")["executors"] == []
    assert ask(master, "GET_STATE")["get_tasks"]["unreachable_tasks"] == []
    assert ask(f"{address['ip']}:{address['port']}", "GET_TASKS")["queued_tasks"] == []
