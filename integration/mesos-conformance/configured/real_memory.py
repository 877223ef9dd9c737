"""What becomes of an executor's memory limit when one of its tasks ends.

The local Mesos has no cgroups, so this file runs only when it is named, with --mesos and --memory-limit. The limit is
`kept` by Apache Mesos, and by Clusterd on cgroup v1. Clusterd on cgroup v2 has it `lowered`, whatever is in use.
"""

from pathlib import Path

from client import Executor, Scheduler, scalar


def hard_limit_mib(executor):
    lines = Path(f"/proc/{executor.pid}/cgroup").read_text().splitlines()
    cgroups = {controllers: path for _, controllers, path in (line.split(":", 2) for line in lines)}
    if "memory" in cgroups:
        return int(Path(f"/sys/fs/cgroup/memory{cgroups['memory']}/memory.limit_in_bytes").read_text()) >> 20
    # On cgroup v2 the processes are in a leaf below the container's own cgroup.
    return int(Path(f"/sys/fs/cgroup{cgroups[''].removesuffix('/leaf')}/memory.max").read_text()) >> 20


def test_the_limit_after_a_task_has_ended(cluster, request):
    expected = request.config.getoption("--memory-limit")
    assert expected, "give --memory-limit"
    scheduler = Scheduler(cluster.start_master())
    cluster.start_agent(isolation="cgroups/mem")
    executor = Executor(scheduler)
    executor.run()
    scheduler.launch(scheduler.offer(), executor.task("u", resources=[scalar("cpus", 0.1), scalar("mem", 256)]))
    executor.stream.take("LAUNCH")
    assert hard_limit_mib(executor) == 320
    executor.update("u", "TASK_FINISHED")
    scheduler.status("u")
    assert hard_limit_mib(executor) == {"kept": 320, "lowered": 64}[expected]
