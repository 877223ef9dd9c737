"""Runs this suite against the local Mesos: run.py PATH_TO_MESOLET [PYTEST_ARGUMENT...]"""

from __future__ import annotations

import http.client
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

SUITE = Path(__file__).resolve().parent
RESOURCES = "cpus:2;mem:2048;disk:1000;ports:[31000-32000]"


class Part:
    """A master or an agent, which is restarted whenever a test asks through a pair of named pipes."""

    def __init__(self, mesolet: str, name: str, folder: Path, upstream: list[Part], *flags: str) -> None:
        self.name = name
        self.upstream = list(upstream)
        self.log = folder / f"{name}.log"
        self.command = [mesolet, "local", name, "--dir", str(folder / name), *flags]
        self.address = "127.0.0.1:0"
        self.request, self.reply = folder / f"{name}.request", folder / f"{name}.reply"
        subprocess.run(["mkfifo", self.request, self.reply], check=True)
        self.start()
        threading.Thread(target=self.serve_restarts, daemon=True).start()

    def start(self) -> None:
        with self.log.open("a") as log:
            command = [*self.command, "--listen", self.address]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        assert self.process.stdout
        line: str = self.process.stdout.readline()
        if not line.startswith("listening on "):
            sys.exit(f"the {self.name} did not start:\n{self.log.read_text()}")
        self.address = line.split()[-1]

    def catch_up(self) -> None:
        """Waits for what it has already received to be handled: it has one thread, so a new request comes after.

        The cases assume that an acknowledgement sent before a restart has reached the agent's disk. If it has not,
        the status rightly comes again, here as in Mesos.
        """
        connection = http.client.HTTPConnection(self.address, timeout=20)
        connection.request("GET", "/health")
        connection.getresponse().read()
        connection.close()

    def serve_restarts(self) -> None:
        while True:
            self.request.read_text()
            for part in [*self.upstream, self]:
                part.catch_up()
            self.process.kill()
            self.process.wait()
            time.sleep(1)
            self.start()
            self.reply.write_text("")

    def restart_option(self) -> str:
        return f"--restart-{self.name}=: >{shlex.quote(str(self.request))}; cat {shlex.quote(str(self.reply))}"

    def stop(self) -> None:
        # SIGUSR1 makes an agent take its executors with it.
        self.process.send_signal(signal.SIGUSR1 if self.name == "agent" else signal.SIGTERM)
        self.process.wait()


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    mesolet, arguments = str(Path(sys.argv[1]).resolve()), sys.argv[2:]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with tempfile.TemporaryDirectory(prefix="mesos-conformance-") as name:
        folder = Path(name)
        # Executors that run as another user must reach their sandboxes.
        folder.chmod(0o755)
        parts = [Part(mesolet, "master", folder, [])]
        try:
            master = parts[0].address
            parts.append(Part(mesolet, "agent", folder, parts, "--master", master, "--resources", RESOURCES))
            pytest = [sys.executable, "-B", "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--master={master}"]
            restarts = [part.restart_option() for part in parts]
            command = [*pytest, *restarts, f"--mesolet={mesolet}", *arguments]
            status = subprocess.run(command, cwd=SUITE, check=False).returncode
        finally:
            for part in reversed(parts):
                part.stop()
        if status != 0:
            for part in parts:
                print(f"--- the end of the {part.name}'s log", *part.log.read_text().splitlines()[-40:], sep="\n")
        return status


if __name__ == "__main__":
    sys.exit(main())
