//! Runs the node's forwarding for the tasks of LoadBalancer Services.

use std::collections::BTreeMap;
use std::path::Path;

use mesolet_contract::identity::NodeNames;
use mesolet_kubeapi::{Connection, Rate};
use mesolet_kubelet::LocalNode;
use mesolet_network::load_balancer::{self, LoadBalancerInputs, Outcome, Requests};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::tasks::Event;

pub(super) struct Forwarding {
    requests: watch::Sender<Requests>,
    outcomes: watch::Receiver<BTreeMap<u64, Outcome>>,
    _task: AbortOnDropHandle<()>,
}

impl Forwarding {
    /// `recovered` must have the earlier child's requests, whose rules would otherwise be removed.
    pub(super) fn start(
        connection: &Connection,
        root: &Path,
        recovered: Requests,
        mut start_gate: watch::Receiver<Option<NodeNames>>,
    ) -> Self {
        let (client, state_dir) = (connection.client(Rate::UNLIMITED), LocalNode::network_dir(root));
        let ((request_sender, requests), (outcomes, outcome_receiver)) =
            (watch::channel(recovered), watch::channel(BTreeMap::new()));
        let _task = AbortOnDropHandle::new(tokio::spawn(async move {
            let Ok(Some(names)) = start_gate.wait_for(Option::is_some).await.map(|names| names.clone()) else { return };
            load_balancer::run(LoadBalancerInputs { node_name: names.node, state_dir, client, requests, outcomes })
                .await;
        }));
        Self { requests: request_sender, outcomes: outcome_receiver, _task }
    }

    /// Passes `requests` on, and waits until an outcome changes. Cancel-safe.
    pub(super) async fn next(this: &mut Option<Self>, requests: Requests) -> Option<Vec<Event>> {
        let this = this.as_mut()?;
        this.requests.send_if_modified(|known| std::mem::replace(known, requests) != *known);
        this.outcomes.changed().await.ok()?;
        let outcomes = this.outcomes.borrow_and_update();
        Some(outcomes.iter().map(|(id, outcome)| Event::Forwarding(*id, outcome.clone())).collect())
    }
}
