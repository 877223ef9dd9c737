//! The findings.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub version: u32,
    pub findings: Vec<Finding>,
}

/// The texts quote Mesos, agents and the API server, and are not escaped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub status: Severity,
    /// The agents to which the finding applies, by the names of their Nodes.
    #[serde(default)]
    pub agents: Vec<String>,
    pub message: String,
    /// Present unless all is well.
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    /// Pods run, but not always or not safely.
    Warning,
    /// Some pods cannot run.
    Failure,
    /// The check could not be made.
    #[serde(other)]
    Unknown,
}

impl Report {
    pub fn count(&self, status: Severity) -> usize {
        self.findings.iter().filter(|finding| finding.status == status).count()
    }
}

/// Collects findings, and merges those that differ only in their agent.
#[derive(Default)]
pub(super) struct Findings {
    findings: Vec<Finding>,
    agent: Option<String>,
}

impl Findings {
    pub(super) fn ok(&mut self, check: &str, message: impl ToString) {
        self.add(check, Severity::Ok, message.to_string(), None);
    }

    pub(super) fn warn(&mut self, check: &str, message: impl ToString, fix: impl ToString) {
        self.add(check, Severity::Warning, message.to_string(), Some(fix.to_string()));
    }

    pub(super) fn fail(&mut self, check: &str, message: impl ToString, fix: impl ToString) {
        self.add(check, Severity::Failure, message.to_string(), Some(fix.to_string()));
    }

    pub(super) fn unknown(&mut self, check: &str, message: impl ToString, fix: impl ToString) {
        self.add(check, Severity::Unknown, message.to_string(), Some(fix.to_string()));
    }

    pub(super) fn add(&mut self, check: &str, status: Severity, message: String, fix: Option<String>) {
        let same =
            |it: &&mut Finding| it.check == check && it.status == status && it.message == message && it.fix == fix;
        let agents = Vec::from_iter(self.agent.clone());
        match self.findings.iter_mut().find(same) {
            Some(finding) => finding.agents.extend(agents),
            None => self.findings.push(Finding { check: check.to_owned(), status, agents, message, fix }),
        }
    }

    /// The findings that `check` adds apply to this agent.
    pub(super) fn for_agent(&mut self, agent: &str, check: impl FnOnce(&mut Self)) {
        self.agent = Some(agent.to_owned());
        check(self);
        self.agent = None;
    }

    /// Groups the findings by check, in the order in which the checks were made.
    pub(super) fn finish(mut self) -> Report {
        let order = Vec::from_iter(self.findings.iter().map(|finding| finding.check.clone()));
        self.findings.sort_by_cached_key(|finding| order.iter().position(|check| *check == finding.check));
        Report { version: 1, findings: self.findings }
    }
}
