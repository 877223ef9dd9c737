"""A master and its agents for one case, with the case's own flags, on the local Mesos or on Apache Mesos."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import uuid
from pathlib import Path

from principals import ADMIN, Operator

RESOURCES = "cpus:2;mem:2048;disk:1000;ports:[31000-32000]"
CGROUPS = Path("/sys/fs/cgroup")
START_SECONDS = 60
STOP_SECONDS = 10

# A flag under Mesos's name. A dictionary becomes a file of JSON.
Flags = dict[str, object]


class Mesos:
    """Keeps its agents' cgroups apart from those of other runs, and removes them."""

    def __init__(self) -> None:
        parent = os.environ.get("MESOLET_CGROUP_ROOT", "")
        self.cgroup_prefix = f"{parent}/conformance-{uuid.uuid4().hex[:8]}".lstrip("/")

    def clean(self) -> None:
        for root in [*CGROUPS.glob(f"{self.cgroup_prefix}-*"), *CGROUPS.glob(f"*/{self.cgroup_prefix}-*")]:
            for folder, _, _ in os.walk(root, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)


class LocalMesos(Mesos):
    def __init__(self, mesolet: str) -> None:
        super().__init__()
        self.mesolet = mesolet

    def command(self, part: str, folder: Path, port: int, flags: dict[str, str]) -> list[str]:
        if part == "agent":
            flags = {"cgroups_root": f"{self.cgroup_prefix}-{port}"} | flags
        given = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        return [self.mesolet, "local", part, f"--dir={folder}", f"--listen=127.0.0.1:{port}", *given]


class ApacheMesos(Mesos):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = Path(prefix)

    def command(self, part: str, folder: Path, port: int, flags: dict[str, str]) -> list[str]:
        own = {"work_dir": str(folder), "ip": "127.0.0.1", "port": str(port), "hostname": "localhost"}
        wrapper = []
        if part == "master":
            own["registry"] = "in_memory"
        else:
            own |= {
                "launcher_dir": str(self.prefix / "libexec/mesos"),
                "runtime_dir": f"{folder}.run",
                "fetcher_cache_dir": f"{folder}.fetched",
                "docker_store_dir": f"{folder}.store",
                "cgroups_root": f"{self.cgroup_prefix}-{port}",
                "systemd_enable_support": "false",
                "registration_backoff_factor": "50ms",
                "authentication_backoff_factor": "50ms",
            }
            # On cgroup v1, Clusterd's agent aborts at its start unless it has a cgroup isolator.
            flags = flags | {"isolation": f"{flags.get('isolation', 'posix/mem')},cgroups/cpu"}
            wrapper = prepare_cgroups(own["cgroups_root"])
        given = [f"--{name}={value}" for name, value in (own | flags).items()]
        return [*wrapper, str(self.prefix / f"sbin/mesos-{part}"), *given]


def prepare_cgroups(root: str) -> list[str]:
    """Returns the command through which the agent must be started, if any."""
    if (CGROUPS / "cgroup.controllers").exists():
        (CGROUPS / root).mkdir(parents=True, exist_ok=True)
        # Mesos enables controllers only below its own root.
        for cgroup in [*reversed(Path(root).parents), Path(root)]:
            (CGROUPS / cgroup / "cgroup.subtree_control").write_text("+cpu +memory")
    elif (CGROUPS / "unified").is_mount():
        # Later versions refuse a host with both kinds of cgroups. Only the agent's own mounts lose the empty one.
        return ["unshare", "--mount", "--propagation=slave", "sh", "-c", f'umount {CGROUPS}/unified && exec "$@"', "sh"]
    return []


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
    return port


class Part:
    """A master or an agent."""

    def __init__(self, mesos: LocalMesos | ApacheMesos, kind: str, folder: Path, flags: Flags) -> None:
        self.kind, self.folder, port = kind, folder, free_port()
        self.address, self.log = f"127.0.0.1:{port}", folder.with_suffix(".log")
        self.command = mesos.command(kind, folder, port, {name: self._text(name, it) for name, it in flags.items()})

    def _text(self, name: str, value: object) -> str:
        if isinstance(value, dict):
            file = self.folder.with_suffix(f".{name}")
            file.write_text(json.dumps(value))
            return f"file://{file}"
        return str(value).lower() if isinstance(value, bool) else str(value)

    def start(self) -> bool:
        """Returns whether it came to answer, rather than exit."""
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log)
        for _ in range(START_SECONDS * 50):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.02)
                return False
            if self._answers():
                return True
        raise TimeoutError(f"the {self.kind} does not answer")

    def _answers(self) -> bool:
        # An agent that is recovering answers 503, and its executors must be able to subscribe meanwhile.
        ready = (200,) if self.kind == "master" else (200, 503)
        try:
            return Operator(self.address, ADMIN).post("GET_HEALTH") in ready
        except (OSError, http.client.HTTPException):
            return False

    def restart(self) -> None:
        self.process.kill()
        self.process.wait()
        assert self.start()

    def stop(self) -> None:
        # SIGUSR1 makes an agent take its executors with it.
        self.process.send_signal(signal.SIGUSR1 if self.kind == "agent" else signal.SIGKILL)
        # Mesos's agent can hang if the signal comes while it is already exiting, as after MARK_AGENT_GONE.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_SECONDS)
        self.process.kill()
        self.process.wait()


class Cluster:
    def __init__(self, mesos: LocalMesos | ApacheMesos, folder: Path) -> None:
        self.mesos, self.folder = mesos, folder
        self.parts: list[Part] = []

    def try_start(self, kind: str, flags: Flags) -> bool:
        if kind == "master":
            defaults: Flags = {"allocation_interval": "50ms"}
        else:
            defaults = {"master": self.master, "resources": RESOURCES, "executor_shutdown_grace_period": "100ms"}
        self.parts.append(Part(self.mesos, kind, self.folder / f"{kind}-{len(self.parts)}", defaults | flags))
        started = self.parts[-1].start()
        if started and kind == "master":
            self.master: str = self.parts[-1].address
        return started

    def start_master(self, **flags: object) -> str:
        assert self.try_start("master", flags), "the master did not start"
        return self.master

    def start_agent(self, **flags: object) -> Part:
        """Returns before the agent has registered."""
        assert self.try_start("agent", flags), "the agent did not start"
        return self.parts[-1]

    def stop(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self.mesos.clean)
            for part in self.parts:
                stack.callback(part.stop)

    def logs(self) -> str:
        ends = [(part.log.name, *part.log.read_text(errors="replace").splitlines()[-40:]) for part in self.parts]
        return "\n\n".join("\n".join(lines) for lines in ends)
