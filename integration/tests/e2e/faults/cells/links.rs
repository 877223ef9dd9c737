//! Cutting each link, each way and both.

use super::{Cell, Impact, LONG, SHORT, Timing};
use crate::faults::testbed::{AGENTS, Testbed};

#[derive(Clone, Copy)]
pub(super) struct Link {
    name: &'static str,
    /// The hosts of the side that dials, and of the side that listens.
    client: &'static str,
    server: &'static str,
    ports: &'static str,
    /// The client's port, if Apache Mesos answers over a second connection, which the server dials.
    reverse_port: Option<&'static str>,
    /// Whether the client loses ZooKeeper too. Only Apache Mesos has one, and it runs outside the hosts.
    cuts_zookeeper: bool,
    /// The length of a long cut, in seconds: more than all of the link's timeouts.
    long: u64,
    impact: Impact,
}

const fn link(name: &'static str, hosts: [&'static str; 2], ports: &'static str, long: u64, impact: Impact) -> Link {
    Link { name, client: hosts[0], server: hosts[1], ports, reverse_port: None, cuts_zookeeper: false, long, impact }
}

const TABLE: &str = "cuts";
const ETCD: &str = "2379";
const ZOOKEEPER: &str = "2181";
pub(super) const NODE_API: Link = link("node-api", [AGENTS[0], "control"], "6443", LONG, Impact::Unready);
pub(super) const CONTROL_API: Link = link("scheduler-api", ["control", "control"], "6443", LONG, Impact::AllUnready);
pub(super) const PARTITION: Link =
    Link { cuts_zookeeper: true, ..link("agent-control", [AGENTS[0], "control"], "1-65535", LONG, Impact::Unready) };
const LINKS: [Link; 8] = [
    Link { reverse_port: Some("5051"), ..link("agent-master", [AGENTS[0], "control"], "5050", 30, Impact::None) },
    link("scheduler-master", ["control", "control"], "5050", 50, Impact::None),
    link("executor-agent", [AGENTS[0], AGENTS[0]], "5051", LONG, Impact::None),
    NODE_API,
    // The controllers and DNS share the scheduler's address, and are cut off with it.
    CONTROL_API,
    link("api-etcd", ["control", "control"], ETCD, LONG, Impact::AllUnready),
    link("control-kubelet", ["control", AGENTS[0]], "31000-32000", 20, Impact::None),
    PARTITION,
];

pub(super) fn cells() -> Vec<Cell> {
    let mut cells = Vec::new();
    for (way, out, back) in [("both", true, true), ("out", true, false), ("back", false, true)] {
        for link in LINKS {
            for (length, seconds, impact) in [("short", SHORT, Impact::None), ("long", link.long, link.impact)] {
                cells.push(Cell::new(
                    format!("cut-{}-{way}-{length}", link.name),
                    impact,
                    Timing::AnyTime,
                    move |testbed| {
                        link.cut(testbed, out, back);
                        testbed.release_and_wait(seconds);
                        link.restore(testbed);
                    },
                ));
            }
        }
    }
    cells
}

impl Link {
    /// `out` is from the side that dials, and `back` is to it.
    pub(super) fn cut(self, testbed: &Testbed, out: bool, back: bool) {
        let (client, server, ports) = (testbed.host(self.client), testbed.host(self.server), self.ports);
        let [from, to] = [&client, &server].map(|host| if ports == ETCD { "127.0.0.1" } else { &host.address });
        let is_real = testbed.cluster.real().is_some();
        let reverse_port = self.reverse_port.filter(|_| is_real);
        if out {
            server.drop_packets(TABLE, &format!("ip saddr {from} tcp dport {ports}"));
            if let Some(port) = reverse_port {
                server.drop_packets(TABLE, &format!("ip saddr {from} tcp sport {port}"));
            }
        }
        if back {
            client.drop_packets(TABLE, &format!("ip saddr {to} tcp sport {ports}"));
            if let Some(port) = reverse_port {
                client.drop_packets(TABLE, &format!("ip saddr {to} tcp dport {port}"));
            }
        }
        // A cut in either direction leaves ZooKeeper's client with no answers.
        if is_real && self.cuts_zookeeper {
            client.drop_packets(TABLE, &format!("tcp sport {ZOOKEEPER}"));
        }
    }

    pub(super) fn restore(self, testbed: &Testbed) {
        [self.client, self.server].iter().for_each(|host| testbed.host(host).stop_dropping_packets(TABLE));
    }
}
