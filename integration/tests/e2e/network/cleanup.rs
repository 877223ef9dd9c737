//! However an executor ends, its agent's network is left as it was found.

use std::collections::BTreeSet;

use mesolet_integration::{Cluster, Machine, Runtime, Signal, http, pod, wait_for};
use serde_json::json;

use super::echo_server;

/// The host's own, with names and places close to those of mesolet, kube-proxy and portmap.
const OTHERS: &str = "ip link add mesolet-own type bridge; ip addr add 10.99.0.1/24 dev mesolet-own
    iptables -A FORWARD -i mesolet-own -j ACCEPT; iptables -N KUBE-ROUTER-INPUT; iptables -A INPUT -j KUBE-ROUTER-INPUT
    iptables -t nat -A POSTROUTING -s 10.99.0.0/24 ! -o mesolet-own -j MASQUERADE
    nft add table ip mesolet-own";

/// Another node's bridge with a pod on it.
const IN_USE: &str =
    "ip link add mesolet111111 type bridge; ip link add theirs master mesolet111111 type veth peer theirs0
    iptables -A FORWARD -i mesolet111111 -j ACCEPT
    mkdir -p /run/cni/networks/mesolet111111; echo id >/run/cni/networks/mesolet111111/10.98.0.2";

/// What an executor that kept no record of its bridge has left, on 10.244.9.0/24.
const ORPHAN: &str = r#"b=mesolet$(printf 10.244.9.0/24 | sha256sum | cut -c1-6)
    ip link add $b up type bridge; ip addr add 10.244.9.1/24 dev $b
    iptables -A FORWARD -i $b -j ACCEPT; iptables -A FORWARD -o $b -j ACCEPT
    iptables -t nat -A POSTROUTING -s 10.244.9.0/24 ! -o $b -j MASQUERADE
    iptables -t nat -N CNI-HOSTPORT-DNAT; iptables -t nat -N CNI-DN-1; iptables -t nat -A CNI-DN-1 -j DNAT --to 10.244.9.2
    iptables -t nat -A CNI-HOSTPORT-DNAT -p tcp -m comment --comment "dnat name: \"$b\" id: \"1\"" --dport 9 -j CNI-DN-1
    mkdir /run/cni/networks/$b; echo 1 >/run/cni/networks/$b/10.244.9.2"#;

/// iptables makes a table and its built-in chains on first use, for whoever comes first, so empty ones are not listed.
const STATE: &str = r#"ip -o link; ip -o addr; for v in -4 -6; do ip $v route show table all; ip $v rule; done
    { iptables-save; ip6tables-save; } | grep -v -e '^[#*C]' -e '^:[A-Z]* ACCEPT' | sed 's/ \[.*\]$//'
    nft list tables | grep -vE 'ip6? (filter|nat|mangle|raw)$'
    find /run/cni /var/lib/cni/net.d; find /var/lib -maxdepth 4 -name changes.json
    grep -H . /proc/sys/net/ipv4/conf/all/route_localnet"#;

pub(crate) fn state(cluster: &Cluster) -> Vec<String> {
    cluster.on("agent-1", &["sh", "-c", STATE]).success().stdout.lines().map(str::to_owned).collect()
}

#[track_caller]
pub(crate) fn wait_for_state(cluster: &Cluster, before: &[String]) {
    wait_for("the agent's network to be as it was", || {
        let now = state(cluster);
        let [a, b] = [before, &now].map(BTreeSet::from_iter);
        let differences = || format!("new: {:#?}\nlost: {:#?}", &b - &a, &a - &b);
        if now == before { Ok(()) } else { Err(differences()) }
    });
}

#[test]
#[ignore = "make test-long"]
fn an_executor_leaves_nothing_on_cri() {
    an_executor_leaves_nothing(Runtime::Cri, "iptables");
}

#[test]
#[ignore = "make test-long"]
fn an_executor_leaves_nothing_on_docker_with_kube_proxy_on_nftables() {
    an_executor_leaves_nothing(Runtime::Docker, "nftables");
}

