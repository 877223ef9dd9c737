"""Who must have credentials, and what a principal is then tied to."""

import time

import pytest
from client import Executor, Scheduler, Stream, request, until
from principals import (
    ADMIN,
    AUTHENTICATING_AGENT,
    AUTHENTICATING_MASTER,
    CREDENTIALS,
    USER,
    AuthenticatedScheduler,
    Operator,
    apply,
    basic,
    post,
    reserved_disk,
    volume,
)


def test_even_a_call_that_only_reads_is_in_the_readwrite_realm(cluster):
    master = cluster.start_master(**AUTHENTICATING_MASTER)
    agent = cluster.start_agent(**AUTHENTICATING_AGENT).address
    Operator(master, USER).agent()
    for address, realm in [(master, "mesos-master-readwrite"), (agent, "mesos-agent-readwrite")]:
        for headers in [{}, basic(USER, "wrong"), basic("stranger")]:
            response, body = post(address, "/api/v1", {"type": "GET_VERSION"}, headers)
            assert (response.status, response.getheader("WWW-Authenticate")) == (401, f'Basic realm="{realm}"')
            assert body == b"401 Unauthorized."
        assert Operator(address, USER).post("GET_VERSION") == 200
        assert request(address, "/health", b"", {}, "GET") == 200
    assert Operator(master).subscribe().status == 401


def test_the_readonly_realm_guards_no_call(cluster):
    master = cluster.start_master(credentials=CREDENTIALS, authenticate_http_readonly=True)
    agent = cluster.start_agent(http_credentials=CREDENTIALS, authenticate_http_readonly=True).address
    Scheduler(master).offer()
    assert Operator(master).post("GET_STATE") == Operator(agent).post("GET_STATE") == 200


@pytest.mark.parametrize("missing", ["credentials", "http_framework_authenticators"])
def test_a_master_that_cannot_authenticate_does_not_start(cluster, missing):
    assert not cluster.try_start("master", {name: it for name, it in AUTHENTICATING_MASTER.items() if name != missing})


def test_a_scheduler_needs_its_own_credentials_for_every_call(cluster):
    scheduler = AuthenticatedScheduler(cluster.start_master(**AUTHENTICATING_MASTER), USER, principal=USER)
    stream_id = {"Mesos-Stream-Id": scheduler.headers["Mesos-Stream-Id"]}
    revive = {"type": "REVIVE", "framework_id": scheduler.id}
    for principal, status in [(None, 401), (ADMIN, 400)]:
        assert request(cluster.master, scheduler.PATH, revive, stream_id | basic(principal)) == status
        assert Stream(cluster.master, scheduler.PATH, scheduler.subscription(), basic(principal)).status == status
    scheduler.call("REVIVE")


def test_a_framework_that_names_no_principal_gets_the_authenticated_one(cluster):
    scheduler = AuthenticatedScheduler(cluster.start_master(**AUTHENTICATING_MASTER), USER)
    (listed,) = Operator(cluster.master, USER).ask("GET_FRAMEWORKS")["frameworks"]
    assert listed["framework_info"]["principal"] == USER
    scheduler.subscribe().take("SUBSCRIBED")
    assert scheduler.post("UPDATE_FRAMEWORK", {"framework_info": scheduler.info}) == 400, "an update must name it"


@pytest.mark.parametrize(("old", "new"), [(None, USER), (USER, None), (USER, ADMIN)])
def test_a_frameworks_principal_cannot_change(cluster, old, new):
    scheduler = Scheduler(cluster.start_master(), principal=old)
    scheduler.info["principal"] = new
    assert scheduler.post("UPDATE_FRAMEWORK", {"framework_info": scheduler.info}) == 400
    stream = Stream(cluster.master, scheduler.PATH, scheduler.subscription(), {})
    assert stream.take("ERROR")["message"] == "Changing framework's principal is not allowed."
    until("the stream to end", lambda: stream.ended)
    scheduler.info["principal"] = old
    assert scheduler.subscribe().take("SUBSCRIBED")["framework_id"] == scheduler.id


def test_credentials_count_for_nothing_where_none_are_asked_for(cluster):
    scheduler = Scheduler(cluster.start_master(credentials=CREDENTIALS))
    stream = Stream(cluster.master, scheduler.PATH, scheduler.subscription(), basic(USER, "wrong"))
    assert stream.take("SUBSCRIBED")["framework_id"] == scheduler.id


def test_what_a_principal_reserves_or_creates_must_name_it(cluster):
    scheduler = Scheduler(
        cluster.start_master(**AUTHENTICATING_MASTER | {"authenticate_http_frameworks": False}), principal=USER
    )
    cluster.start_agent()
    states = [
        apply(scheduler, "RESERVE", {"resources": [reserved_disk(10, it)]})["state"] for it in (None, ADMIN, USER)
    ]
    assert states == ["OPERATION_ERROR", "OPERATION_ERROR", "OPERATION_FINISHED"]
    anonymous = volume(10, USER) | {"disk": volume(10)["disk"]}
    assert apply(scheduler, "CREATE", {"volumes": [anonymous]})["state"] == "OPERATION_ERROR"
    operator = Operator(cluster.master, USER)
    agent = {"agent_id": operator.agent()["agent_info"]["id"]}
    assert operator.post("RESERVE_RESOURCES", agent | {"resources": [reserved_disk(10)]}) == 400
    assert operator.post("CREATE_VOLUMES", agent | {"volumes": [anonymous]}) == 400


def test_only_an_agent_with_a_credential_joins_a_master_that_authenticates_agents(cluster):
    operator = Operator(cluster.start_master(credentials=CREDENTIALS, authenticate_agents=True))
    cluster.start_agent()
    agent = cluster.start_agent(credential=CREDENTIALS["credentials"][0])
    assert operator.agent()["pid"].endswith(agent.address)
    time.sleep(0.3)
    assert len(operator.ask("GET_AGENTS")["agents"]) == 1


def test_an_executor_must_present_the_token_of_its_own_container(cluster, tmp_path):
    (tmp_path / "key").write_text("the key of the tokens")
    scheduler = Scheduler(cluster.start_master())
    flags = {"http_credentials": CREDENTIALS, "authenticate_http_executors": True, "jwt_secret_key": tmp_path / "key"}
    agent = cluster.start_agent(**flags).address
    executor, other = Executor(scheduler), Executor(scheduler)
    other.info["executor_id"] = {"value": "other"}
    scheduler.launch(scheduler.offer(), executor.task("t"), other.task("u"))
    own, foreign = (it.env["MESOS_EXECUTOR_AUTHENTICATION_TOKEN"] for it in (executor, other))
    call = {"type": "SUBSCRIBE", "subscribe": {}, "framework_id": scheduler.id, "executor_id": {"value": "executor"}}
    assert executor.subscribe().status == 401
    streams = [Stream(agent, executor.PATH, call, {"Authorization": f"Bearer {it}"}) for it in ("wrong", foreign, own)]
    assert [stream.status for stream in streams] == [401, 403, 200]
    streams[-1].take("LAUNCH")
    assert executor.post("UPDATE", {"status": executor.status("t", "TASK_RUNNING")}) == 401


def test_an_executor_gets_no_token_from_an_agent_without_a_key(cluster):
    executor = Executor(Scheduler(cluster.start_master()))
    cluster.start_agent(**AUTHENTICATING_AGENT)
    executor.run()
    assert "MESOS_EXECUTOR_AUTHENTICATION_TOKEN" not in executor.env
