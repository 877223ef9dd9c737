//! Follows the addresses of Mesos's masters, agents and ZooKeeper servers, which nodes close to pods.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use mesolet_config::Endpoints;
use mesolet_proto::client::MasterClient;
use mesolet_proto::detect::{MasterAddresses, Masters, zookeeper_addresses};
use mesolet_proto::v1::MasterInfo;
use mesolet_proto::v1::master::response::get_agents::Agent;
use tokio::sync::watch;

const LOOKUP_INTERVAL: Duration = Duration::from_secs(30);
const FLAGS_TIMEOUT: Duration = Duration::from_secs(5);

/// The addresses from `--master`, and those of the ZooKeeper servers in the leader's flags.
type Lookup = BoxFuture<'static, (MasterAddresses, BTreeSet<SocketAddr>)>;

/// Each method that changes it returns the endpoints that `--mesos-ports` does not cover.
pub(super) struct MesosEndpoints {
    /// The ports that are closed at every address. `None` if nothing is closed.
    ports: Option<BTreeSet<u16>>,
    masters: Masters,
    client: MasterClient,
    lookup: Lookup,
    /// `None` until the first lookup has ended.
    found: Option<BTreeSet<SocketAddr>>,
    leader: Option<SocketAddr>,
    /// From the masters' flags. A loopback address stands for the masters' own machines.
    zookeeper: BTreeSet<SocketAddr>,
    /// Only the agents that `ports` do not cover.
    agents: BTreeSet<SocketAddr>,
    current: watch::Sender<Option<Endpoints>>,
}

impl MesosEndpoints {
    pub(super) fn new(ports: Option<BTreeSet<u16>>, masters: Masters, client: MasterClient) -> Self {
        let is_off = ports.is_none();
        let mut endpoints = Self {
            ports,
            masters,
            client,
            lookup: std::future::pending().boxed(),
            found: is_off.then(BTreeSet::new),
            leader: None,
            zookeeper: BTreeSet::new(),
            agents: BTreeSet::new(),
            current: watch::Sender::new(is_off.then(Endpoints::default)),
        };
        endpoints.look_up_after(Duration::ZERO);
        endpoints
    }

    fn uses_zookeeper(&self) -> bool {
        !self.masters.zookeeper_ports().is_empty()
    }

    fn look_up_after(&mut self, delay: Duration) {
        if self.ports.is_none() {
            return;
        }
        let (masters, client) = (self.masters.clone(), (!self.uses_zookeeper()).then(|| self.client.clone()));
        self.lookup = Box::pin(async move {
            tokio::time::sleep(delay).await;
            let (addresses, zookeeper) = tokio::join!(masters.addresses(), zookeeper_of(client));
            (addresses, zookeeper.unwrap_or_default())
        });
    }

    /// Whether the first lookup has ended. A pod that is launched before that could reach the masters.
    pub(super) fn has_masters(&self) -> bool {
        self.found.is_some()
    }

    /// It holds `None` until the agents have been listed, so that a new scheduler opens none of them.
    pub(super) fn subscribe(&self) -> watch::Receiver<Option<Endpoints>> {
        self.current.subscribe()
    }

    /// Waits for the next lookup of the masters. Cancel-safe.
    pub(super) async fn refresh(&mut self) -> Endpoints {
        let (MasterAddresses { mut addresses, is_complete }, zookeeper) = (&mut self.lookup).await;
        // A master is missing from ZooKeeper while it restarts.
        if !is_complete || self.uses_zookeeper() {
            addresses.extend(self.found.iter().flatten());
        }
        self.found = Some(addresses);
        self.zookeeper.extend(zookeeper);
        self.look_up_after(LOOKUP_INTERVAL);
        self.update(false)
    }

    pub(super) fn handle_leader(&mut self, leader: Option<&MasterInfo>) -> Endpoints {
        let former = std::mem::replace(&mut self.leader, leader.and_then(MasterInfo::socket_address));
        self.found.iter_mut().for_each(|found| found.extend(former));
        if self.zookeeper.is_empty() && !self.uses_zookeeper() {
            // The last lookup may have found no leader to read the flags of.
            self.look_up_after(Duration::ZERO);
        }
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
        let masters = self.found.iter().flatten().chain(&self.leader);
        let local_ports = self.zookeeper.iter().filter(|it| it.ip().is_loopback()).map(SocketAddr::port);
        let on_masters = local_ports.flat_map(|port| masters.clone().map(move |it| SocketAddr::new(it.ip(), port)));
        let all = masters.clone().chain(&self.zookeeper).chain(&self.agents).copied().chain(on_masters);
        // A pod's loopback is its own.
        let mut endpoints = Endpoints::new(ports.clone(), all.filter(|address| !address.ip().is_loopback()));
        self.current.send_if_modified(|current| {
            (has_agents || current.is_some()) && current.replace(endpoints.clone()).as_ref() != Some(&endpoints)
        });
        endpoints.ports.retain(|port| !ports.contains(port));
        endpoints
    }
}

async fn zookeeper_of(master: Option<MasterClient>) -> Option<BTreeSet<SocketAddr>> {
    let flags = tokio::time::timeout(FLAGS_TIMEOUT, master?.flags()).await.ok()?.ok()?;
    Some(zookeeper_addresses(flags.get("zk")?).await)
}

#[cfg(test)]
mod tests {
    use mesolet_proto::Encoding;
    use mesolet_proto::client::Settings;
    use serde_json::json;

    use super::*;

    /// The calls go to a master on loopback, which has this `--zk`, and never to `masters`.
    async fn endpoints(masters: &str, zk: &str) -> MesosEndpoints {
        let answer = json!({"type": "GET_FLAGS", "get_flags": {"flags": [{"name": "zk", "value": zk}]}});
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        mesolet_daemon::tls::install_provider();
        let settings = Settings { encoding: Encoding::Json, ..<_>::default() };
        let client = MasterClient::new(listener.local_addr().unwrap().into(), &settings).unwrap();
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(axum::Json(answer))).into_future());
        MesosEndpoints::new(Some([5050, 5051].into()), masters.parse().unwrap(), client)
    }

    #[tokio::test]
    async fn zookeeper_is_learned_from_the_masters_flag_where_its_loopback_is_the_masters_machine() {
        let closed = endpoints("10.0.0.1:5050", "zk://user:secret@10.0.0.7,127.0.0.1:2182/mesos").await.refresh().await;
        assert_eq!(closed.addresses, ["10.0.0.1:2182", "10.0.0.7:2181"].map(|text| text.parse().unwrap()).into());
        assert!(endpoints("10.0.0.1:5050", "file:///etc/mesos/zk").await.refresh().await.is_empty());
    }

    #[tokio::test]
    async fn what_the_ports_do_not_cover_is_published_once_the_agents_are_listed() {
        let mut endpoints = endpoints("10.0.0.1:5050,https://10.0.0.2/mesos,127.0.0.1:7", "").await;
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
