//! Where a cluster's leader says it is: in annotations of the framework's ConfigMap, which only a leader writes.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{explain, status_code};
use mesolet_pod::printable;
use mesolet_proto::v1::FrameworkId;

use super::{Login, Scheduler};
use crate::Error;
use crate::cluster::Record;

const MASTER: &str = "k8s.mesosphere.io/master";
const HOST: &str = "k8s.mesosphere.io/leader";
const ADDRESS: &str = "k8s.mesosphere.io/listen";
const PATIENCE: Duration = Duration::from_secs(15);

/// It stays when the leader has gone.
#[derive(Clone, Debug, Default)]
pub struct Posting {
    pub framework: Option<FrameworkId>,
    /// Its `--master`, with no password.
    pub master: Option<String>,
    pub host: Option<String>,
    /// Of its operator's port.
    pub address: Option<String>,
}

impl Posting {
    pub(crate) fn annotations(master: String, host: String, address: String) -> BTreeMap<String, String> {
        [(MASTER, master), (HOST, host), (ADDRESS, address)].map(|(key, value)| (key.to_owned(), value)).into()
    }

    /// Empty if no scheduler has run with this namespace and framework name.
    pub async fn read(api: Client, namespace: &str, name: &str) -> Result<Self, Error> {
        let failed = |cause| Error::Api(format!("cannot read the ConfigMap {namespace}/{name}: {cause}"));
        let found = tokio::time::timeout(PATIENCE, Api::<ConfigMap>::namespaced(api, namespace).get_opt(name)).await;
        let unanswered = |cause: &str| failed(format!("{cause}; start the API server, or give --scheduler"));
        let found = found.map_err(|_| unanswered("no answer"))?.map_err(|error| match status_code(&error) {
            Some(_) => failed(explain(&error)),
            None => unanswered(&explain(&error)),
        })?;
        let Some(mut object) = found else { return Ok(Self::default()) };
        let framework = Record::decode(&object).map_err(failed)?.framework.map(FrameworkId::new);
        let [master, host, address] = [MASTER, HOST, ADDRESS].map(|key| object.annotations_mut().remove(key));
        Ok(Self { framework, master, host, address })
    }

    /// The leader, once it has answered as this framework's. `None` if no address is on record.
    pub async fn leader(&self, login: Login) -> Result<Option<Scheduler>, Error> {
        let Some(address) = &self.address else { return Ok(None) };
        let host = self.host.as_deref().unwrap_or_default();
        let advice = if self.is_on_loopback() {
            format!("the last leader listened on the loopback of {host}: run this there, or give --scheduler")
        } else {
            format!("the last leader was on {host}: start it, or give --scheduler")
        };
        let leader = Scheduler::new(address, login)?;
        let found = leader.status().await.map_err(|error| error.if_unanswered(&advice))?.overview.framework.id;
        match self.framework.as_ref().zip(found) {
            Some((ours, found)) if ours.value != found => Err(Error::Operator(
                printable(&format!("the scheduler at {address} is another cluster's; {advice}")).into_owned(),
            )),
            _ => Ok(Some(leader)),
        }
    }

    /// Whether the address leads to the leader only on its own host.
    pub fn is_on_loopback(&self) -> bool {
        self.address.as_ref().is_some_and(|text| text.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_loopback()))
    }
}
