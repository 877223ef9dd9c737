//! Writes each pod's status to the API server, and finishes its deletion. Only the latest report is ever written.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::stream::{FuturesUnordered, StreamExt};
use kube::Client;
use mesolet_kubeapi::pods;
use mesolet_pod::{PodExt, PodUid};
use mesolet_podsource::Source;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::mirror;
use super::status::{ApiServerPod, LatestReport, WriteRetry, debounced};
use crate::{PodReport, PodReports, Stage, api_pod};

/// Runs one writer for each pod. Once `finish` is cancelled, it waits for their last writes and returns.
pub(super) async fn sync(node_name: &str, mut reports: PodReports, client: &Client, finish: &CancellationToken) {
    let mut senders: BTreeMap<PodUid, watch::Sender<Arc<PodReport>>> = BTreeMap::new();
    let mut writers = FuturesUnordered::new();
    loop {
        let report = tokio::select! {
            biased;
            report = reports.next() => report,
            Some(()) = writers.next() => continue,
            () = finish.cancelled() => break,
        };
        let sender = senders.entry(report.uid.clone()).or_insert_with(|| {
            let (sender, latest) = watch::channel(report.clone());
            let source = report.source;
            writers.push(async move {
                match source {
                    Source::ApiServer => sync_pod(client, latest).await,
                    _ => mirror::sync(node_name, client, latest).await,
                }
            });
            sender
        });
        sender.send_replace(report.clone());
        if report.stage == Stage::Gone {
            senders.remove(&report.uid);
        }
    }
    drop(senders);
    writers.count().await;
}

async fn sync_pod(client: &Client, mut latest: LatestReport) {
    let first = latest.borrow().pod.clone();
    // If the pod was already terminal when this kubelet first saw it, the stored status is the better one.
    let writes_status = !api_pod::is_terminal(&first);
    let (mut stored, mut retry) = (ApiServerPod::new(first), WriteRetry::default());
    loop {
        let report = debounced(&mut latest).await;
        stored.observe(&report.pod);
        let write = async {
            let exists = !writes_status || stored.write(client, &report.status).await?;
            let finished = report.stage >= Stage::Reclaimed && stored.pod.metadata.deletion_timestamp.is_some();
            if exists && finished && stored.pod.metadata.deletion_grace_period_seconds != Some(0) {
                pods::delete(client, &report.pod.full_name(), &report.uid, Some(0)).await?;
            }
            Ok(!exists || finished)
        };
        match retry.check(&report, "write its status", write.await).await {
            Some(true) => return,
            Some(false) if latest.changed().await.is_err() => return,
            _ => {}
        }
    }
}
