//! Decides whether a connection is allowed, and says why. It does no I/O.

use std::net::SocketAddr;

use ipnet::IpNet;
use mesolet_contract::mesos_access::LABEL;
use mesolet_network::host_ports::Protocol;
use mesolet_network::policy::{Connection, Direction, Endpoint, MAX_RECORD_BYTES, NAMESPACE, PodRecord};
use mesolet_scheduler::PolicyEnforcement;

use super::observed::{End, Observed, Path};
use super::report::Verdict::{self, Allowed, Denied, Partly, Unknown};
use super::report::{EndReport, PathReport, PolicyReport, RuleReport};
use super::rules::{is_whole_protocol, list, port_text};

struct Finding {
    verdict: Verdict,
    cause: &'static str,
    message: String,
    fixes: Vec<String>,
}

impl Finding {
    fn new(verdict: Verdict, cause: &'static str, message: impl Into<String>) -> Self {
        Self { verdict, cause, message: message.into(), fixes: Vec::new() }
    }

    fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fixes.push(fix.into());
        self
    }

    fn report(self, server: EndReport, port: Option<(Protocol, u16)>, policies: Vec<PolicyReport>) -> PathReport {
        let (Self { verdict, cause, message, fixes }, port) =
            (self, port.map(|(protocol, it)| format!("{it}/{protocol}")));
        PathReport { server, port, verdict, cause, message, fixes, policies }
    }
}

impl Observed {
    pub(super) fn diagnose(&self, client: &End, path: &Path) -> PathReport {
        match path {
            Path::NoEndpoints(name) => Finding::new(Denied, "no-endpoints", "the Service has no ready endpoint")
                .fix("Check its selector and targetPort, and that its pods are ready.")
                .report(EndReport { name: name.clone(), ..<_>::default() }, None, Vec::new()),
            Path::NoLocalEndpoints(name) => {
                let message =
                    "the Service has internalTrafficPolicy: Local, and no ready endpoint on the client's node";
                let finding = Finding::new(Denied, "no-endpoints", message)
                    .fix("Run one of its pods on every node, or set internalTrafficPolicy: Cluster.");
                finding.report(EndReport { name: name.clone(), ..<_>::default() }, None, Vec::new())
            }
            Path::Forwarded(address, name) => {
                let message = format!(
                    "a node passes this port on to {name}. Policies may then see the node's address as the client's"
                );
                let finding = Finding::new(Unknown, "forwarded-port", message).fix(format!("Ask with --to {name}."));
                finding.report(End::of_address(*address).report, None, Vec::new())
            }
            Path::To(server, port) => {
                let (finding, policies) = self.judge(client, server, *port);
                finding.report(server.report.clone(), *port, policies)
            }
        }
    }

    fn judge(&self, client: &End, server: &End, port: Option<(Protocol, u16)>) -> (Finding, Vec<PolicyReport>) {
        let (Some(from), Some(to)) = (client.report.address, server.report.address) else {
            let name = if client.report.address.is_none() { &client.report.name } else { &server.report.name };
            let finding = Finding::new(Denied, "no-address", format!("{name} has not started, or has finished"));
            return (finding.fix(format!("`mesolet why {name}` says why.")), Vec::new());
        };
        if client.report.name == server.report.name {
            return (
                Finding::new(Allowed, "same-pod", "no policy applies to a pod's connections to itself"),
                Vec::new(),
            );
        }
        if client.is_host_network_pod() && client.report.node == server.report.node {
            let message = "the client has hostNetwork, and a node may always connect to its own pods";
            return (Finding::new(Allowed, "own-node", message), Vec::new());
        }
        let connection = Connection {
            client: Endpoint { address: from, pod: client.pod.as_ref() },
            server: Endpoint { address: to, pod: server.pod.as_ref() },
            port,
        };
        let policies = self.policy_reports(connection);
        let is_foreign = |end: &End| end.is_on(&self.foreign_nodes);
        let is_elsewhere = [client, server].into_iter().all(|end| end.pod.is_none() || is_foreign(end));
        let enforcement = if is_elsewhere { PolicyEnforcement::LeftToCni } else { self.enforcement };
        let mesos = self.closed_mesos(client, server, port).filter(|_| !is_foreign(client));
        let finding = mesos.unwrap_or_else(|| {
            let finding = self.by_policies(connection, [&client.report.name, &server.report.name], &policies);
            match enforcement {
                PolicyEnforcement::Enforced
                    if finding.verdict != Denied && client.report.node != server.report.node =>
                {
                    self.by_records(connection, [&client.report.name, &server.report.name]).unwrap_or(finding)
                }
                _ if finding.verdict == Allowed => finding,
                PolicyEnforcement::LeftToCni => {
                    let message = format!(
                        "these pods are not on mesolet's network. If theirs enforces policies: {}",
                        finding.message
                    );
                    Finding { verdict: Unknown, cause: "other-network", message, ..finding }
                }
                other if let Some(cause) = other.why_unenforced() => {
                    let message = format!("nothing enforces policies, because {cause}. Otherwise: {}", finding.message);
                    Finding::new(Allowed, "not-enforced", message)
                }
                _ => finding,
            }
        });
        (self.unless_in_doubt(finding, [client, server], port, &policies), policies)
    }

