//! How an executor gets the certificates of a node. It repeats an [`Enrolment`] until a [`Verdict`] grants it.
//!
//! Neither message holds a secret. A framework message does not prove its sender, so before the scheduler approves
//! anything it dials the agent's kubelet port, and finds there the key that signed the requests.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{Error, versioned};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// The kubelet, towards the API server.
    Client,
    /// The kubelet's own server.
    Serving,
    /// kube-proxy, which needs rights that a node lacks.
    Proxy,
}

/// What a node is called. Both sides know it from Mesos.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Names {
    pub node: String,
    pub hostname: String,
    pub ip: Option<IpAddr>,
}

/// Certificate requests in PEM, all for one key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment(pub BTreeMap<Purpose, String>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Granted(Grant),
    Refused { cause: String },
}

/// All in PEM.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// What the API server's certificate is checked against; empty for the machine's own authorities.
    pub server_authorities: String,
    /// What the certificates of the kubelet's clients are checked against.
    pub client_authorities: String,
    pub certificates: BTreeMap<Purpose, String>,
}

impl Purpose {
    /// The common name, and the organisation.
    pub fn subject(self, names: &Names) -> (String, Option<&'static str>) {
        match self {
            Self::Client | Self::Serving => (format!("system:node:{}", names.node), Some("system:nodes")),
            Self::Proxy => ("system:kube-proxy".to_owned(), None),
        }
    }

    /// Host names and addresses, as text.
    pub fn alternative_names(self, names: &Names) -> Vec<String> {
        let all =
            [names.node.clone(), names.hostname.to_lowercase()].into_iter().chain(names.ip.map(|ip| ip.to_string()));
        let mut all: Vec<_> = all.filter(|name| self == Self::Serving && name.is_ascii()).collect();
        all.sort();
        all.dedup();
        all
    }
}

#[derive(Serialize, Deserialize)]
struct StoredEnrolment<T> {
    enrolment: T,
}

#[derive(Serialize, Deserialize)]
struct StoredVerdict<T> {
    verdict: T,
}

impl Enrolment {
    pub fn encode(&self) -> Vec<u8> {
        versioned::encode(&StoredEnrolment { enrolment: self })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        Ok(versioned::decode::<StoredEnrolment<_>>("the executor's message", bytes)?.enrolment)
    }
}

impl Verdict {
    pub fn encode(&self) -> Vec<u8> {
        versioned::encode(&StoredVerdict { verdict: self })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        Ok(versioned::decode::<StoredVerdict<_>>("the scheduler's message", bytes)?.verdict)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_reads_and_is_what_is_written() {
        let enrolment = br#"{"version":1,"enrolment":{"client":"a","serving":"b","proxy":"c"}}"#;
        assert_eq!(Enrolment::decode(enrolment).unwrap().encode(), enrolment);
        for verdict in [
            r#"{"version":1,"verdict":{"granted":{"server_authorities":"a","client_authorities":"b","certificates":{"client":"c"}}}}"#,
            r#"{"version":1,"verdict":{"refused":{"cause":"why"}}}"#,
        ] {
            assert_eq!(Verdict::decode(verdict.as_bytes()).unwrap().encode(), verdict.as_bytes());
        }
    }
}
