//! The released version chose each node's network by its files, and left its bridge behind.

use std::fs;

use mesolet_integration::{Cluster, Machine, Runtime, http, pod, wait_for};
use serde_json::{Value, json};

use super::{install_new, released, wait_for_rollout};
use crate::network::cleanup::{state, wait_for_state};
use crate::network::mesos_access::Client;
use crate::network::modes::address;

const SCHEDULER: &str = "10.201.0.1:10251";

fn agent() -> Option<Value> {
    Some(http::get(SCHEDULER, "/api/v1/agents").ok()?.ok().ok()?.json()[0].take())
}

fn upgrade(machine: &Machine, cluster: &Cluster) -> String {
    let sha256 = install_new(machine);
    // A cluster that is up keeps its own copy of the binary.
    machine
        .output(
            machine
                .command("cp")
                .arg("--remove-destination")
                .args([machine.binary(), cluster.dir().join("bin/mesolet")]),
        )
        .success();
    cluster.stop("scheduler");
    cluster.local("up", &[]).success();
    sha256
}

#[test]
#[ignore = "make test-upgrade"]
fn a_cni_network_that_the_scheduler_cannot_see_halts_the_upgrade_until_it_is_named() {
    let machine = Machine::without_runtime();
    machine.install(&released());
    let settings = format!("--arg=scheduler=--settings={}", machine.write("settings.yaml", "{}").display());
    let cluster = machine.start_cluster(Runtime::Cri, 1, &[&settings]);
    let run = |name: &str| {
        cluster.apply(pod(name, json!({"containers": [{}]})));
        address(&cluster, name)
    };
    let range = json!({"subnet": "10.244.0.0/24", "rangeStart": "10.244.0.200", "rangeEnd": "10.244.0.209"});
    let network = json!({"cniVersion": "1.0.0", "name": "theirs", "type": "ptp", "ipam": {"type": "host-local", "ranges": [[range]]}});
    fs::write(cluster.host("agent-1").path("/var/lib/cni/net.d/10.conf"), network.to_string()).unwrap();
    assert_eq!(run("before"), "10.244.0.200");

    let sha256 = upgrade(&machine, &cluster);
    wait_for("the executor to roll back", || agent().is_some_and(|it| it["rollout"] == "rolledBack"));
    assert_eq!(run("halted"), "10.244.0.201");

    cluster.stop("scheduler");
    machine.write("settings.yaml", "{pod-network: cni}");
    cluster.start("scheduler");
    wait_for("the upgrade", || {
        agent().is_some_and(|it| it["executorSha256"] == sha256 && it["rollout"] == "needsRestart")
    });
    assert_eq!(run("after"), "10.244.0.202");
    assert_eq!(cluster.get("pod/before")["status"]["containerStatuses"][0]["restartCount"], 0);
}

#[test]
#[ignore = "make test-upgrade"]
fn what_released_executors_have_put_on_an_agent_goes_with_the_first_new_one() {
    let machine = Machine::without_runtime();
    machine.install(&released());
    let cluster = machine.start_cluster(Runtime::Cri, 1, &["--arg=scheduler=--executor-suicide-timeout=3s"]);
    let host = cluster.host("agent-1");
    let wait_for_exit = || wait_for("no executor", || !host.processes().iter().any(|it| it.has_arg("executor")));
    let run = |name: &str| {
        cluster.apply(pod(name, json!({"containers": [{"ports": [{"containerPort": 80, "hostPort": 31080}]}]})));
        address(&cluster, name);
        wait_for("kube-proxy", || state(&cluster).iter().any(|it| it.contains("KUBE-SERVICES")));
    };
    wait_for_exit();
    let before = state(&cluster);
    run("ended");
    cluster.kubectl(&["delete", "pod/ended"]);
    wait_for_exit();
    run("upgraded");

    let sha256 = upgrade(&machine, &cluster);
    wait_for_rollout(SCHEDULER, 1, &sha256);
    cluster.kubectl(&["delete", "pod/upgraded"]);
    wait_for_state(&cluster, &before);
}

#[test]
#[ignore = "make test-upgrade"]
fn an_upgrade_waits_for_nft_and_then_closes_mesos_to_running_pods() {
    let machine = Machine::without_runtime();
    machine.install(&released());
    let cluster = machine.start_cluster(Runtime::Cri, 1, &[]);
    let [client, other] = ["client", "other"].map(|name| Client::start(&cluster, name, "agent-1", json!({})));
    client.wait_until_open(cluster.master());
    let nft = cluster.on("agent-1", &["sh", "-c", "command -v nft"]).success().stdout;
    cluster.on("agent-1", &["mount", "--bind", "/dev/null", nft.trim()]).success();

    let sha256 = upgrade(&machine, &cluster);
    wait_for("the executor to roll back", || agent().is_some_and(|it| it["rollout"] == "rolledBack"));
    cluster.on("agent-1", &["umount", nft.trim()]).success();
    cluster.stop("scheduler");
    cluster.start("scheduler");
    wait_for("the upgrade", || agent().is_some_and(|it| it["executorSha256"] == sha256));
    client.wait_until_closed(cluster.master());
    client.assert_cannot_forge(&machine, &other);
    assert_eq!(cluster.get("pod/client")["status"]["containerStatuses"][0]["restartCount"], 0);
}
