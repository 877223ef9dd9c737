//! No denied packet arrives while pods are made, relabelled and deleted, and mesolet's processes are killed.

use std::net::SocketAddrV4;
use std::time::{Duration, Instant};

use mesolet_integration::{Api, Cluster, Machine, NetworkNamespace, Signal, wait_for};
use serde_json::{Value, json};

use super::model::Protocol;
use super::sockets::{Endpoint, dial_marked};
use super::testbed::{NAMESPACE, Role, Testbed, name};
use super::{AGENTS, parse_address, path, policies_of, relabel, wait_until_ready};

/// An executor gives up at its child's sixth crash in a minute.
const KILLS_A_MINUTE: usize = 4;
const PORT: u16 = 80;

/// What goes wrong while a pod takes over a friend's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    None,
    /// On the pod's own node: once when its sandbox is made, and again when it is deleted.
    KillChild,
    /// While the pod and its policy are created, so that the node may read them in either order.
    FreezeChild,
    /// On the other node, while the pod runs.
    KillOtherChild,
    /// So the other node takes the pod for the friend, and knows nothing of its policy.
    FreezeOtherChild,
    /// So the friend's record outlasts the friend, and the pod's own record comes late.
    KillScheduler,
}

pub(super) const SAMPLE: [(Role, Fault); 2] =
    [(Role::Closed, Fault::KillChild), (Role::Stranger, Fault::FreezeOtherChild)];

pub(super) fn every_round() -> Vec<(Role, Fault)> {
    let of_children = [Fault::KillChild, Fault::FreezeChild, Fault::KillOtherChild, Fault::FreezeOtherChild];
    let faults = [Fault::None, Fault::KillScheduler].into_iter().chain(of_children);
    // Rounds alternate between the agents, so an odd number for each role gives each fault to both.
    let faults = Vec::from_iter(faults.chain([Fault::None]));
    let roles = [Role::Closed, Role::Stranger, Role::NoIngress, Role::NoEgress];
    Vec::from_iter(roles.into_iter().flat_map(|role| faults.iter().map(move |fault| (role, *fault))))
}

pub(super) struct Churn<'a> {
    machine: &'a Machine,
    cluster: &'a Cluster<'a>,
    testbed: Testbed<'a>,
    kills: [Vec<Instant>; 2],
}

impl<'a> Churn<'a> {
    /// A node with no policy watches no records. So this first creates, `first_policies` times, a
    /// pod whose policy is the only one.
    pub(super) fn start(machine: &'a Machine, cluster: &'a Cluster<'a>, api: &'a Api, first_policies: usize) -> Self {
        let mut testbed = Testbed::start(machine, cluster, api);
        for agent in (0..first_policies).map(|number| number % 2) {
            machine.step(&format!("the cluster's first policy comes just before its pod on {}", AGENTS[agent]));
            let pod = testbed.create(Role::Closed, agent);
            testbed.wait_until_dialled(&pod);
            testbed.delete(&pod, 0);
            testbed.wait_until_address_is_free(agent);
            assert_eq!(testbed.leaks(), [""; 0]);
            api.delete(&policies_of(NAMESPACE), None).unwrap();
        }
        testbed.start_servers();
        Self { machine, cluster, testbed, kills: Default::default() }
    }

    /// In each round a friend talks to everyone, and then a pod with fewer rights gets its address.
    pub(super) fn run(&mut self, rounds: &[(Role, Fault)]) {
        for (number, &(role, fault)) in rounds.iter().enumerate() {
            self.machine
                .step(&format!("{role:?} follows a friend on {}, with the fault {fault:?}", AGENTS[number % 2]));
            self.round(role, fault, number % 2, (number / 2 % 2) as u32);
            assert_eq!(self.testbed.leaks(), [""; 0]);
        }
    }

    fn round(&mut self, role: Role, fault: Fault, agent: usize, grace_seconds: u32) {
        let (api, other) = (self.testbed.api, 1 - agent);
        let friend = self.start_friend(agent);
        let frozen = (fault == Fault::FreezeOtherChild).then(|| self.testbed.hosts[other].child());
        frozen.iter().for_each(|child| child.signal(Signal::SIGSTOP));
        if fault == Fault::KillScheduler {
            self.cluster.stop("scheduler");
        }
        self.testbed.delete(&friend, 0);
        self.testbed.wait_until_address_is_free(agent);

        let own = (fault == Fault::FreezeChild).then(|| self.testbed.hosts[agent].child());
        own.iter().for_each(|child| child.signal(Signal::SIGSTOP));
        let pod = self.testbed.create(role, agent);
        own.iter().for_each(|child| child.signal(Signal::SIGCONT));
        if fault == Fault::KillScheduler {
            self.cluster.start("scheduler");
        }
        if matches!(fault, Fault::KillChild | Fault::KillScheduler) {
            self.testbed.wait_until_address_is_taken(agent);
        }
        match fault {
            Fault::KillChild => self.kill_child(agent),
            Fault::KillScheduler => {
                self.cluster.stop("scheduler");
                self.cluster.start("scheduler");
            }
            _ => {}
        }
        self.testbed.wait_until_dialled(&pod);
        if fault == Fault::KillScheduler {
            self.cluster.stop("scheduler");
        }
        relabel(api, &path("pods", &pod), json!({"first": null, "second": name(&pod)}));
        match fault {
            Fault::KillOtherChild => self.kill_child(other),
            Fault::KillScheduler => self.cluster.start("scheduler"),
            _ => frozen.iter().for_each(|child| child.signal(Signal::SIGCONT)),
        }
        self.testbed.wait_until_connected(&pod);
        let address = wait_until_ready(api, &pod)["status"]["podIP"].take();
        assert!(address == friend["status"]["podIP"] || fault == Fault::KillChild, "{address} is not the friend's");

        self.testbed.delete(&pod, grace_seconds);
        if fault == Fault::KillChild {
            self.kill_child(agent);
        }
        self.testbed.wait_until_address_is_free(agent);
    }

