//! Follows the addresses of Mesos's masters, agents and ZooKeeper servers, which nodes close to pods.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mesolet_config::Endpoints;
use mesolet_proto::detect::{MasterAddresses, Masters};
use mesolet_proto::v1::MasterInfo;
use mesolet_proto::v1::master::response::get_agents::Agent;
use tokio::sync::watch;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);

/// Each method that changes it returns the endpoints that `--mesos-ports` does not cover.
pub(super) struct MesosEndpoints {
    /// The ports that are closed at every address. `None` if nothing is closed.
    ports: Option<BTreeSet<u16>>,
    masters: Masters,
    lookup: BoxFuture<'static, MasterAddresses>,
    /// `None` until the first lookup has ended.
    found: Option<BTreeSet<SocketAddr>>,
    leader: Option<SocketAddr>,
    /// Only the agents that `ports` do not cover.
    agents: BTreeSet<SocketAddr>,
    current: watch::Sender<Option<Endpoints>>,
}

impl MesosEndpoints {
    pub(super) fn new(ports: Option<BTreeSet<u16>>, masters: Masters) -> Self {
        let is_off = ports.is_none();
        let lookup = if is_off { std::future::pending().boxed() } else { look_up(masters.clone(), Duration::ZERO) };
        let current = watch::Sender::new(is_off.then(Endpoints::default));
        Self {
            ports,
            masters,
            lookup,
            found: is_off.then(BTreeSet::new),
            leader: None,
            agents: BTreeSet::new(),
            current,
        }
    }

    /// Until then no pod may be launched.
    pub(super) fn has_masters(&self) -> bool {
        self.found.is_some()
    }

    /// It holds `None` until the agents have been listed, so that a new scheduler opens none of them.
    pub(super) fn subscribe(&self) -> watch::Receiver<Option<Endpoints>> {
        self.current.subscribe()
    }

    /// Waits for the next lookup of the masters. Cancel-safe.
    pub(super) async fn refresh(&mut self) -> Endpoints {
        let MasterAddresses { mut addresses, is_complete } = (&mut self.lookup).await;
        if !is_complete {
            addresses.extend(self.found.iter().flatten());
        }
        (self.found, self.lookup) = (Some(addresses), look_up(self.masters.clone(), LOOKUP_INTERVAL));
        self.update(false)
    }

    pub(super) fn handle_leader(&mut self, leader: Option<&MasterInfo>) -> Endpoints {
        let former = std::mem::replace(&mut self.leader, leader.and_then(MasterInfo::socket_address));
        self.found.iter_mut().for_each(|found| found.extend(former));
        self.update(false)
    }

    /// An agent that is missing from a list may only be cut off from the master, and still take calls, so none is forgotten.
    pub(super) fn handle_agents<'a>(
        &mut self,
        agents: impl IntoIterator<Item = &'a Agent>,
        is_list: bool,
    ) -> Endpoints {
        for agent in agents {
            let is_uncovered = |it: &SocketAddr| self.ports.as_ref().is_some_and(|ports| !ports.contains(&it.port()));
            self.agents.extend(agent.address().filter(is_uncovered));
        }
        self.update(is_list)
    }

    fn update(&mut self, has_agents: bool) -> Endpoints {
        let Some(ports) = self.ports.clone() else { return Endpoints::default() };
        let all = self.found.iter().flatten().chain(&self.leader).chain(&self.agents).copied();
        // A pod's loopback is its own.
        let mut endpoints = Endpoints::new(ports.clone(), all.filter(|address| !address.ip().is_loopback()));
        self.current.send_if_modified(|current| {
            (has_agents || current.is_some()) && current.replace(endpoints.clone()).as_ref() != Some(&endpoints)
        });
        endpoints.ports.retain(|port| !ports.contains(port));
        endpoints
    }
}

fn look_up(masters: Masters, delay: Duration) -> BoxFuture<'static, MasterAddresses> {
    Box::pin(async move {
        tokio::time::sleep(delay).await;
        masters.addresses().await
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_the_ports_do_not_cover_is_published_once_the_agents_are_listed() {
        let masters = "10.0.0.1:5050,https://10.0.0.2/mesos,127.0.0.1:7".parse().unwrap();
        let mut endpoints = MesosEndpoints::new(Some([5050, 5051].into()), masters);
        let published = endpoints.subscribe();
        assert_eq!(endpoints.refresh().await.addresses, ["10.0.0.2:443".parse().unwrap()].into());
        assert!(endpoints.has_masters() && published.borrow().is_none());
        let agent = |address| Agent { pid: Some(format!("slave(1)@{address}")), ..<_>::default() };
        endpoints.handle_agents(&[agent("10.0.0.3:5051"), agent("10.0.0.4:6000")], true);
        endpoints.handle_agents(&[], true);
        let addresses = ["10.0.0.2:443", "10.0.0.4:6000"].map(|text| text.parse().unwrap()).into();
        assert_eq!(*published.borrow(), Some(Endpoints { ports: [5050, 5051].into(), addresses, ..<_>::default() }));
    }
}
