//! What a Service's status and events say, from the state of its ports on each Node.

use std::collections::{BTreeMap, BTreeSet};

use super::object::{Addresses, Status};
use super::selection::Refusal;
use crate::cluster::nodes::ServingNode;
use crate::core::{PortState, PortStatus};

const MAX_CAUSES: usize = 8;

/// How a Service fares on its Nodes.
#[derive(Debug, Default)]
pub(super) struct Outcome<'a> {
    pub(super) addresses: Addresses,
    /// Each cause with its Nodes, or with none if it holds everywhere.
    pub(super) refusals: BTreeMap<String, Vec<&'a str>>,
    pub(super) is_undecided: bool,
    is_interrupted: bool,
    lacks_endpoints: bool,
}

impl<'a> Outcome<'a> {
    pub(super) fn refused(refusal: &Refusal) -> Self {
        Self { refusals: [(refusal.to_string(), Vec::new())].into(), ..Self::default() }
    }

    /// `published` is what the status has. `endpoints` has the Nodes with a ready one, under the policy `Local`.
    pub(super) fn of<'s>(
        nodes: impl Iterator<Item = (&'a ServingNode, Option<Refusal>, Option<&'s PortStatus>)>,
        published: &Addresses,
        endpoints: Option<BTreeSet<&str>>,
    ) -> Self {
        let (mut outcome, mut serving) = (Self::default(), Vec::new());
        for (node, refusal, status) in nodes.filter(|(node, ..)| node.is_ready) {
            let (mut ports, mut cause) = (status.map(|it| &it.forwarded), refusal.map(|it| it.to_string()));
            match status.map(|status| &status.state) {
                Some(PortState::Undecided) => (outcome.is_undecided, ports) = (true, published.get(&node.address)),
                Some(PortState::Interrupted) => outcome.is_interrupted = true,
                Some(PortState::Refused(refusal)) => _ = cause.get_or_insert_with(|| refusal.to_string()),
                Some(PortState::Served) | None => {}
            }
            if let Some(ports) = ports.filter(|ports| !ports.is_empty()) {
                serving.push((node, ports, cause.is_some()));
            }
            if let Some(cause) = cause {
                outcome.refusals.entry(cause).or_default().push(&node.node.name);
            }
        }
        if let Some(endpoints) = endpoints.filter(|_| !serving.is_empty()) {
            serving.retain(|(node, ..)| endpoints.contains(node.node.name.as_str()));
            outcome.lacks_endpoints = serving.is_empty();
        }
        // A Node that has refused an added port, or whose cordon announces a drain, is better only than no address.
        let rank = |node: &ServingNode, lacks_port: bool| (lacks_port, node.node.is_cordoned());
        let best = serving.iter().map(|(node, _, lacks_port)| rank(node, *lacks_port)).min();
        serving.retain(|(node, _, lacks_port)| Some(rank(node, *lacks_port)) == best);
        Self {
            addresses: serving.into_iter().map(|(node, ports, _)| (node.address, ports.clone())).collect(),
            ..outcome
        }
    }

    /// Each cause with its message.
    pub(super) fn messages(&self) -> impl Iterator<Item = (&String, String)> {
        self.refusals.iter().take(MAX_CAUSES).map(|(cause, nodes)| {
            let message = match nodes[..] {
                [] => format!("not served: {cause}"),
                [node] => format!("not served on {node}: {cause}"),
                [first, ..] => format!("not served on {first} and {} more: {cause}", nodes.len() - 1),
            };
            (cause, message)
        })
    }

    pub(super) fn status(&self) -> Status {
        let (reason, summary) = if !self.addresses.is_empty() {
            ("Served", None)
        } else if self.lacks_endpoints {
            ("NoEndpoints", Some("no Node that serves it has a ready endpoint, and externalTrafficPolicy is Local"))
        } else if self.is_undecided || self.is_interrupted {
            ("Pending", Some("the tasks that hold its ports are starting"))
        } else if self.refusals.is_empty() {
            ("Pending", Some("no Node that may serve it is ready"))
        } else {
            ("Refused", None)
        };
        let messages = summary.map(str::to_owned).into_iter().chain(self.messages().map(|(_, message)| message));
        let mut message = Vec::from_iter(messages).join("; ");
        // The API server's limit is 32,768 bytes, and a cause may quote an annotation.
        message.truncate(message.floor_char_boundary(4096));
        Status { addresses: self.addresses.clone(), reason, message }
    }
}
