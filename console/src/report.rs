//! The findings.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub version: u32,
    pub findings: Vec<Finding>,
}

/// Its texts hold words of Mesos, of agents and of the API server, unescaped.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub status: Status,
    /// The agents of which it is true, by the names of their Nodes.
    #[serde(default)]
    pub agents: Vec<String>,
    pub message: String,
    /// Present unless all is well.
    pub fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// Pods run, but not always or not safely.
    Warning,
    /// Some pods cannot run.
    Failure,
    /// It could not be checked.
    #[serde(other)]
    Unknown,
}

impl Report {
    pub fn count(&self, status: Status) -> usize {
        self.findings.iter().filter(|finding| finding.status == status).count()
    }
}

/// Collects findings, and makes one of those that differ only in their agent.
#[derive(Default)]
pub(crate) struct Notes {
    findings: Vec<Finding>,
    agent: Option<String>,
}

impl Notes {
    pub(crate) fn ok(&mut self, check: &str, message: impl ToString) {
        self.add(check, Status::Ok, message.to_string(), None);
    }

    pub(crate) fn warn(&mut self, check: &str, message: impl ToString, fix: impl ToString) {
        self.add(check, Status::Warning, message.to_string(), Some(fix.to_string()));
    }

    pub(crate) fn fail(&mut self, check: &str, message: impl ToString, fix: impl ToString) {
        self.add(check, Status::Failure, message.to_string(), Some(fix.to_string()));
    }

    pub(crate) fn unknown(&mut self, check: &str, message: impl ToString, fix: impl ToString) {
        self.add(check, Status::Unknown, message.to_string(), Some(fix.to_string()));
    }

    pub(crate) fn add(&mut self, check: &str, status: Status, message: String, fix: Option<String>) {
        let same =
            |it: &&mut Finding| it.check == check && it.status == status && it.message == message && it.fix == fix;
        match self.findings.iter_mut().find(same) {
            Some(finding) => finding.agents.extend(self.agent.clone()),
            None => {
                let agents = Vec::from_iter(self.agent.clone());
                self.findings.push(Finding { check: check.to_owned(), status, agents, message, fix });
            }
        }
    }

    pub(crate) fn about(&mut self, agent: &str, judge: impl FnOnce(&mut Self)) {
        self.agent = Some(agent.to_owned());
        judge(self);
        self.agent = None;
    }

    /// The findings of one check are together, in the order in which the checks were made.
    pub(crate) fn finish(mut self) -> Report {
        let order = Vec::from_iter(self.findings.iter().map(|finding| finding.check.clone()));
        self.findings.sort_by_cached_key(|finding| order.iter().position(|check| *check == finding.check));
        Report { version: 1, findings: self.findings }
    }
}
