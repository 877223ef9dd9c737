//! Pods that run the [dialer](super::dialer), at addresses that the test chooses, and what they may and do receive.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs};

use mesolet_integration::{Api, Cluster, ClusterHost, Machine, NetworkNamespace, pod, wait_for};
use serde_json::{Value, json};

use super::{AGENTS, create, create_namespace, deny_all, parse_address, path, policies_of, wait_until_ready};

pub(super) const NAMESPACE: &str = "churn";
/// The last byte of the first address. On each agent the server has it, then come the open pod and the changing pod.
const FIRST: u8 = 101;
/// The fourth is for a pod whose first sandbox was lost.
const ADDRESSES: u8 = 4;

/// What a pod is to the policies. Its name starts with this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Exchanges packets only with friends.
    Server,
    /// Like `Friend` and `Stranger`, selected by no policy.
    Open,
    Friend,
    Stranger,
    /// Denied both ways.
    Closed,
    NoIngress,
    NoEgress,
}

impl Role {
    const ALL: [Self; 7] =
        [Self::Server, Self::Open, Self::Friend, Self::Stranger, Self::Closed, Self::NoIngress, Self::NoEgress];

    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn of(pod: &str) -> Self {
        Self::ALL.into_iter().find(|role| pod.starts_with(&role.name())).unwrap_or_else(|| panic!("who is {pod:?}?"))
    }

    fn may_dial(self, server: Self) -> bool {
        match (self, server) {
            (Self::Closed | Self::NoEgress, _) | (_, Self::Closed | Self::NoIngress) => false,
            (Self::Server, other) | (other, Self::Server) => other == Self::Friend,
            _ => true,
        }
    }

    fn denied_types(self) -> &'static [&'static str] {
        match self {
            Self::Closed => &["Ingress", "Egress"],
            Self::NoIngress => &["Ingress"],
            Self::NoEgress => &["Egress"],
            _ => &[],
        }
    }

    /// A SYN holds no name, so each role has source ports of its own.
    fn source_ports(self) -> [u16; 2] {
        let first = 10_000 + 5000 * self as u16;
        [first, first + 4999]
    }
}

pub(super) struct Testbed<'a> {
    pub(super) api: &'a Api,
    pub(super) hosts: [ClusterHost<'a>; 2],
    machine: &'a Machine,
    /// The first three bytes of each agent's pods' addresses.
    ranges: [[u8; 3]; 2],
    count: AtomicUsize,
    pub(super) servers: Vec<Value>,
    open: Vec<Value>,
}

impl<'a> Testbed<'a> {
    pub(super) fn start(machine: &'a Machine, cluster: &Cluster<'a>, api: &'a Api) -> Self {
        let source = machine.write("dialer/dialer.rs", include_str!("dialer.rs"));
        let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
        rustc.args(["--edition=2024", "-Ctarget-feature=+crt-static", "--out-dir"]).arg(source.parent().unwrap());
        machine.output(rustc.arg(&source)).success();
        fs::create_dir(machine.dir().join("seen")).unwrap();
        create_namespace(api, NAMESPACE);

        let hosts = AGENTS.map(|agent| cluster.host(agent));
        let probed = AGENTS.map(|agent| {
            let probe = |handler: &str| json!({handler: {"port": 80}, "periodSeconds": 1});
            let container = json!({
                "sh": "mkdir /tmp/www; touch /tmp/www/index.html; exec httpd -f -p 80 -h /tmp/www",
                "startupProbe": probe("tcpSocket"),
                "readinessProbe": probe("httpGet"),
            });
            let mut pod = pod(agent, json!({"nodeName": agent, "containers": [container]}));
            pod["metadata"] = json!({"name": agent, "namespace": NAMESPACE, "labels": {"probed": agent}});
            let selector = json!({"matchLabels": {"probed": agent}});
            create(api, "networkpolicies", &deny_all(NAMESPACE, agent, selector, Role::Closed.denied_types()));
            create(api, "pods", &pod)
        });
        machine.step("probes work under a policy that denies everything");
        let ranges = probed.map(|pod| {
            let [a, b, c, _] = parse_address(&wait_until_ready(api, &pod)["status"]["podIP"]).octets();
            [a, b, c]
        });

        api.delete(&policies_of(NAMESPACE), None).unwrap();
        let mut testbed = Self { api, hosts, machine, ranges, count: 0.into(), servers: Vec::new(), open: Vec::new() };
        testbed.open = testbed.start_lasting(Role::Open, FIRST + 1);
        testbed
    }

