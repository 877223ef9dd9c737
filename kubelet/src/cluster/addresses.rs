//! Finds the pods whose address is in a pod CIDR that the node has lost. Each needs a new sandbox.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use mesolet_pod::{PodExt, PodUid};
use tokio::sync::watch;

use crate::Stage;
use crate::report::ReportStore;

pub(crate) async fn watch_for_lost(
    store: Arc<ReportStore>,
    mut former_pod_cidrs: watch::Receiver<Vec<IpNet>>,
    on_lost: impl Fn(&PodUid, IpAddr),
) {
    while former_pod_cidrs.wait_for(|ranges| !ranges.is_empty()).await.is_ok() {
        // A new subscription begins with every pod.
        let (ranges, mut reports) = (former_pod_cidrs.borrow_and_update().clone(), store.subscribe());
        loop {
            let report = tokio::select! {
                report = reports.next() => report,
                Ok(()) = former_pod_cidrs.changed() => break,
            };
            if report.stage == Stage::Running
                && !report.pod.uses_host_network()
                && let Some(Ok(ip)) = report.status.pod_ip.as_deref().map(str::parse::<IpAddr>)
                && ranges.iter().any(|range| range.contains(&ip))
            {
                on_lost(&report.uid, ip);
            }
        }
    }
}
