"""Clients that have credentials, and ACLs that withhold one permission."""

from __future__ import annotations

import contextlib
import http.client
import json

from client import JSON_HEADERS, ROLE, Json, Scheduler, Stream, b64, scalar, until

ADMIN, USER = "admin", "user"
CREDENTIALS = {"credentials": [{"principal": name, "secret": f"secret-of-{name}"} for name in (ADMIN, USER)]}
ANY, NONE = {"type": "ANY"}, {"type": "NONE"}
AUTHENTICATING_MASTER = {
    "credentials": CREDENTIALS,
    "authenticate_http_readwrite": True,
    "authenticate_http_frameworks": True,
    "http_framework_authenticators": "basic",
}
AUTHENTICATING_AGENT = {"http_credentials": CREDENTIALS, "authenticate_http_readwrite": True}

# The lists that the cases need, by the field that holds a rule's objects.
LISTS = {
    "roles": "register_frameworks reserve_resources create_volumes resize_volumes view_roles",
    "users": "run_tasks view_frameworks view_tasks view_executors view_containers access_sandboxes",
    "agents": "register_agents drain_agents deactivate_agents reactivate_agents mark_agents_gone",
    "machines": "get_maintenance_schedules update_maintenance_schedules get_maintenance_statuses "
    "start_maintenances stop_maintenances",
    "framework_principals": "teardown_frameworks",
    "reserver_principals": "unreserve_resources",
    "creator_principals": "destroy_volumes",
    "flags": "view_flags",
}


def values(*names: str) -> Json:
    return {"values": list(names)}


def acls_without(*withheld: str) -> Json:
    """Not permissive. Only the admin has the withheld permissions, and everyone has the others."""
    return {"permissive": False} | {
        name: [{"principals": values(ADMIN) if name in withheld else ANY, objects: ANY}]
        for objects, names in LISTS.items()
        for name in names.split()
    }


def basic(principal: str | None, secret: str | None = None) -> dict[str, str]:
    pair = f"{principal}:{secret or f'secret-of-{principal}'}"
    return {} if principal is None else {"Authorization": f"Basic {b64(pair.encode())}"}


def post(address: str, path: str, call: Json, headers: dict[str, str]) -> tuple[http.client.HTTPResponse, bytes]:
    with contextlib.closing(http.client.HTTPConnection(address, timeout=20)) as connection:
        connection.request("POST", path, json.dumps(call), JSON_HEADERS | headers)
        response = connection.getresponse()
        return response, response.read()


class Operator:
    """A client of the operator API of a master or an agent."""

    def __init__(self, address: str, principal: str | None = None) -> None:
        self.address, self.headers = address, basic(principal)

    def send(self, kind: str, body: Json | None = None) -> tuple[int, bytes]:
        call = {"type": kind} | ({} if body is None else {kind.lower(): body})
        response, text = post(self.address, "/api/v1", call, self.headers)
        return response.status, text

    def post(self, kind: str, body: Json | None = None) -> int:
        return self.send(kind, body)[0]

    def ask(self, kind: str, body: Json | None = None) -> Json:
        status, text = self.send(kind, body)
        assert status in (200, 202), f"{kind} answered {status}: {text!r}"
        answer: Json = json.loads(text or "{}").get(kind.lower(), {})
        return answer

    def flags(self) -> dict[str, str]:
        until("the end of recovery", lambda: self.post("GET_HEALTH") != 503)
        return {flag["name"]: flag["value"] for flag in self.ask("GET_FLAGS")["flags"]}

    def agent(self) -> Json:
        """The first agent, once it has registered."""
        agents: list[Json] = until("an agent", lambda: self.ask("GET_AGENTS")["agents"])
        return agents[0]

    def subscribe(self) -> Stream:
        return Stream(self.address, "/api/v1", {"type": "SUBSCRIBE"}, self.headers)


class AuthenticatedScheduler(Scheduler):
    def __init__(self, master: str, authenticated: str | None, **info: object) -> None:
        self.credentials = basic(authenticated)
        super().__init__(master, **info)

    def subscribe(self) -> Stream:
        self.stream = Stream(self.master, self.PATH, self.subscription(), self.credentials)
        self.headers = {"Mesos-Stream-Id": self.stream.response.getheader("Mesos-Stream-Id", "")} | self.credentials
        return self.stream


def reserved_disk(size: float = 10, principal: str | None = None, role: str = ROLE) -> Json:
    owner = {} if principal is None else {"principal": principal}
    return scalar("disk", size, reservations=[{"type": "DYNAMIC", "role": role} | owner])


def volume(size: float = 10, principal: str | None = None) -> Json:
    persistence = {"id": "v"} | ({} if principal is None else {"principal": principal})
    disk = {"persistence": persistence, "volume": {"container_path": "data", "mode": "RW"}}
    return reserved_disk(size, principal) | {"disk": disk}


def apply(scheduler: Scheduler, kind: str, body: Json) -> Json:
    """Applies an operation to the next offer, and returns its status."""
    offer = scheduler.offer()
    scheduler.accept(offer, {"type": kind, "id": {"value": offer["id"]["value"]}, kind.lower(): body})
    status: Json = scheduler.stream.take("UPDATE_OPERATION_STATUS")["status"]
    if "uuid" in status:
        route = {key: status[key] for key in ("agent_id", "operation_id")}
        scheduler.call("ACKNOWLEDGE_OPERATION_STATUS", route | {"uuid": status["uuid"]["value"]})
    return status


def create_volume(scheduler: Scheduler, size: float = 10, principal: str | None = None) -> Json:
    assert apply(scheduler, "RESERVE", {"resources": [reserved_disk(size, principal)]})["state"] == "OPERATION_FINISHED"
    assert apply(scheduler, "CREATE", {"volumes": [volume(size, principal)]})["state"] == "OPERATION_FINISHED"
    return volume(size, principal)