    /// Until this, the cluster has no policy.
    pub(super) fn start_servers(&mut self) {
        let friends = [json!({"podSelector": {"matchLabels": {"role": "friend"}}})];
        let mut policy = deny_all(NAMESPACE, "servers", json!({"matchLabels": {"role": "server"}}), &[]);
        (policy["spec"]["ingress"], policy["spec"]["egress"]) = (json!([{"from": friends}]), json!([{"to": friends}]));
        create(self.api, "networkpolicies", &policy);
        self.servers = self.start_lasting(Role::Server, FIRST);
    }

    /// Starts one on each agent, with a counter of the segments from pods that may not dial it.
    fn start_lasting(&self, role: Role, last: u8) -> Vec<Value> {
        let pods = [0, 1].map(|agent| self.create_at(role, agent, last)).map(|pod| wait_until_ready(self.api, &pod));
        let denied = Role::ALL.into_iter().filter(|client| !client.may_dial(role));
        let ports = Vec::from_iter(denied.map(Role::source_ports).map(|[first, last]| format!("{first}-{last}")));
        let chain = "add table ip test; add chain ip test input { type filter hook input priority 0; }";
        let rule = format!("add rule ip test input iif != lo tcp sport {{ {} }} counter", ports.join(","));
        pods.iter().for_each(|pod| _ = self.nft(pod, &format!("{chain}; {rule}")));
        pods.into()
    }

    /// Creates a pod at the address that the last such pod on that agent had. If it needs a policy, that is created
    /// just before it.
    pub(super) fn create(&self, role: Role, agent: usize) -> Value {
        self.create_at(role, agent, FIRST + 2)
    }

    fn create_at(&self, role: Role, agent: usize, last: u8) -> Value {
        let name = format!("{}-{}", role.name(), self.count.fetch_add(1, Ordering::Relaxed));
        let peers =
            [0, 1].map(|agent| (FIRST..FIRST + ADDRESSES).map(move |last| self.address(agent, last).to_string()));
        let peers = Vec::from_iter(peers.into_iter().flatten());
        let container = |own: &str, rounds: &str| {
            json!({
                "name": own,
                "command": ["/dialer/dialer", name, rounds],
                "args": peers,
                "volumeMounts": (["dialer", "seen"].map(|it| json!({"name": it, "mountPath": format!("/{it}")}))),
            })
        };
        let ports = role.source_ports().map(|port| port.to_string()).join(" ");
        let mut pod = pod(
            &name,
            json!({
                "nodeName": AGENTS[agent],
                "securityContext": {"sysctls": [{"name": "net.ipv4.ip_local_port_range", "value": ports}]},
                "initContainers": [container("init", "10")],
                "containers": [container("main", "0")],
                "volumes": (["dialer", "seen"].map(|it| json!({"name": it, "hostPath": {"path": self.machine.dir().join(it)}}))),
            }),
        );
        pod["metadata"] = json!({"name": name, "namespace": NAMESPACE, "labels": {"role": role.name(), "first": name}});
        fs::write(self.leases(agent).join("last_reserved_ip.0"), self.address(agent, last - 1).to_string()).unwrap();
        // The pod is relabelled later, from the first of these to the second.
        for key in ["second", "first"].into_iter().filter(|_| !role.denied_types().is_empty()) {
            let selector = json!({"matchLabels": {key: name}});
            let policy = deny_all(NAMESPACE, &format!("{name}-{key}"), selector, role.denied_types());
            create(self.api, "networkpolicies", &policy);
        }
        create(self.api, "pods", &pod)
    }

