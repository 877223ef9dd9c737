"""What a framework says of itself, and how frameworks share an agent."""

import pytest

from client import ROLE, Executor, Stream, ask, scalar, until

INVALID = {
    "role beside roles": {"role": ROLE},
    "roles without the capability": {"capabilities": []},
    "a role twice": {"roles": [ROLE, ROLE]},
    "a role with a space": {"roles": ["a b"]},
    "a failover timeout past 292 years": {"failover_timeout": 1e12},
}


@pytest.mark.parametrize("fault", INVALID)
def test_an_invalid_framework_gets_200_and_an_error_event(scheduler, fault):
    call = scheduler.subscription()
    call["subscribe"] = {"framework_info": scheduler.info | INVALID[fault]}
    stream = Stream(scheduler.master, scheduler.PATH, call, {})
    assert stream.take("ERROR")["message"]
    until("the stream to end", lambda: stream.ended)
    scheduler.call("REVIVE")


def test_an_update_of_roles_rescinds_the_old_roles_offers(scheduler):
    offer = scheduler.offer()
    assert scheduler.post("UPDATE_FRAMEWORK", {"framework_info": scheduler.info | {"user": "nobody"}}) == 400
    assert scheduler.post("UPDATE_FRAMEWORK", {"framework_info": scheduler.info, "suppressed_roles": ["x"]}) == 400
    assert scheduler.post("UPDATE_FRAMEWORK", {"framework_info": scheduler.info | {"roles": ["other"]}}) == 200
    assert scheduler.stream.take("RESCIND")["offer_id"] == offer["id"]
    assert scheduler.offer()["allocation_info"] == {"role": "other"}


def test_a_new_subscription_cannot_change_user_or_checkpointing(master, scheduler):
    scheduler.info |= {"user": "nobody", "checkpoint": False, "name": "renamed"}
    scheduler.subscribe().take("SUBSCRIBED")
    (info,) = [listed["framework_info"] for listed in ask(master, "GET_FRAMEWORKS")["frameworks"]]
    assert (info["user"], info["checkpoint"], info["name"]) == ("root", True, "renamed")


def test_the_framework_with_the_smaller_share_is_offered_first(framework):
    rich = framework()
    Executor(rich).run()
    offer = rich.offer()
    poor = framework()
    rich.decline(offer)
    poor.decline(poor.offer())
    assert poor.offer() and rich.stream.silent("OFFERS", 0)


def test_offers_of_one_agent_add_up(scheduler, executor):
    executor.run()
    first = scheduler.offer()
    executor.update("t", "TASK_FINISHED")
    second = scheduler.offer()
    cpus = sum(r["scalar"]["value"] for offer in (first, second) for r in offer["resources"] if r["name"] == "cpus")
    task = executor.task("u", resources=[scalar("cpus", cpus)], agent_id=first["agent_id"])
    launch = {"type": "LAUNCH", "launch": {"task_infos": [task]}}
    scheduler.call("ACCEPT", {"offer_ids": [first["id"], second["id"]], "operations": [launch]})
    assert executor.stream.take("LAUNCH")["task"]["task_id"]["value"] == "u"


def test_an_unknown_task_on_a_known_agent_is_gone(scheduler):
    tasks = [{"task_id": {"value": "t"}, "agent_id": scheduler.offer()["agent_id"]}]
    scheduler.call("RECONCILE", {"tasks": tasks})
    assert scheduler.status("t")["state"] == "TASK_GONE"


def test_a_new_subscription_has_unacknowledged_statuses_sent_again_at_once(scheduler, executor):
    executor.start()
    sent = executor.update("t", "TASK_RUNNING")
    scheduler.status("t")
    scheduler.subscribe()
    assert scheduler.status("t", seconds=5)["uuid"] == sent["uuid"]
