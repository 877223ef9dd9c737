"""Agents and resources that are listed to a framework, but never offered to it."""

import pytest
from client import ROLE, Executor, Scheduler, total
from principals import Operator, apply, create_volume, reserved_disk

# Long enough for several allocations.
ALLOCATIONS_SECONDS = 0.4


def domain(region, zone="a"):
    return {"fault_domain": {"region": {"name": region}, "zone": {"name": zone}}}


def add_capability(scheduler, name):
    scheduler.info["capabilities"].append({"type": name})
    assert scheduler.post("UPDATE_FRAMEWORK", {"framework_info": scheduler.info}) == 200


def test_an_agent_in_another_region_is_offered_only_to_a_region_aware_framework(cluster):
    operator = Operator(cluster.start_master(domain=domain("east")))
    scheduler = Scheduler(cluster.master)
    assert scheduler.subscribed["master_info"]["domain"] == domain("east")
    cluster.start_agent(domain=domain("west"))
    assert operator.agent()["active"] and operator.agent()["agent_info"]["domain"] == domain("west")
    assert scheduler.stream.silent("OFFERS", ALLOCATIONS_SECONDS)
    add_capability(scheduler, "REGION_AWARE")
    assert scheduler.offer()["domain"] == domain("west")


@pytest.mark.parametrize("flags", [{}, {"domain": domain("east", "b")}], ids=["no domain", "another zone"])
def test_any_other_agent_is_local(cluster, flags):
    scheduler = Scheduler(cluster.start_master(domain=domain("east")))
    cluster.start_agent(**flags)
    assert scheduler.offer().get("domain") == flags.get("domain")


def test_a_master_with_no_domain_ignores_an_agent_that_has_one(cluster):
    scheduler = Scheduler(cluster.start_master())
    cluster.start_agent(domain=domain("east"))
    cluster.start_agent()
    assert "domain" not in scheduler.offer() and scheduler.stream.silent("OFFERS", ALLOCATIONS_SECONDS)
    assert len(Operator(cluster.master).ask("GET_AGENTS")["agents"]) == 1


def test_an_agent_with_gpus_is_offered_only_to_a_framework_that_declares_it_can_use_them(cluster):
    scheduler = Scheduler(cluster.start_master())
    cluster.start_agent(resources="cpus:2;mem:1024;gpus:1")
    assert Operator(cluster.master).agent()["active"] and scheduler.stream.silent("OFFERS", ALLOCATIONS_SECONDS)
    add_capability(scheduler, "GPU_RESOURCES")
    assert total(scheduler.offer()["resources"], "gpus") == 1


def test_without_the_filter_every_framework_is_offered_gpus(cluster):
    scheduler = Scheduler(cluster.start_master(filter_gpu_resources=False))
    cluster.start_agent(resources="cpus:2;mem:1024;gpus:1")
    assert total(scheduler.offer()["resources"], "gpus") == 1


def test_a_framework_that_changes_its_role_keeps_its_tasks_but_cannot_reach_its_volumes(cluster):
    scheduler, operator = Scheduler(cluster.start_master()), Operator(cluster.master)
    cluster.start_agent()
    volume = create_volume(scheduler)
    executor = Executor(scheduler)
    executor.run(resources=[volume])
    scheduler.info["roles"] = ["other"]
    assert scheduler.subscribe().take("SUBSCRIBED")["framework_id"] == scheduler.id
    assert scheduler.reconcile("t")["state"] == "TASK_RUNNING"
    executor.update("t", "TASK_FINISHED")
    scheduler.acknowledge(scheduler.status("t"))

    for _ in range(2):
        offer = scheduler.offer()
        assert not any("reservations" in resource for resource in offer["resources"])
        scheduler.decline(offer)
    assert apply(scheduler, "DESTROY", {"volumes": [volume]})["state"] == "OPERATION_ERROR"
    (listed,) = [resource for resource in operator.agent()["total_resources"] if "disk" in resource]
    assert listed["reservations"] == reserved_disk()["reservations"]

    scheduler.info["roles"] = [ROLE]
    scheduler.subscribe().take("SUBSCRIBED")
    scheduler.offer_where("the volume", lambda free: any("disk" in resource for resource in free))