fn an_executor_leaves_nothing(runtime: Runtime, proxy_mode: &str) {
    let machine = Machine::without_runtime();
    let flags =
        [&format!("--arg=scheduler=--proxy-mode={proxy_mode}"), "--arg=scheduler=--executor-suicide-timeout=3s"];
    let cluster = &machine.start_cluster(runtime, 1, &flags);
    let (host, sh) = (cluster.host("agent-1"), |script| cluster.on("agent-1", &["sh", "-ec", script]).success());
    let executor = || Vec::from_iter(host.processes().into_iter().filter(|it| it.has_arg("executor")));
    for (name, range, address) in [("near", "10.244.9.0/24", "10.201.0.9"), ("far", "10.244.8.0/24", "192.0.2.9")] {
        let status = json!({"addresses": [{"type": "InternalIP", "address": address}]});
        let (metadata, spec) = (json!({"name": name}), json!({"podCIDR": range}));
        cluster
            .apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec, "status": status}));
    }
    cluster.kubectl(&["create", "service", "nodeport", "web", "--tcp=8080", "--node-port=30080"]);
    let spec = json!({"podSelector": {}, "ingress": [{"ports": [{"port": 8080}]}]});
    cluster.apply(
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "p"}, "spec": spec}),
    );
    wait_for("no executor", || executor().is_empty());
    [OTHERS, IN_USE].into_iter().for_each(|script| _ = sh(script));
    let before = state(cluster);
    let run_pod = |name: &str| {
        let ports = json!([{"containerPort": 8080, "hostPort": 31080}]);
        let mut web =
            pod(name, json!({"nodeName": "agent-1", "containers": [{"sh": echo_server(name), "ports": ports}]}));
        web["metadata"]["labels"] = json!({"app": "web"});
        cluster.apply(web);
        for port in [30080, 31080] {
            wait_for("the pod to answer", || {
                http::get(&format!("10.201.0.2:{port}"), "/").is_ok_and(|it| it.text().starts_with(name))
            });
        }
    };

    machine.step("a stale bridge goes while the executor runs, so that its range can be another Node's");
    sh(ORPHAN);
    run_pod("idle");
    wait_for("the route to that Node", || sh("ip route get 10.244.9.5").stdout.contains("via 10.201.0.9"));
    machine.step("an idle executor exits");
    cluster.kubectl(&["delete", "pod/idle"]);
    wait_for_state(cluster, &before);

    machine.step("the warden cleans up after SIGKILL");
    run_pod("killed");
    executor().iter().filter(|it| !it.has_arg("--role=warden")).for_each(|it| it.signal(Signal::SIGKILL));
    wait_for_state(cluster, &before);

    machine.step("the next executor cleans up after the warden too was killed");
    run_pod("swept");
    let processes = executor();
    [Signal::SIGSTOP, Signal::SIGKILL].into_iter().for_each(|signal| {
        let (warden, others): (Vec<_>, Vec<_>) = processes.iter().partition(|it| it.has_arg("--role=warden"));
        let in_order = if signal == Signal::SIGSTOP { others } else { [warden, others].concat() };
        in_order.iter().for_each(|it| it.signal(signal));
    });
    wait_for_state(cluster, &before);

    if runtime == Runtime::Cri {
        machine.step("the firewall stays if the warden cannot remove the pods, and the next executor removes both");
        run_pod("stuck");
        let daemon = host.processes().into_iter().find(|it| it.has_arg("--config=containerd.toml")).unwrap();
        daemon.signal(Signal::SIGSTOP);
        let (warden, others): (Vec<_>, Vec<_>) = executor().into_iter().partition(|it| it.has_arg("--role=warden"));
        others.iter().for_each(|it| it.signal(Signal::SIGKILL));
        wait_for("the warden to give up", || executor().iter().all(|it| it.pid != warden[0].pid));
        let left = state(cluster).join("\n");
        daemon.signal(Signal::SIGCONT);
        assert!(["-protected", "-policy", "changes.json"].iter().all(|it| left.contains(it)), "{left}");
        assert!(!left.contains("KUBE-NODEPORTS"), "{left}");
        wait_for_state(cluster, &before);
    }

    machine.step("mesolet node restart");
    run_pod("restarted");
    let mut restart = machine.mesolet(&["node", "restart", "agent-1", "--force"]);
    machine.output(restart.env("KUBECONFIG", cluster.kubeconfig())).success();
    wait_for_state(cluster, &before);
}
