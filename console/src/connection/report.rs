//! What `mesolet why --to` shows, as it is printed in JSON.

use std::net::IpAddr;

use mesolet_pod::selector::Labels;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct ConnectionReport {
    pub version: u32,
    pub client: EndReport,
    /// Over all of `paths`.
    pub verdict: Verdict,
    /// One for a pod or an address. A Service has one for each ready endpoint and port. Those denied come first.
    pub paths: Vec<PathReport>,
    /// What could not be read, and what else may change the answer.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Denied,
    /// Allowed on some ports, or to some endpoints.
    Partly,
    Unknown,
    Allowed,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct EndReport {
    /// `NAMESPACE/POD`, `service/NAMESPACE/NAME`, or an address.
    pub name: String,
    pub address: Option<IpAddr>,
    pub node: Option<String>,
    pub labels: Labels,
}

#[derive(Clone, Debug, Serialize)]
pub struct PathReport {
    pub server: EndReport,
    /// Such as `5432/tcp`.
    pub port: Option<String>,
    pub verdict: Verdict,
    /// A stable identifier for programs, such as `ingress`.
    pub cause: &'static str,
    pub message: String,
    pub fixes: Vec<String>,
    /// Those that isolate the client's egress, and then those that isolate the server's ingress.
    pub policies: Vec<PolicyReport>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PolicyReport {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub direction: &'static str,
    /// Why it cannot be applied.
    pub error: Option<String>,
    pub rules: Vec<RuleReport>,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleReport {
    pub peer_matches: bool,
    pub port_matches: bool,
    pub message: String,
}

impl RuleReport {
    pub fn allows(&self) -> bool {
        self.peer_matches && self.port_matches
    }
}

impl Verdict {
    pub(super) fn of_all(paths: &[PathReport]) -> Self {
        match paths {
            [first, rest @ ..] if rest.iter().all(|path| path.verdict == first.verdict) => first.verdict,
            _ if paths.iter().any(|path| path.verdict == Self::Unknown) => Self::Unknown,
            _ => Self::Partly,
        }
    }
}