    fn is_on_own_network(&self) -> bool {
        matches!(self.enforcement, PolicyEnforcement::Enforced | PolicyEnforcement::TurnedOff)
    }

    /// Makes the verdict unknown if it rests on a node that may enforce nothing, or on a policy that may allow nothing.
    fn unless_in_doubt(
        &self,
        finding: Finding,
        ends: [&End; 2],
        port: Option<(Protocol, u16)>,
        policies: &[PolicyReport],
    ) -> Finding {
        let unannounced = ends.into_iter().find(|end| end.pod.is_some() && end.is_on(&self.unannounced_nodes));
        if let Some(node) = unannounced.and_then(|end| end.report.node.as_ref())
            && matches!(finding.verdict, Denied | Partly)
            && self.is_on_own_network()
        {
            let message = format!("the executor on {node} may be too old to enforce this: {}", finding.message);
            return Finding::new(Unknown, "old-executor", message)
                .fix("`mesolet status` shows whether it is upgraded.");
        }
        let is_refused = |policy: &&PolicyReport| self.refused_policies.contains(&policy.name);
        let refused = Direction::BOTH.into_iter().find_map(|direction| {
            let allows =
                |it: &&PolicyReport| it.direction == direction.name() && it.rules.iter().any(RuleReport::allows);
            let mut allowing = policies.iter().filter(allows);
            // With no port, each policy may open ports that no other does.
            allowing.clone().find(is_refused).filter(|_| port.is_none() || allowing.all(|it| is_refused(&it)))
        });
        match refused
            .filter(|_| matches!(finding.verdict, Allowed | Partly) && self.enforcement == PolicyEnforcement::Enforced)
        {
            Some(PolicyReport { name, .. }) => {
                let message = format!("{name} would allow it, but a node that cannot apply that policy denies it");
                Finding::new(Unknown, "refused-policy", message)
                    .fix("Merge the namespace's policies, or narrow their peers.")
            }
            None => finding,
        }
    }

    fn closed_mesos(&self, client: &End, server: &End, port: Option<(Protocol, u16)>) -> Option<Finding> {
        let (namespace, (Protocol::Tcp, port)) = (&client.pod.as_ref()?.namespace, port?) else { return None };
        let label = self.namespaces.get(namespace).and_then(|labels| labels.get(LABEL));
        let is_exempt = label.is_some_and(|value| value == "true") || self.mesos_access_namespaces.contains(namespace);
        // On another network, a node knows another node's pod only if that declares one of these ports.
        let is_known_pod = server.pod.is_some()
            && (self.is_on_own_network()
                || client.report.node == server.report.node
                || server.declared_ports.contains(&port.into()));
        if is_exempt || is_known_pod || !self.mesos.contains(SocketAddr::new(server.report.address?, port)) {
            return None;
        }
        let finding =
            Finding::new(Denied, "mesos-port", format!("{port} is one of Mesos's ports, which are closed to pods"));
        Some(match server.pod {
            Some(_) => finding.fix(format!("Declare it as a containerPort of {}.", server.report.name)),
            None => {
                let overwrite = if label.is_some() { " --overwrite" } else { "" };
                let command = format!("kubectl label namespace {namespace} {LABEL}=true{overwrite}");
                finding.fix(format!("If every pod of the namespace may run tasks as root: {command}"))
            }
        })
    }

