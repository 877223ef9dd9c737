//! Cutting each link, each way and both.

use super::{Cell, Harm, LONG, SHORT, Scope};
use crate::faults::rig::{AGENTS, Rig};

#[derive(Clone, Copy)]
pub(super) struct Link {
    name: &'static str,
    /// The hosts of the side that dials, and of the side that listens.
    client: &'static str,
    server: &'static str,
    ports: &'static str,
    /// Seconds that pass all of its timeouts.
    long: u64,
    harm: Harm,
}

const fn link(name: &'static str, hosts: [&'static str; 2], ports: &'static str, long: u64, harm: Harm) -> Link {
    Link { name, client: hosts[0], server: hosts[1], ports, long, harm }
}

const ETCD: &str = "2379";
pub(super) const NODE_API: Link = link("node-api", [AGENTS[0], "control"], "6443", LONG, Harm::Unready);
pub(super) const CONTROL_API: Link = link("scheduler-api", ["control", "control"], "6443", LONG, Harm::AllUnready);
pub(super) const PARTITION: Link = link("agent-control", [AGENTS[0], "control"], "1-65535", LONG, Harm::Unready);
const LINKS: [Link; 8] = [
    link("agent-master", [AGENTS[0], "control"], "5050", 30, Harm::None),
    link("scheduler-master", ["control", "control"], "5050", 50, Harm::None),
    link("executor-agent", [AGENTS[0], AGENTS[0]], "5051", LONG, Harm::None),
    NODE_API,
    // The controllers and DNS share the scheduler's address, and are cut off with it.
    CONTROL_API,
    link("api-etcd", ["control", "control"], ETCD, LONG, Harm::AllUnready),
    link("control-kubelet", ["control", AGENTS[0]], "31000-32000", 20, Harm::None),
    PARTITION,
];

pub(super) fn cells() -> Vec<Cell> {
    let mut cells = Vec::new();
    for (way, out, back) in [("both", true, true), ("out", true, false), ("back", false, true)] {
        for link in LINKS {
            for (length, seconds, harm) in [("short", SHORT, Harm::None), ("long", link.long, link.harm)] {
                cells.push(Cell::new(format!("cut-{}-{way}-{length}", link.name), harm, Scope::Anywhere, move |rig| {
                    link.cut(rig, out, back);
                    rig.release_and_wait(seconds);
                    link.mend(rig);
                }));
            }
        }
    }
    cells
}

impl Link {
    /// `out` is from the side that dials, and `back` is to it.
    pub(super) fn cut(self, rig: &Rig, out: bool, back: bool) {
        let (client, server, ports) = (rig.host(self.client), rig.host(self.server), self.ports);
        let [from, to] = [&client, &server].map(|host| if ports == ETCD { "127.0.0.1" } else { &host.address });
        if out {
            server.drop_packets(&format!("ip saddr {from} tcp dport {ports}"));
        }
        if back {
            client.drop_packets(&format!("ip saddr {to} tcp sport {ports}"));
        }
    }

    pub(super) fn mend(self, rig: &Rig) {
        [self.client, self.server].iter().for_each(|host| rig.host(host).mend_links());
    }
}
