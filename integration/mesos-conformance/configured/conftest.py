"""Every case here gets an empty cluster, and starts a master and agents with the flags that it is about."""

import tempfile
from pathlib import Path

import pytest
from cluster import ApacheMesos, Cluster, LocalMesos


@pytest.fixture
def cluster(request):
    mesolet, prefix = request.config.getoption("--mesolet"), request.config.getoption("--mesos")
    assert mesolet or prefix, "give --mesolet or --mesos, or else --ignore=configured"
    with tempfile.TemporaryDirectory(prefix="mesos-configured-") as name:
        # Executors that run as another user must reach their sandboxes.
        Path(name).chmod(0o755)
        cluster = Cluster(ApacheMesos(prefix) if prefix else LocalMesos(mesolet), Path(name))
        yield cluster
        # pytest shows this only if the case failed.
        print(cluster.logs())
        cluster.stop()
