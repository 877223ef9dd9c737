"""GET_FLAGS: the only way to learn how a master or an agent is set up."""

import json

from principals import ANY, AUTHENTICATING_AGENT, AUTHENTICATING_MASTER, USER, Operator, values

DOMAIN = {"fault_domain": {"region": {"name": "east"}, "zone": {"name": "a"}}}
ACLS = {
    "view_flags": [{"principals": values(USER, "it's"), "flags": ANY}],
    "no_such_list": [],
    "register_agents": [{"principals": ANY, "agents": ANY}],
    "permissive": False,
}
ACLS_AS_TEXT = """\
permissive: false
view_flags {
  principals {
    values: "user"
    values: "it\\'s"
  }
  flags {
    type: ANY
  }
}
register_agents {
  principals {
    type: ANY
  }
  agents {
    type: ANY
  }
}
"""


def assert_reports(flags, **expected):
    assert {name: flags.get(name) for name in expected} == expected


def test_defaults_are_reported_and_flags_with_no_value_are_left_out(cluster):
    master, agent = Operator(cluster.start_master()).flags(), Operator(cluster.start_agent().address).flags()
    for flags in (master, agent):
        assert_reports(flags, acls=None, domain=None, authenticate_http_readonly="false")
        assert_reports(flags, authenticate_http_readwrite="false")
    assert_reports(master, credentials=None, offer_timeout=None, authorizers="local", http_authenticators="basic")
    assert_reports(master, authenticate_agents="false", authenticate_http_frameworks="false", root_submissions="true")
    assert_reports(master, agent_ping_timeout="15secs", agent_reregister_timeout="10mins", max_agent_ping_timeouts="5")
    assert_reports(master, filter_gpu_resources="true", max_operator_event_stream_subscribers="1000")
    assert_reports(agent, authenticate_http_executors="false", authorizer="local")
    assert_reports(agent, enforce_container_disk_quota="false", container_disk_watch_interval="15secs")
    assert_reports(agent, enforce_container_ports="false", container_ports_watch_interval="30secs")
    assert_reports(agent, check_agent_port_range_only="false", container_ports_isolated_range=None)
    assert_reports(agent, executor_reregistration_timeout="2secs", recovery_timeout="15mins")


def test_acls_are_reported_as_protobuf_text_and_credentials_only_by_their_file(cluster):
    master = cluster.start_master(acls=ACLS, domain=DOMAIN, **AUTHENTICATING_MASTER)
    agent = cluster.start_agent(acls=ACLS, domain=DOMAIN, **AUTHENTICATING_AGENT).address
    for address, credentials in [(master, "credentials"), (agent, "http_credentials")]:
        flags = Operator(address, USER).flags()
        assert_reports(flags, acls=ACLS_AS_TEXT, authenticate_http_readwrite="true")
        assert json.loads(flags["domain"]) == DOMAIN
        assert flags[credentials].endswith(f".{credentials}") and "secret-of" not in str(flags)


def test_an_agent_reports_its_isolators_as_they_were_given(cluster):
    cluster.start_master()
    given = {"enforce_container_disk_quota": "true"}
    given |= {"enforce_container_ports": "true", "container_ports_isolated_range": "[1-1023]"}
    agent = cluster.start_agent(isolation="posix/disk,network/ports", **given)
    flags = Operator(agent.address).flags()
    assert_reports(flags, work_dir=str(agent.folder), **given)
    assert flags["isolation"].startswith("posix/disk,network/ports")
