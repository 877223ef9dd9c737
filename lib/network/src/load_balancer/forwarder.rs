//! Keeps the kernel's table and tracked flows in step with the Services.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::rules::{self, PURPOSE, ServiceRules, protocol_number};
use crate::error_log::ErrorLog;
use crate::host_ports::Protocol;
use crate::nft::Tables;
use crate::{conntrack, nft};

/// Rules that nft has refused are tried this rarely, since a failure makes the next change replace the whole table.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Forwarder {
    tables: Tables,
    /// What the kernel has. `None` if that is unknown.
    applied: Option<Vec<ServiceRules>>,
    failures: Vec<Failure>,
    /// The endpoints of each UDP port, as of the last deletion of stale flows.
    flows: BTreeMap<(u8, SocketAddr), BTreeSet<SocketAddr>>,
    flow_errors: ErrorLog,
}

struct Failure {
    service: ServiceRules,
    cause: String,
    retry_at: Instant,
}

impl Forwarder {
    pub(super) fn new(tag: u16) -> Self {
        let (failures, flows, flow_errors) = Default::default();
        Self { tables: Tables::new(tag, &[PURPOSE]), applied: None, failures, flows, flow_errors }
    }

    /// Returns, by ID and with the cause, the Services whose rules nft refuses. They have none, and the rest have theirs.
    pub(super) async fn apply(&mut self, mut services: Vec<ServiceRules>) -> Result<BTreeMap<u64, String>, nft::Error> {
        self.failures.retain(|failure| Instant::now() < failure.retry_at && services.contains(&failure.service));
        services.retain(|service| self.failures.iter().all(|failure| failure.service.id != service.id));
        if self.applied.as_ref() != Some(&services) {
            let former = self.applied.take().unwrap_or_default();
            if self.tables.apply(rules::tables(&services)).await.is_err() {
                services = self.apply_each(services, &former).await?;
            }
            self.applied = Some(services);
        }
        self.delete_stale_flows().await;
        Ok(self.failures.iter().map(|failure| (failure.service.id, failure.cause.clone())).collect())
    }

    /// Adds the Services that differ from `former` one at a time, and returns all that are applied.
    async fn apply_each(
        &mut self,
        services: Vec<ServiceRules>,
        former: &[ServiceRules],
    ) -> Result<Vec<ServiceRules>, nft::Error> {
        let (mut applied, changed): (Vec<_>, Vec<_>) = services.into_iter().partition(|it| former.contains(it));
        self.tables.apply(rules::tables(&applied)).await?;
        for service in changed {
            applied.push(service.clone());
            if let Err(error) = self.tables.apply(rules::tables(&applied)).await {
                applied.pop();
                self.failures.push(Failure {
                    service,
                    cause: error.to_string(),
                    retry_at: Instant::now() + RETRY_INTERVAL,
                });
            }
        }
        applied.sort_by_key(|service| service.id);
        self.tables.apply(rules::tables(&applied)).await?;
        Ok(applied)
    }

    /// A UDP client that keeps sending would keep alive a tracked flow that leads to no endpoint.
    async fn delete_stale_flows(&mut self) {
        let mut flows = BTreeMap::new();
        for ServiceRules { address, backends, .. } in self.applied.iter().flatten() {
            for ((protocol, port), endpoints) in backends.endpoints.iter().filter(|((it, _), _)| *it == Protocol::Udp) {
                flows.insert((protocol_number(*protocol), SocketAddr::new(*address, *port)), endpoints.clone());
            }
        }
        if flows == self.flows {
            return;
        }
        let is_stale = |flow: &conntrack::Flow| {
            let key = (flow.protocol, flow.original.destination);
            flows.get(&key).map_or(self.flows.contains_key(&key), |endpoints| !endpoints.contains(&flow.reply.source))
        };
        let deleted = conntrack::delete(is_stale).await;
        if self.flow_errors.check("UDP clients may keep sending to a Service's former endpoints", deleted).is_some() {
            self.flows = flows;
        }
    }

    /// Returns once someone has removed the table. The next [`Self::apply`] restores it. Cancel-safe.
    pub(super) async fn lost(&mut self) {
        self.tables.lost().await;
        self.applied = None;
    }
}
