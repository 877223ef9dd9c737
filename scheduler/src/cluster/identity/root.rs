//! Proof that a key is root's on an agent. Any user there can listen on the kubelet's port, and by default Mesos lets
//! anyone speak as the executor.
//!
//! Mesos gives a sandbox to the executor's user, root, with mode 0750, so the key that a file in it names is root's.
//! An agent that will not show the file is asked whether it authenticates executors. If it does, only the process that
//! it started receives the executor's messages, and so a challenge.

use std::time::Duration;

use mesolet_contract::identity::{KEY_FILE, fingerprint};
use mesolet_contract::sandbox_path;
use mesolet_proto::client::{AgentClient, Settings};
use mesolet_proto::detect::Endpoint;
use mesolet_proto::v1::{Address, Url};
use uuid::Uuid;

use super::Refusal;
use crate::Framework;
use crate::core::Peer;

const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_FILE: u64 = 128;

/// How the scheduler reaches agents.
#[derive(Clone, Debug)]
pub struct AgentAccess {
    settings: Settings,
    tls: bool,
}

impl AgentAccess {
    pub fn of(framework: &Framework) -> Self {
        Self { settings: framework.client.clone(), tls: framework.speaks_tls() }
    }

    fn client(&self, peer: &Peer) -> Result<AgentClient, String> {
        let (hostname, ip) = (Some(peer.hostname.clone()), peer.ip.map(|ip| ip.to_string()));
        let address = Address { hostname, ip, port: peer.agent_port.into() };
        let url = Url { scheme: if self.tls { "https" } else { "http" }.to_owned(), address, ..Url::default() };
        let endpoint = Endpoint::try_from(&url).map_err(|error| error.to_string())?;
        AgentClient::new(endpoint, &self.settings).map_err(|error| error.to_string())
    }
}

pub(super) struct RootProof {
    agents: AgentAccess,
    /// Challenges are derived from it, so that none has to be remembered.
    secret: Uuid,
}

impl RootProof {
    pub(super) fn new(agents: AgentAccess) -> Self {
        Self { agents, secret: Uuid::new_v4() }
    }

    /// `key` is a `SubjectPublicKeyInfo`, and `answer` the challenge that came with the request.
    pub(super) async fn check(&self, peer: &Peer, key: &[u8], answer: Option<&str>) -> Result<(), Refusal> {
        let key = fingerprint(key);
        let challenge = fingerprint(format!("{key} {} {} {}", peer.node, peer.executor, self.secret).as_bytes());
        // It is sent only where the agent authenticates executors.
        if answer == Some(challenge.as_str()) {
            return Ok(());
        }
        let asking = ask(self.agents.client(peer)?, peer, &key, challenge);
        tokio::time::timeout(PATIENCE, asking).await.unwrap_or_else(|_| Err(unreachable(peer, "no answer")))
    }
}

async fn ask(agent: AgentClient, peer: &Peer, key: &str, challenge: String) -> Result<(), Refusal> {
    let path = sandbox_path(peer.framework.as_str(), peer.executor.as_str(), KEY_FILE);
    let closed = match agent.read_file(&path, 0, Some(LONGEST_FILE)).await {
        Ok(Some(file)) if file.data == key.as_bytes() => return Ok(()),
        Ok(Some(_)) => return Err("the key of the request is not the one in the executor's sandbox".to_owned().into()),
        Ok(None) => return Err(format!("the executor's sandbox has no {KEY_FILE}; {UPGRADE}").into()),
        Err(error) if error.is_permanent() => error,
        Err(error) => return Err(unreachable(peer, error)),
    };
    if agent.authenticates_executors().await.map_err(|error| unreachable(peer, error))? {
        let cause = format!("the executor has not answered the scheduler's challenge; {UPGRADE}");
        return Err(Refusal { cause, challenge: Some(challenge) });
    }
    Err(format!(
        "nothing shows that the request is root's, since the agent lets anyone speak as an executor and does not show \
         its sandboxes; start it with --authenticate_http_executors, or mend this: {closed}"
    )
    .into())
}

pub(super) const UPGRADE: &str = "an executor of an earlier mesolet gets certificates once it is upgraded or replaced";

fn unreachable(peer: &Peer, cause: impl std::fmt::Display) -> Refusal {
    format!("the scheduler cannot ask the agent of node {}: {cause}; open port {} to it", peer.node, peer.agent_port)
        .into()
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::http::StatusCode;
    use axum::routing::post;
    use mesolet_proto::Encoding;
    use mesolet_proto::v1::agent::{Response, response};

    use super::*;

    /// An agent whose sandbox has this key, or which answers with this status; and its executor API's status.
    async fn agent(file: Result<&[u8], StatusCode>, executors: StatusCode) -> (RootProof, Peer) {
        let answer = file.map(|key| {
            let read_file = Some(response::ReadFile { size: 64, data: fingerprint(key).into() });
            Encoding::default().encode(&Response { read_file, ..Response::default() })
        });
        let routes = Router::new()
            .route("/api/v1", post(move || std::future::ready(answer.clone())))
            .route("/api/v1/executor", post(move || std::future::ready(executors)));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, routes).into_future());
        let peer = Peer {
            node: "a".into(),
            hostname: "a".into(),
            ip: Some(address.ip()),
            agent_port: address.port(),
            framework: "f".into(),
            executor: "e".into(),
            kubelet_port: 1,
        };
        (RootProof::new(AgentAccess { settings: Settings::default(), tls: false }), peer)
    }

    #[tokio::test]
    async fn where_anyone_can_speak_as_the_executor_only_the_key_in_its_sandbox_counts() {
        let (proof, peer) = agent(Ok(b"root's"), StatusCode::BAD_REQUEST).await;
        proof.check(&peer, b"root's", None).await.unwrap();
        assert_eq!(proof.check(&peer, b"another", Some("")).await.unwrap_err().challenge, None);
        for (status, cause) in
            [(StatusCode::NOT_FOUND, "upgraded"), (StatusCode::UNAUTHORIZED, "--authenticate_http_executors")]
        {
            let (proof, peer) = agent(Err(status), StatusCode::BAD_REQUEST).await;
            let refusal = proof.check(&peer, b"root's", None).await.unwrap_err();
            assert!(refusal.cause.contains(cause) && refusal.challenge.is_none(), "{refusal:?}");
        }
    }

    #[tokio::test]
    async fn where_executors_are_authenticated_a_challenge_holds_for_one_key_of_one_executor() {
        let (proof, peer) = agent(Err(StatusCode::UNAUTHORIZED), StatusCode::UNAUTHORIZED).await;
        let challenge = proof.check(&peer, b"root's", None).await.unwrap_err().challenge.unwrap();
        proof.check(&peer, b"root's", Some(&challenge)).await.unwrap();
        proof.check(&peer, b"another", Some(&challenge)).await.unwrap_err();
        proof.check(&Peer { executor: "next".into(), ..peer }, b"root's", Some(&challenge)).await.unwrap_err();
    }
}
