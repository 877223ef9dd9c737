//! Why an executor gets no certificates. The text is logged, and sent to the executor.

use std::io;
use std::net::SocketAddr;

use mesolet_contract::identity::{CertificatePurpose, KEY_FILE};
use mesolet_kubeapi::explain;
use mesolet_proto::v1::ExecutorId;
use mesolet_proto::{client, detect};

const UPGRADE: &str = "an executor of an earlier mesolet gets certificates once it is upgraded or replaced";

pub(super) type Result<T, E = Denial> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub(super) enum Denial {
    #[error("its agent is not, or not yet, a Node of this framework with an executor")]
    UnknownAgent,
    #[error("the executor of node {node} is {expected}, not {:?}", sender.as_str())]
    WrongExecutor { node: String, expected: ExecutorId, sender: ExecutorId },
    #[error("the master gives no address for node {node}")]
    NoAddress { node: String },
    #[error("there is no request")]
    NoRequest,
    #[error("kube-proxy no longer has a certificate of its own; {UPGRADE}")]
    ProxyCertificate,
    #[error("the request for the {0:?} certificate {1}")]
    InvalidRequest(CertificatePurpose, InvalidRequest),
    #[error("what listens on the agent's kubelet port, {0}, does not hold the key of the request")]
    KeyNotOnAgent(SocketAddr),
    #[error("the scheduler cannot reach the kubelet at {0}: {1}; open that port to it")]
    KubeletUnreachable(SocketAddr, io::Error),
    /// One of the two above, for each port on which the kubelet may listen.
    #[error("{0}")]
    KeyProof(String),
    #[error(transparent)]
    AgentAddress(#[from] detect::Error),
    #[error(transparent)]
    AgentClient(#[from] client::Error),
    /// `cause` is `None` after a timeout.
    #[error(
        "the scheduler cannot ask the agent of node {node}: {}; open port {port} to it",
        cause.as_ref().map_or("no answer".to_owned(), ToString::to_string)
    )]
    AgentUnreachable { node: String, port: u16, cause: Option<client::Error> },
    #[error("the key of the request is not the one in the executor's sandbox")]
    KeyNotInSandbox,
    #[error("the executor's sandbox has no {KEY_FILE}; {UPGRADE}")]
    NoKeyFile,
    /// The executor asks again with this challenge.
    #[error("the executor has not answered the scheduler's challenge; {UPGRADE}")]
    Challenge(String),
    #[error(
        "nothing shows that the request is root's, since the agent lets anyone speak as an executor and does not show \
         its sandboxes; start it with --authenticate_http_executors, or fix this: {0}"
    )]
    SandboxUnreadable(client::Error),
    #[error("{}", explain(.0))]
    Api(#[from] kube::Error),
    #[error("{signer} refuses request {request}: {message}")]
    SignerRefused { signer: &'static str, request: String, message: String },
    #[error(
        "request {request} is approved, and nothing has signed it for {signer}; run kube-controller-manager with \
         --cluster-signing-cert-file and --cluster-signing-key-file"
    )]
    NotSigned { signer: &'static str, request: String },
    #[error("request {request} was deleted, so another is made")]
    RequestDeleted { request: String },
}

#[derive(Debug, thiserror::Error)]
pub(super) enum InvalidRequest {
    #[error("{0}")]
    Malformed(&'static str),
    #[error("is for {requested:?}, and this agent's executor may be only {allowed}")]
    Subject { requested: String, allowed: String },
    #[error("names {requested:?}, and may name only {allowed:?}")]
    AlternativeName { requested: String, allowed: Vec<String> },
}