    fn by_policies(
        &self,
        connection: Connection<'_>,
        [client, server]: [&str; 2],
        policies: &[PolicyReport],
    ) -> Finding {
        let mut allowing = Vec::new();
        let ends = [
            (Direction::Egress, client, server, connection.server),
            (Direction::Ingress, server, client, connection.client),
        ];
        for (direction, subject, peer, peer_end) in ends {
            let (direction, isolating) =
                (direction.name(), policies.iter().filter(|it| it.direction == direction.name()));
            let rule = |policy: &PolicyReport| Some(policy.rules.iter().position(RuleReport::allows)? + 1);
            if let Some((rule, policy)) = isolating.clone().find_map(|policy| Some((rule(policy)?, policy))) {
                allowing.push(format!("{direction} rule {rule} of {}", policy.name));
            } else if isolating.clone().next().is_some() {
                let names = list(isolating.clone().map(|policy| policy.name.clone()), ", ");
                let message = format!("the {direction} of {subject} is isolated by {names}, and no rule allows {peer}");
                let mut finding = Finding::new(Denied, direction, message);
                for (policy, error) in isolating.filter_map(|policy| Some((&policy.name, policy.error.as_ref()?))) {
                    finding = finding.fix(format!("Correct {policy}, which cannot be applied: {error}."));
                }
                let how = if peer_end.pod.is_some() {
                    String::new()
                } else {
                    format!(", as an ipBlock with {},", IpNet::from(peer_end.address))
                };
                return finding
                    .fix(format!("Add an {direction} rule for {peer}{how} to a policy that selects {subject}."));
            }
        }
        if allowing.is_empty() {
            return Finding::new(
                Allowed,
                "not-isolated",
                "no policy isolates the client's egress or the server's ingress",
            );
        }
        let allowed = Finding::new(Allowed, "rule", format!("it is allowed by {}", allowing.join(" and ")));
        let Some(open) = connection.port.is_none().then(|| self.open_ports(connection)) else { return allowed };
        match &open[..] {
            [] => {
                Finding::new(Denied, "no-common-port", "the egress rules and the ingress rules allow different ports")
                    .fix("Allow the server's port in both directions.")
            }
            all @ [_, _, _] if all.iter().all(is_whole_protocol) => allowed,
            some => Finding::new(
                Partly,
                "some-ports",
                format!("it is allowed only on {}", list(some.iter().map(port_text), ", ")),
            ),
        }
    }

    /// Each of two nodes knows the other's pod only by its record, and both must allow the connection.
    fn by_records(&self, connection: Connection<'_>, [client, server]: [&str; 2]) -> Option<Finding> {
        let published =
            |end: Endpoint<'_>| Some(Endpoint { address: end.address, pod: self.records.get(&end.address)?.as_ref() });
        let views = [
            (client, connection.client, published(connection.client).map(|client| Connection { client, ..connection })),
            (server, connection.server, published(connection.server).map(|server| Connection { server, ..connection })),
        ];
        let (name, end, _) = views.into_iter().find(|(.., view)| view.is_some_and(|view| !self.allows(view)))?;
        Some(if end.pod?.clone().within_limit().labels.is_none() {
            let message = format!(
                "the labels and named ports of {name} take over {} KiB, so other nodes do not know them",
                MAX_RECORD_BYTES / 1024
            );
            Finding::new(Denied, "too-many-labels", message).fix("Remove some of its labels.")
        } else {
            let record = format!("{NAMESPACE}/{}", PodRecord::name(end.address));
            let message =
                format!("policies allow it, but the ConfigMap {record} does not yet tell other nodes of {name}");
            Finding::new(Denied, "unpublished", message)
                .fix("If this lasts, check that a scheduler runs, and read its log or run `mesolet doctor`.")
        })
    }

    /// What the verdict depends on, though it does not say so.
    pub(super) fn remarks(&self, end: &End) -> Option<String> {
        let name = &end.report.name;
        if end.is_host_network_pod() {
            return Some(format!(
                "{name} has hostNetwork: no policy selects it, and as a peer only an ipBlock matches it"
            ));
        }
        let is_stale = *self.records.get(&end.report.address?)? != Some(end.pod.clone()?.within_limit());
        (is_stale && self.enforcement == PolicyEnforcement::Enforced).then(|| {
            format!(
                "the scheduler has not published {name} as it is now. While any policy exists, a new pod waits for that"
            )
        })
    }
}

#[cfg(test)]
mod tests;