    /// The friend shows that the pods do dial, and that what is allowed gets through.
    fn start_friend(&self, agent: usize) -> Value {
        let friend = self.testbed.create(Role::Friend, agent);
        self.testbed.wait_until_connected(&friend);
        wait_until_ready(self.testbed.api, &friend)
    }

    fn kill_child(&mut self, agent: usize) {
        let (kills, host) = (&mut self.kills[agent], &self.testbed.hosts[agent]);
        let recent = || kills.iter().filter(|at| at.elapsed() < Duration::from_secs(62)).count();
        wait_for("earlier crashes to be forgotten", || recent() < KILLS_A_MINUTE);
        let child = host.child();
        child.signal(Signal::SIGKILL);
        kills.push(Instant::now());
        wait_for("a new child", || host.child().pid != child.pid);
    }

    pub(super) fn check_open_connections(&mut self) {
        self.machine.step("allowed connections stay open while both children and the scheduler are killed");
        let (api, friend) = (self.testbed.api, self.start_friend(0));
        let (client, servers) = (endpoint(&friend), Vec::from_iter(self.testbed.servers.iter().map(endpoint)));
        let dials = Vec::from_iter(servers.iter().flat_map(|server| Protocol::BOTH.map(|protocol| (server, protocol))));
        let open_all = || {
            let open =
                dials.iter().map(|(server, protocol)| server.open(*protocol, target(server), PORT, None).unwrap());
            client.network.enter(|| Vec::from_iter(open))
        };
        let connections = open_all();
        let exchange = || {
            connections.iter().for_each(|connection| connection.exchange().unwrap());
            open_all();
        };
        self.cluster.stop("scheduler");
        for (agent, name) in AGENTS.into_iter().enumerate() {
            let lease = || self.cluster.get(&format!("-n kube-node-lease lease/{name}"))["spec"]["renewTime"].take();
            self.kill_child(agent);
            let before = lease();
            wait_for("the new child to renew its Lease", || {
                exchange();
                lease() != before
            });
        }
        self.cluster.start("scheduler");
        exchange();

        self.machine.step("a friend that is relabelled loses its open connections");
        relabel(api, &path("pods", &friend), json!({"role": "former-friend"}));
        for server in &servers {
            wait_until_closed(&client, server);
        }
        connections.into_iter().for_each(|connection| _ = connection.send_marked());
        self.testbed.delete(&friend, 0);
        self.testbed.wait_until_address_is_free(0);
        assert!(servers.iter().chain([&client]).all(|endpoint| endpoint.leaks().is_empty()));
        assert_eq!(self.testbed.leaks(), [""; 0]);
    }

    /// Packets do leak in this one, so it is the last.
    pub(super) fn check_that_leaks_are_seen(&self) {
        self.machine.step("every kind of leak is seen once the policies are gone");
        let pod = self.testbed.create(Role::Closed, 0);
        self.testbed.wait_until_dialled(&pod);
        assert_eq!(self.testbed.leaks(), [""; 0]);
        self.testbed.api.delete(&policies_of(NAMESPACE), None).unwrap();
        let pod = name(&pod);
        let mut expected = vec![format!("{pod}: segments")];
        for peer in self.testbed.servers.iter().map(name) {
            expected.extend([format!("{peer}: denied segments"), format!("{peer}: either {pod} udp")]);
            for (kind, how) in
                ["request", "reply"].into_iter().flat_map(|it| [(it, "tcp"), (it, "udp"), (it, "udp-fixed")])
            {
                expected.extend([format!("{pod}: {kind} {peer} {how}"), format!("{peer}: {kind} {pod} {how}")]);
            }
        }
        wait_for("the leaks", || {
            let leaks = self.testbed.leaks();
            let missing = expected.iter().find(|it| !leaks.iter().any(|leak| leak.split(',').next() == Some(it)));
            missing.map_or(Ok(()), Err)
        });
    }
}

pub(super) fn endpoint(pod: &Value) -> Endpoint {
    Endpoint::new(NetworkNamespace::of_pod(pod), parse_address(&pod["status"]["podIP"]), &[PORT])
}

fn target(server: &Endpoint) -> SocketAddrV4 {
    SocketAddrV4::new(server.address, PORT)
}

/// Waits until a datagram that was sent at the last poll has not arrived.
pub(super) fn wait_until_closed(client: &Endpoint, server: &Endpoint) {
    let mut sent = false;
    wait_for("the server to be closed", || {
        let closed = server.leaks().is_empty() && std::mem::replace(&mut sent, true);
        if !closed {
            client.network.enter(|| dial_marked(Protocol::Udp, target(server)));
        }
        closed
    });
}

pub(super) fn wait_until_open(client: &Endpoint, server: &Endpoint) {
    let open = || server.open(Protocol::Tcp, target(server), PORT, Some(Duration::from_millis(100))).map(drop);
    client.network.enter(|| wait_for("the server to be open", open));
}
