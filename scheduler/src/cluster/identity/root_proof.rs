//! Checks that a key belongs to root on an agent. Any user there can listen on the kubelet's port, and by default Mesos
//! lets anyone send messages as the executor.
//!
//! Mesos gives the sandbox to the executor's user, root, with mode 0750, so only root can have written the key's
//! fingerprint there. If the agent will not serve that file but authenticates executors, the scheduler sends a
//! challenge instead: only the process that the agent started receives the executor's messages.

use std::time::Duration;

use mesolet_contract::identity::{KEY_FILE, fingerprint};
use mesolet_contract::sandbox_path;
use mesolet_proto::client::{self, AgentClient, Settings};
use mesolet_proto::detect::Endpoint;
use mesolet_proto::v1::Address;
use uuid::Uuid;

use super::denial::{Denial, Result};
use crate::Framework;
use crate::core::ExecutorIdentity;

const AGENT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_KEY_FILE_BYTES: u64 = 128;

/// How the scheduler reaches agents, to check that a key is root's.
#[derive(Clone)]
pub struct AgentAccess {
    settings: Settings,
    scheme: &'static str,
    /// Challenges are derived from it, so that none has to be stored.
    secret: Uuid,
}

impl AgentAccess {
    pub fn of(framework: &Framework) -> Self {
        let scheme = if framework.uses_tls() { "https" } else { "http" };
        Self { settings: framework.client.clone(), scheme, secret: Uuid::new_v4() }
    }

    /// `key` is a `SubjectPublicKeyInfo`, and `answer` the challenge that came with the request.
    pub(super) async fn check_root(&self, identity: &ExecutorIdentity, key: &[u8], answer: Option<&str>) -> Result<()> {
        let (key, ExecutorIdentity { node, executor, .. }) = (fingerprint(key), identity);
        let challenge = fingerprint(format!("{key} {node} {executor} {}", self.secret).as_bytes());
        // The challenge is only ever sent through an agent that authenticates executors.
        if answer == Some(challenge.as_str()) {
            return Ok(());
        }
        let (hostname, ip) = (Some(identity.hostname.clone()), identity.ip.map(|ip| ip.to_string()));
        let agent = Endpoint::new(self.scheme, &Address { hostname, ip, port: identity.agent_port.into() })?;
        let checking = ask_agent(AgentClient::new(agent, &self.settings)?, identity, &key, challenge);
        tokio::time::timeout(AGENT_TIMEOUT, checking).await.unwrap_or_else(|_| Err(unreachable(identity, None)))
    }
}

async fn ask_agent(agent: AgentClient, identity: &ExecutorIdentity, key: &str, challenge: String) -> Result<()> {
    let path = sandbox_path(identity.framework.as_str(), identity.executor.as_str(), KEY_FILE);
    let read_error = match agent.read_file(&path, 0, Some(MAX_KEY_FILE_BYTES)).await {
        Ok(Some(file)) if file.data == key.as_bytes() => return Ok(()),
        Ok(Some(_)) => return Err(Denial::KeyNotInSandbox),
        Ok(None) => return Err(Denial::NoKeyFile),
        Err(error) if error.is_permanent() => error,
        Err(error) => return Err(unreachable(identity, Some(error))),
    };
    if agent.authenticates_executors().await.map_err(|error| unreachable(identity, Some(error)))? {
        return Err(Denial::Challenge(challenge));
    }
    Err(Denial::SandboxUnreadable(read_error))
}

fn unreachable(identity: &ExecutorIdentity, cause: Option<client::Error>) -> Denial {
    Denial::AgentUnreachable { node: identity.node.clone(), port: identity.agent_port, cause }
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::http::StatusCode;
    use axum::routing::post;
    use mesolet_proto::Encoding;
    use mesolet_proto::v1::agent::{Response, response};

    use super::*;

    /// A mock agent. `file` is the key in its sandbox, or its refusal to serve it; `executors` is its executor API's
    /// answer.
    async fn agent(file: Result<&[u8], StatusCode>, executors: StatusCode) -> (AgentAccess, ExecutorIdentity) {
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
        let identity = ExecutorIdentity {
            node: "a".into(),
            hostname: "a".into(),
            ip: Some(address.ip()),
            agent_port: address.port(),
            framework: "f".into(),
            executor: "e".into(),
            kubelet_port: 1,
        };
        (AgentAccess { settings: Settings::default(), scheme: "http", secret: Uuid::new_v4() }, identity)
    }

    #[tokio::test]
    async fn only_the_key_in_the_sandbox_passes() {
        let (proof, identity) = agent(Ok(b"root's"), StatusCode::BAD_REQUEST).await;
        proof.check_root(&identity, b"root's", None).await.unwrap();
        assert!(matches!(proof.check_root(&identity, b"another", Some("")).await, Err(Denial::KeyNotInSandbox)));
    }

    #[tokio::test]
    async fn an_agent_that_does_not_authenticate_executors_gets_no_challenge() {
        for (status, cause) in
            [(StatusCode::NOT_FOUND, "upgraded"), (StatusCode::UNAUTHORIZED, "--authenticate_http_executors")]
        {
            let (proof, identity) = agent(Err(status), StatusCode::BAD_REQUEST).await;
            let denial = proof.check_root(&identity, b"root's", None).await.unwrap_err();
            assert!(denial.to_string().contains(cause) && !matches!(denial, Denial::Challenge(_)), "{denial:?}");
        }
    }

    #[tokio::test]
    async fn where_executors_are_authenticated_a_challenge_holds_for_one_key_of_one_executor() {
        let (proof, identity) = agent(Err(StatusCode::UNAUTHORIZED), StatusCode::UNAUTHORIZED).await;
        let Err(Denial::Challenge(challenge)) = proof.check_root(&identity, b"root's", None).await else {
            panic!("no challenge")
        };
        proof.check_root(&identity, b"root's", Some(&challenge)).await.unwrap();
        proof.check_root(&identity, b"another", Some(&challenge)).await.unwrap_err();
        proof
            .check_root(&ExecutorIdentity { executor: "next".into(), ..identity }, b"root's", Some(&challenge))
            .await
            .unwrap_err();
    }
}
