//! Where the leading scheduler can be found, and what it enforces. It says so in annotations of the framework's
//! ConfigMap, which only a leader writes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use mesolet_proto::detect::Masters;
use mesolet_proto::v1::FrameworkId;

use crate::cluster::FrameworkConfigMap;
use crate::framework::Framework;
use crate::network_features::PolicyEnforcement;

const MASTER: &str = "k8s.mesosphere.io/master";
const HOST: &str = "k8s.mesosphere.io/leader";
const ADDRESS: &str = "k8s.mesosphere.io/listen";
const NETWORK_POLICY: &str = "k8s.mesosphere.io/network-policy";
const MESOS_ACCESS_NAMESPACES: &str = "k8s.mesosphere.io/mesos-access-namespaces";

/// Where this scheduler's console listens.
#[derive(Clone)]
pub struct ConsoleAddress {
    /// The machine's host name.
    pub host: String,
    /// `HOST:PORT`, for `mesolet status` and the like.
    pub address: String,
    /// The dashboard's URL, for browsers.
    pub url: String,
}

impl ConsoleAddress {
    pub(crate) fn annotations(&self, masters: &Masters) -> BTreeMap<String, String> {
        let values = [(MASTER, masters.to_string()), (HOST, self.host.clone()), (ADDRESS, self.address.clone())];
        values.map(|(key, value)| (key.to_owned(), value)).into()
    }
}

/// The settings that `mesolet why --to` needs, which asks no scheduler.
pub(crate) fn network_annotations(framework: &Framework) -> [(&'static str, String); 2] {
    let executor = &framework.node_config.executor;
    let policy = PolicyEnforcement::new(&executor.runtime.network, &executor.network);
    let exempt = executor.mesos_access.mesos_access_namespaces.join(",");
    [(NETWORK_POLICY, policy.name().to_owned()), (MESOS_ACCESS_NAMESPACES, exempt)]
}

/// What the last leader wrote. The record stays when the leader has gone.
#[derive(Clone, Debug, Default)]
pub struct LeaderRecord {
    pub framework: Option<FrameworkId>,
    /// The leader's `--master`, with no password.
    pub master: Option<String>,
    pub host: Option<String>,
    /// `HOST:PORT` of the leader's console.
    pub address: Option<String>,
    /// `None` if the leader was of a release that enforced no NetworkPolicy.
    pub policy_enforcement: Option<PolicyEnforcement>,
    /// The leader's `--mesos-access-namespaces`.
    pub mesos_access_namespaces: Vec<String>,
}

impl LeaderRecord {
    pub fn decode(mut object: ConfigMap) -> Result<Self, crate::JournalError> {
        let framework = FrameworkConfigMap::journal_of(&object)?.framework.map(FrameworkId::new);
        let [master, host, address] = [MASTER, HOST, ADDRESS].map(|key| object.annotations_mut().remove(key));
        let policy_enforcement =
            object.annotations().get(NETWORK_POLICY).and_then(|it| PolicyEnforcement::from_name(it));
        let exempt = object.annotations().get(MESOS_ACCESS_NAMESPACES).map_or("", String::as_str);
        let mesos_access_namespaces = exempt.split_terminator(',').map(str::to_owned).collect();
        Ok(Self { framework, master, host, address, policy_enforcement, mesos_access_namespaces })
    }
}
