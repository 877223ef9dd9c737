//! Issues the certificates of each executor's node.
//!
//! A request comes as a framework message, which does not prove who sent it. So it must pass the first three
//! of these before it is signed:
//!
//! | module | job |
//! |---|---|
//! | `request` | The request asks only for the names of the agent that it claims to come from. |
//! | `key_proof` | The private key is on that agent. |
//! | `root_proof` | The key belongs to root there. |
//! | `signing`, `denial` | Has the cluster's signer issue the certificate, or says why not. |

mod denial;
mod key_proof;
mod request;
mod root_proof;
mod signing;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kube::Client;
use mesolet_contract::DEFAULT_KUBELET_PORT;
use mesolet_contract::identity::{CertificateRequests, CertificateResponse, IssuedCertificates, NodeNames};
use mesolet_proto::v1::{AgentId, ExecutorId};
use tokio::task::JoinSet;
use tracing::{debug, info, warn};

use self::denial::Denial;
pub use self::root_proof::AgentAccess;
pub(super) use self::signing::SIGNERS;
use self::signing::Signing;
use crate::core::{Core, ExecutorIdentity};

/// Further requests are dropped, and their executors repeat them.
const MAX_CONCURRENT_REQUESTS: usize = 64;

#[derive(Clone)]
pub struct CertificateOptions {
    /// The CAs, in PEM, with which nodes verify the API server.
    pub server_authorities: String,
    /// The CAs, in PEM, with which kubelets verify their clients.
    pub client_authorities: String,
    /// The lifetime to request for certificates. The signer may shorten it.
    pub lifetime: Duration,
    pub agents: AgentAccess,
}

impl CertificateOptions {
    /// The CAs of a kubeconfig, in PEM.
    pub fn authorities(config: &kube::Config) -> String {
        config.root_cert.iter().flatten().map(|der| signing::pem("CERTIFICATE", der)).collect()
    }
}

pub(super) struct CertificateIssuer {
    signing: Signing,
    options: Arc<CertificateOptions>,
    /// The executors whose request is being checked, at most one for each agent.
    in_progress: BTreeMap<AgentId, ExecutorId>,
    tasks: JoinSet<(AgentId, CertificateResponse)>,
}

impl CertificateIssuer {
    pub(super) fn new(client: Client, options: CertificateOptions) -> Self {
        Self {
            signing: Signing::new(client),
            options: Arc::new(options),
            in_progress: BTreeMap::new(),
            tasks: JoinSet::new(),
        }
    }

    /// `data` is a framework message that claims to come from this executor.
    pub(super) fn handle_request(&mut self, core: &Core, agent: &AgentId, executor: &ExecutorId, data: &[u8]) {
        if self.in_progress.len() >= MAX_CONCURRENT_REQUESTS || self.in_progress.contains_key(agent) {
            return;
        }
        let (requests, challenge) = match CertificateRequests::decode_with_challenge(data) {
            Ok(decoded) => decoded,
            Err(error) => return warn!(%agent, "{error}"),
        };
        let identity = check_sender(core.executor_identity(agent), executor);
        self.in_progress.insert(agent.clone(), executor.clone());
        let (agent, signing, options) = (agent.clone(), self.signing.clone(), self.options.clone());
        self.tasks.spawn(async move {
            let granted = async { grant(&signing, &options, &identity?, &requests, challenge.as_deref()).await };
            let response = granted.await.map_or_else(|denial| refuse(&agent, denial), CertificateResponse::Granted);
            (agent, response)
        });
    }

    /// The next reply, with its recipient. Cancel-safe.
    pub(super) async fn next_reply(&mut self) -> (AgentId, ExecutorId, CertificateResponse) {
        while let Some(done) = self.tasks.join_next().await {
            let (agent, response) = done.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            if let Some(executor) = self.in_progress.remove(&agent) {
                return (agent, executor, response);
            }
        }
        std::future::pending().await
    }
}

fn refuse(agent: &AgentId, denial: Denial) -> CertificateResponse {
    let cause = denial.to_string();
    let challenge = if let Denial::Challenge(challenge) = denial { Some(challenge) } else { None };
    match challenge {
        Some(_) => debug!(%agent, "an executor is sent a challenge"),
        None => warn!(%agent, "an executor gets no certificate: {}", mesolet_pod::printable(&cause)),
    }
    CertificateResponse::Refused { cause, challenge }
}

/// `identity` is the master's view of the agent and its executor, or `None` if the agent has no Node or no executor.
fn check_sender(identity: Option<ExecutorIdentity>, sender: &ExecutorId) -> Result<ExecutorIdentity, Denial> {
    let identity = identity.ok_or(Denial::UnknownAgent)?;
    if identity.executor != *sender {
        return Err(Denial::WrongExecutor { node: identity.node, expected: identity.executor, sender: sender.clone() });
    }
    Ok(identity)
}

async fn grant(
    signing: &Signing,
    options: &CertificateOptions,
    identity: &ExecutorIdentity,
    requests: &CertificateRequests,
    challenge: Option<&str>,
) -> Result<IssuedCertificates, Denial> {
    let address = identity.ip.ok_or_else(|| Denial::NoAddress { node: identity.node.clone() })?;
    let names = NodeNames { node: identity.node.clone(), hostname: identity.hostname.clone(), ip: identity.ip };
    let checked = request::check(requests, &names)?;
    key_proof::check_any(address, &[DEFAULT_KUBELET_PORT, identity.kubelet_port], &checked.key).await?;
    options.agents.check_root(identity, &checked.key, challenge).await?;
    let certificates = signing.issue(&checked, &names, options.lifetime).await?;
    info!("node {} has new certificates", names.node);
    let CertificateOptions { server_authorities, client_authorities, .. } = options.clone();
    Ok(IssuedCertificates { server_authorities, client_authorities, certificates })
}