    /// With no grace, the object is gone while the pod still runs.
    pub(super) fn delete(&self, pod: &Value, grace_seconds: u32) {
        self.api.delete(&path("pods", pod), Some(grace_seconds)).unwrap();
    }

    pub(super) fn wait_until_address_is_free(&self, agent: usize) {
        wait_for("the pod's address to be free", || !self.is_address_taken(agent));
    }

    pub(super) fn wait_until_address_is_taken(&self, agent: usize) {
        wait_for("the pod to get its address", || self.is_address_taken(agent));
    }

    fn is_address_taken(&self, agent: usize) -> bool {
        (FIRST + 2..FIRST + ADDRESSES)
            .any(|last| self.leases(agent).join(self.address(agent, last).to_string()).exists())
    }

    pub(super) fn wait_until_dialled(&self, pod: &Value) {
        wait_for(&format!("{} to dial", name(pod)), || self.seen(name(pod)).contains("dialled"));
    }

    /// Waits until all that the pod may exchange with the lasting pods has been seen.
    pub(super) fn wait_until_connected(&self, pod: &Value) {
        let peers = self.servers.iter().chain(&self.open).map(name);
        for (client, server) in peers.flat_map(|peer| [(peer, name(pod)), (name(pod), peer)]) {
            for how in ["tcp", "udp", "udp-fixed"].into_iter().filter(|_| Role::of(client).may_dial(Role::of(server))) {
                let line = format!("reply {server} {how}");
                wait_for(&format!("{client} to see {line:?}"), || self.seen(client).contains(&line));
            }
        }
    }

    /// Everything that has arrived so far, and should not have.
    pub(super) fn leaks(&self) -> Vec<String> {
        let mut leaks = Vec::new();
        for file in fs::read_dir(self.machine.dir().join("seen")).unwrap() {
            let pod = file.unwrap().file_name().into_string().unwrap();
            let own = Role::of(&pod);
            let is_allowed = |line: &String| match Vec::from_iter(line.split(' '))[..] {
                ["request", peer, _] => Role::of(peer).may_dial(own),
                ["reply", peer, _] => own.may_dial(Role::of(peer)),
                ["either", peer, _] => Role::of(peer).may_dial(own) || own.may_dial(Role::of(peer)),
                ["segments"] => own != Role::Closed,
                _ => line == "dialled",
            };
            leaks.extend(self.seen(&pod).iter().filter(|line| !is_allowed(line)).map(|line| format!("{pod}: {line}")));
        }
        for pod in self.servers.iter().chain(&self.open) {
            let listed = self.nft(pod, "list table ip test");
            let count = listed.split_once("counter packets ").unwrap().1.split(' ').next().unwrap();
            leaks.extend((count != "0").then(|| format!("{}: denied segments, {count}", name(pod))));
        }
        leaks
    }

    /// A line that is still being written is left out.
    fn seen(&self, pod: &str) -> BTreeSet<String> {
        let text = fs::read_to_string(self.machine.dir().join("seen").join(pod)).unwrap_or_default();
        text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).map(str::to_owned).collect()
    }

    fn nft(&self, pod: &Value, script: &str) -> String {
        let mut nft = self.machine.command("nft");
        let output = NetworkNamespace::of_pod(pod).enter(|| nft.arg(script).output().unwrap());
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn address(&self, agent: usize, last: u8) -> Ipv4Addr {
        let [a, b, c] = self.ranges[agent];
        Ipv4Addr::new(a, b, c, last)
    }

    /// The directory of the `host-local` plugin, which gives out the address after the last one that it gave.
    fn leases(&self, agent: usize) -> PathBuf {
        fs::read_dir(self.hosts[agent].path("/run/cni/networks")).unwrap().next().unwrap().unwrap().path()
    }
}

pub(super) fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}
