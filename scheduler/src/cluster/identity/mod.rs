//! Gives each executor the certificates of its node.
//!
//! A framework message does not prove its sender. So `request` checks that it asks only for the names of the agent
//! that it claims to come from, `proof` that the key is on that agent, and only then does `signing` approve it.

mod proof;
mod request;
mod signing;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use kube::Client;
use mesolet_contract::identity::{Enrolment, Grant, Names, Purpose, Verdict};
use mesolet_proto::v1::{AgentId, ExecutorId};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::core::Peer;

/// An executor that is turned away repeats its request.
const AT_ONCE: usize = 64;

#[derive(Clone, Debug)]
pub struct CertificateOptions {
    /// PEM. Nodes check the API server against these.
    pub server_authorities: String,
    /// PEM. Kubelets check their clients against these.
    pub client_authorities: String,
    /// The signer may allow less.
    pub lifetime: Duration,
    /// Whether nodes ask for a certificate for kube-proxy too.
    pub proxy_identity: bool,
}

impl CertificateOptions {
    /// The authorities of a kubeconfig, in PEM.
    pub fn authorities(config: &kube::Config) -> String {
        config.root_cert.iter().flatten().map(|der| signing::pem("CERTIFICATE", der)).collect()
    }
}

/// Those whose certificates the scheduler approves.
pub(super) fn signers(proxy_identity: bool) -> Vec<&'static str> {
    let purposes = [Purpose::Client, Purpose::Serving].into_iter().chain(proxy_identity.then_some(Purpose::Proxy));
    purposes.map(|purpose| signing::signer(purpose).0).collect()
}

pub(super) struct Issuer {
    client: Client,
    options: Arc<CertificateOptions>,
    /// One for each agent, at most.
    busy: BTreeMap<AgentId, ExecutorId>,
    work: JoinSet<(AgentId, Verdict)>,
}

impl Issuer {
    pub(super) fn new(client: Client, options: CertificateOptions) -> Self {
        Self { client, options: Arc::new(options), busy: BTreeMap::new(), work: JoinSet::new() }
    }

    /// `peer` is what Mesos says of the agent, if it is one of the framework's Nodes and has an executor.
    pub(super) fn hear(&mut self, agent: &AgentId, executor: &ExecutorId, data: &[u8], peer: Option<Peer>) {
        if self.busy.len() >= AT_ONCE || self.busy.contains_key(agent) {
            return;
        }
        let enrolment = match Enrolment::decode(data) {
            Ok(enrolment) => enrolment,
            Err(error) => return warn!(%agent, "{error}"),
        };
        let node = locate(peer, executor);
        self.busy.insert(agent.clone(), executor.clone());
        let (agent, client, options) = (agent.clone(), self.client.clone(), self.options.clone());
        self.work.spawn(async move {
            match grant(&client, &options, &enrolment, node).await {
                Ok(grant) => (agent, Verdict::Granted(grant)),
                Err(cause) => {
                    warn!(%agent, "an executor gets no certificate: {}", mesolet_pod::printable(&cause));
                    (agent, Verdict::Refused { cause })
                }
            }
        });
    }

    /// A message, and whom it is for. Cancel-safe.
    pub(super) async fn next(&mut self) -> (AgentId, ExecutorId, Vec<u8>) {
        while let Some(done) = self.work.join_next().await {
            let (agent, verdict) = done.unwrap_or_else(|failure| std::panic::resume_unwind(failure.into_panic()));
            if let Some(executor) = self.busy.remove(&agent) {
                return (agent, executor, verdict.encode());
            }
        }
        std::future::pending().await
    }
}

fn locate(peer: Option<Peer>, sender: &ExecutorId) -> Result<(Names, SocketAddr), String> {
    let Peer { node, hostname, ip, executor, kubelet_port } =
        peer.ok_or("its agent is not, or not yet, a Node of this framework with an executor")?;
    if executor != *sender {
        return Err(format!("the executor of node {node} is {executor}, not {:?}", sender.as_str()));
    }
    let address = ip.ok_or_else(|| format!("the master gives no address for node {node}"))?;
    Ok((Names { node, hostname, ip }, SocketAddr::new(address, kubelet_port)))
}

async fn grant(
    client: &Client,
    options: &CertificateOptions,
    enrolment: &Enrolment,
    node: Result<(Names, SocketAddr), String>,
) -> Result<Grant, String> {
    let (names, kubelet) = node?;
    let checked = request::check(enrolment, &names)?;
    proof::dial(kubelet, &checked.key).await?;
    let mut issues = Vec::new();
    for (purpose, request) in &checked.requests {
        let issue = signing::issue(client, *purpose, request, &names.node, options.lifetime);
        issues.push(async move { Ok::<_, String>((*purpose, issue.await?)) });
    }
    let certificates = try_join_all(issues).await?.into_iter().collect();
    info!("node {} has new certificates", names.node);
    let CertificateOptions { server_authorities, client_authorities, .. } = options.clone();
    Ok(Grant { server_authorities, client_authorities, certificates })
}
