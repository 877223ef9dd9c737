"""A path that Mesos does not know goes to the handler of its longest known prefix."""

import pytest
from client import ask, request


@pytest.fixture(params=["master", "agent"])
def address(request, master):
    if request.param == "master":
        return master
    return ask(master, "GET_AGENTS")["agents"][0]["pid"].partition("@")[2]


def test_a_path_below_the_operator_api_is_the_operator_api(address):
    assert request(address, "/api/v1/status", b"", {}, "GET") == 405
    assert request(address, "/api/v1/no/such", {"type": "GET_VERSION"}, {}) == 200


def test_a_path_with_no_known_prefix_is_not_found(address):
    assert request(address, "/no/such", b"", {}, "GET") == 404
