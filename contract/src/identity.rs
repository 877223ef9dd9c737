//! How an executor gets a node's certificates: it repeats [`CertificateRequests`] until the scheduler grants them.
//!
//! A framework message does not prove its sender, so the scheduler first checks that the agent's kubelet port serves
//! TLS with the key that signed the requests. It then checks that root on that agent holds the key, by reading
//! [`KEY_FILE`] or by sending a challenge.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Error, digest, versioned};

/// In the executor's sandbox, where only root can write. It holds the [`fingerprint`] of the node's key.
pub const KEY_FILE: &str = "node-key.sha256";

/// The SHA-256 of a `SubjectPublicKeyInfo`.
pub fn fingerprint(key: &[u8]) -> String {
    digest::sha256(key).expect("reading a slice cannot fail")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CertificatePurpose {
    /// The kubelet, towards the API server.
    Client,
    /// The kubelet's own server.
    Serving,
    /// For kube-proxy. It is never issued, but executors of 0.1.0 request one and store it in their checkpoints.
    Proxy,
}

/// A node's names and address. Scheduler and executor both learn them from Mesos.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeNames {
    pub node: String,
    pub hostname: String,
    pub ip: Option<IpAddr>,
}

/// Certificate requests in PEM, all for one key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CertificateRequests(pub BTreeMap<CertificatePurpose, String>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CertificateResponse {
    Granted(IssuedCertificates),
    Refused {
        cause: String,
        /// A nonce. The executor repeats its request with it, to prove that it receives what Mesos sends that executor.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        challenge: Option<String>,
    },
}

/// All in PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IssuedCertificates {
    /// The CA bundle that verifies the API server. If it is empty, the system's trust store is used.
    pub server_authorities: String,
    /// The CA bundle that verifies the kubelet's clients.
    pub client_authorities: String,
    pub certificates: BTreeMap<CertificatePurpose, String>,
}

impl CertificatePurpose {
    /// The common name, and the organisation.
    pub fn subject(self, names: &NodeNames) -> (String, Option<&'static str>) {
        match self {
            Self::Client | Self::Serving => (format!("system:node:{}", names.node), Some("system:nodes")),
            Self::Proxy => ("system:kube-proxy".to_owned(), None),
        }
    }

    /// Host names and addresses, as text.
    pub fn alternative_names(self, names: &NodeNames) -> Vec<String> {
        let ip = names.ip.map(|ip| ip.to_string());
        let all = BTreeSet::from_iter([names.node.clone(), names.hostname.to_lowercase()].into_iter().chain(ip));
        all.into_iter().filter(|name| self == Self::Serving && name.is_ascii()).collect()
    }
}

#[derive(Serialize, Deserialize)]
struct RequestMessage<T> {
    #[serde(rename = "enrolment")]
    requests: T,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    challenge: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct ResponseMessage<T> {
    #[serde(rename = "verdict")]
    response: T,
}

impl CertificateRequests {
    pub fn encode(&self) -> Vec<u8> {
        self.encode_with_challenge(None)
    }

    pub fn encode_with_challenge(&self, challenge: Option<String>) -> Vec<u8> {
        versioned::encode(&RequestMessage { requests: self, challenge })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        Ok(Self::decode_with_challenge(bytes)?.0)
    }

    pub fn decode_with_challenge(bytes: &[u8]) -> Result<(Self, Option<String>), Error> {
        let RequestMessage { requests, challenge } = versioned::decode("the executor's message", bytes)?;
        Ok((requests, challenge))
    }
}

impl CertificateResponse {
    pub fn encode(&self) -> Vec<u8> {
        versioned::encode(&ResponseMessage { response: self })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        Ok(versioned::decode::<ResponseMessage<_>>("the scheduler's message", bytes)?.response)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_reads_and_is_what_is_written() {
        let requests = br#"{"version":1,"enrolment":{"client":"a","serving":"b","proxy":"c"}}"#;
        assert_eq!(CertificateRequests::decode(requests).unwrap().encode(), requests);
        for response in [
            r#"{"version":1,"verdict":{"granted":{"server_authorities":"a","client_authorities":"b","certificates":{"client":"c"}}}}"#,
            r#"{"version":1,"verdict":{"refused":{"cause":"why"}}}"#,
            r#"{"version":1,"verdict":{"refused":{"cause":"why","challenge":"0a"}}}"#,
        ] {
            assert_eq!(CertificateResponse::decode(response.as_bytes()).unwrap().encode(), response.as_bytes());
        }
    }
}
