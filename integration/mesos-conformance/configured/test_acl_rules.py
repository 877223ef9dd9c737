"""How --acls is read, and which rule decides."""

import pytest
from client import Scheduler, Stream, until
from principals import ADMIN, ANY, AUTHENTICATING_MASTER, CREDENTIALS, NONE, USER, Operator, values


def subscribes(master, principal, *roles):
    info = {
        "user": "root",
        "name": "f",
        "principal": principal,
        "roles": roles,
        "capabilities": [{"type": "MULTI_ROLE"}],
    }
    stream = Stream(master, Scheduler.PATH, {"type": "SUBSCRIBE", "subscribe": {"framework_info": info}}, {})
    return until("an event", lambda: stream.events)[0]["type"] == "SUBSCRIBED"


@pytest.mark.parametrize("permissive", [True, False])
def test_the_first_rule_that_matches_decides_and_permissive_decides_the_rest(cluster, permissive):
    rules = [
        {"principals": values(USER), "roles": values("own")},
        {"principals": values(USER), "roles": NONE},
        {"principals": NONE, "roles": values("closed")},
        {"principals": ANY, "roles": values("closed", "open")},
    ]
    master = cluster.start_master(acls={"permissive": permissive, "register_frameworks": rules})
    assert subscribes(master, USER, "own") and not subscribes(master, USER, "open")
    assert subscribes(master, ADMIN, "open") and not subscribes(master, ADMIN, "closed")
    assert subscribes(master, None, "open") and not subscribes(master, None, "open", "closed")
    assert subscribes(master, ADMIN, "own") == subscribes(master, None, "own") == subscribes(master, USER) == permissive


def test_a_percent_sign_stands_for_the_roles_below(cluster):
    rule = {"principals": ANY, "roles": values("a/%")}
    master = cluster.start_master(acls={"permissive": False, "register_frameworks": [rule]})
    assert [subscribes(master, USER, role) for role in ("a", "a/b", "a/b/c", "ab")] == [False, True, True, False]


def test_a_list_or_a_type_with_an_unknown_name_is_ignored(cluster):
    acls = {
        "permissive": False,
        "register_framework": [{"principals": ANY, "roles": ANY}],
        "register_frameworks": [{"principals": ANY, "roles": {"type": "ALL", "values": ["named"]}}],
        "update_weights": [{"principals": ANY, "roles": ANY}],
    }
    master = cluster.start_master(acls=acls)
    assert subscribes(master, USER, "named") and not subscribes(master, USER, "other")


INVALID = {
    "a rule with the wrong field": {"view_roles": [{"principals": ANY, "users": ANY}]},
    "flags by name": {"view_flags": [{"principals": ANY, "flags": values("acls")}]},
    "machines by name": {"get_maintenance_schedules": [{"principals": ANY, "machines": values("m")}]},
    "an endpoint that has no ACL": {"get_endpoints": [{"principals": ANY, "paths": values("/state")}]},
}


@pytest.mark.parametrize("fault", INVALID)
def test_an_invalid_rule_stops_the_start(cluster, fault):
    assert not cluster.try_start("master", {"acls": INVALID[fault]})


def test_an_operator_who_is_not_asked_for_credentials_matches_no_named_principal(cluster):
    acls = {"permissive": False, "view_flags": [{"principals": values(USER), "flags": ANY}]}
    assert Operator(cluster.start_master(acls=acls, credentials=CREDENTIALS), USER).post("GET_FLAGS") == 403
    assert Operator(cluster.start_master(acls=acls, **AUTHENTICATING_MASTER), USER).post("GET_FLAGS") == 200
