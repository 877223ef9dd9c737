//! Gives each executor the certificates of its node.
//!
//! A framework message does not prove its sender. So `request` checks that it asks only for the names of the agent
//! that it claims to come from, `proof` that the key is on that agent, and `root` that it is root's there. Only then
//! does `signing` approve it.

mod proof;
mod request;
mod root;
mod signing;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use kube::Client;
use mesolet_contract::identity::{Enrolment, Grant, Names, Verdict};
use mesolet_proto::v1::{AgentId, ExecutorId};
use tokio::task::JoinSet;
use tracing::{debug, info, warn};

pub use self::root::AgentAccess;
use self::root::RootProof;
pub(super) use self::signing::SIGNERS;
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
    /// Whether nodes need the rights of kube-proxy too.
    pub proxy_rights: bool,
    pub agents: AgentAccess,
}

impl CertificateOptions {
    /// The authorities of a kubeconfig, in PEM.
    pub fn authorities(config: &kube::Config) -> String {
        config.root_cert.iter().flatten().map(|der| signing::pem("CERTIFICATE", der)).collect()
    }
}

#[derive(Debug)]
struct Refusal {
    cause: String,
    challenge: Option<String>,
}

impl From<String> for Refusal {
    fn from(cause: String) -> Self {
        Self { cause, challenge: None }
    }
}

pub(super) struct Issuer {
    client: Client,
    options: Arc<CertificateOptions>,
    root: Arc<RootProof>,
    /// One for each agent, at most.
    busy: BTreeMap<AgentId, ExecutorId>,
    work: JoinSet<(AgentId, Verdict)>,
}

impl Issuer {
    pub(super) fn new(client: Client, options: CertificateOptions) -> Self {
        let root = Arc::new(RootProof::new(options.agents.clone()));
        Self { client, options: Arc::new(options), root, busy: BTreeMap::new(), work: JoinSet::new() }
    }

    /// `peer` is what Mesos says of the agent, if it is one of the framework's Nodes and has an executor.
    pub(super) fn hear(&mut self, agent: &AgentId, executor: &ExecutorId, data: &[u8], peer: Option<Peer>) {
        if self.busy.len() >= AT_ONCE || self.busy.contains_key(agent) {
            return;
        }
        let (enrolment, answer) = match Enrolment::decode_with_challenge(data) {
            Ok(decoded) => decoded,
            Err(error) => return warn!(%agent, "{error}"),
        };
        let peer = locate(peer, executor);
        self.busy.insert(agent.clone(), executor.clone());
        let (agent, client, options, root) =
            (agent.clone(), self.client.clone(), self.options.clone(), self.root.clone());
        self.work.spawn(async move {
            let granted = async { grant(&client, &options, &root, &peer?, &enrolment, answer.as_deref()).await };
            match granted.await {
                Ok(grant) => (agent, Verdict::Granted(grant)),
                Err(Refusal { cause, challenge }) => {
                    match challenge {
                        Some(_) => debug!(%agent, "an executor is sent a challenge"),
                        None => warn!(%agent, "an executor gets no certificate: {}", mesolet_pod::printable(&cause)),
                    }
                    (agent, Verdict::Refused { cause, challenge })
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

fn locate(peer: Option<Peer>, sender: &ExecutorId) -> Result<Peer, String> {
    let peer = peer.ok_or("its agent is not, or not yet, a Node of this framework with an executor")?;
    if peer.executor != *sender {
        return Err(format!("the executor of node {} is {}, not {:?}", peer.node, peer.executor, sender.as_str()));
    }
    Ok(peer)
}

async fn grant(
    client: &Client,
    options: &CertificateOptions,
    root: &RootProof,
    peer: &Peer,
    enrolment: &Enrolment,
    answer: Option<&str>,
) -> Result<Grant, Refusal> {
    let address = peer.ip.ok_or_else(|| format!("the master gives no address for node {}", peer.node))?;
    let names = Names { node: peer.node.clone(), hostname: peer.hostname.clone(), ip: peer.ip };
    let checked = request::check(enrolment, &names)?;
    proof::dial(SocketAddr::new(address, peer.kubelet_port), &checked.key).await?;
    root.check(peer, &checked.key, answer).await?;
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
