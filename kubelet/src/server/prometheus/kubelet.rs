//! `/metrics`: what the kubelet has recorded, and the present state of its pods and certificates.

use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use mesolet_pod::PodExt;
use mesolet_podsource::Source;

use super::{PROBES_PREFIX, SLIS_PREFIX, process};
use crate::metrics::{Family, MetricsPage, counter, gauge};
use crate::node::KUBELET_VERSION;
use crate::server::handler::{ServerState, SharedState};
use crate::server::stats::blocking;
use crate::sync::WatchExt;
use crate::{CertificateStatus, PodReport, Stage, logs};

const BUILD_INFO: Family = gauge("kubernetes_build_info", "Always 1. The labels give the kubelet's version.");
const NODE_NAME: Family = gauge("kubelet_node_name", "Always 1. The label gives the node's name.");
const CGROUP_VERSION: Family = gauge("kubelet_cgroup_version", "The version of the node's cgroups.");
const DESIRED_PODS: Family = gauge("kubelet_desired_pods", "Pods that the sources name.");
const ACTIVE_PODS: Family = gauge("kubelet_active_pods", "Admitted pods that have not stopped.");
const RUNNING_PODS: Family = gauge("kubelet_running_pods", "Pods that have a running sandbox.");
const WORKING_PODS: Family = gauge("kubelet_working_pods", "Pods that have a worker.");
const MIRROR_PODS: Family = gauge("kubelet_mirror_pods", "Static pods that should have a mirror pod.");
const CONTAINERS: Family = gauge("kubelet_running_containers", "Containers in each state.");
const EPHEMERAL_CONTAINERS: Family = gauge("kubelet_managed_ephemeral_containers", "Ephemeral containers in all pods.");
const RESIZES_IN_PROGRESS: Family = gauge("kubelet_pod_in_progress_resizes", "Pods that are being resized.");
const PENDING_RESIZES: Family = gauge("kubelet_pod_pending_resizes", "Pods whose resize has not been granted.");
const LOG_BYTES: Family = gauge("kubelet_container_log_filesystem_used_bytes", "The size of a container's logs.");
const CLIENT_TTL: Family =
    gauge("kubelet_certificate_manager_client_ttl_seconds", "Time until the client certificate expires.");
const SERVER_TTL: Family =
    gauge("kubelet_certificate_manager_server_ttl_seconds", "Time until the serving certificate expires.");
const CLIENT_RENEW_ERRORS: Family = counter(
    "kubelet_certificate_manager_client_expiration_renew_errors",
    "Requests for a client certificate that failed.",
);
const SERVER_RENEW_ERRORS: Family =
    counter("kubelet_server_expiration_renew_errors", "Requests for a serving certificate that failed.");

pub(crate) async fn kubelet(State(state): SharedState) -> MetricsPage {
    blocking(move || page(&state)).await
}

fn page(state: &ServerState) -> MetricsPage {
    let (mut page, reports) = (MetricsPage::default(), state.reports.all());
    state.metrics.write(&mut page, |name| !name.starts_with(PROBES_PREFIX) && !name.starts_with(SLIS_PREFIX));
    state.metrics.write_volumes(&mut page);
    page.add(&NODE_NAME, &[("node", &state.node.name)], 1.0);
    page.add(&CGROUP_VERSION, &[], state.cgroups.version().into());
    add_build_info(&mut page);
    add_pods(&mut page, &reports, state.cluster.is_some());
    add_containers(&mut page, &reports);
    if let Some(certificates) = state.cluster.as_ref().and_then(|cluster| cluster.certificates.as_ref()) {
        add_certificates(&mut page, certificates.current(), SystemTime::now());
    }
    process::add_all(&mut page);
    page
}

fn add_build_info(page: &mut MetricsPage) {
    let mut numbers = KUBELET_VERSION.trim_start_matches('v').split('.');
    let labels = [
        ("compiler", "rustc"),
        ("git_version", KUBELET_VERSION),
        ("major", numbers.next().unwrap_or_default()),
        ("minor", numbers.next().unwrap_or_default()),
        ("platform", &format!("linux/{}", mesolet_pod::ARCHITECTURE)),
    ];
    let unknown = ["build_date", "git_commit", "git_tree_state", "go_version"].map(|label| (label, ""));
    page.add(&BUILD_INFO, &[&labels[..], &unknown].concat(), 1.0);
}

fn add_pods(page: &mut MetricsPage, reports: &[Arc<PodReport>], has_api_server: bool) {
    let count = |wanted: &dyn Fn(&PodReport) -> bool| reports.iter().filter(|report| wanted(report)).count() as f64;
    let is_static = |report: &PodReport| report.source != Source::ApiServer;
    let is_active = |report: &PodReport| report.stage < Stage::Stopped;
    let lifecycle = |report: &PodReport| match report.stage {
        Stage::Running => "sync",
        Stage::Stopping => "terminating",
        _ => "terminated",
    };
    for (label, wanted) in [(("static", ""), false), (("static", "true"), true)] {
        page.add(&DESIRED_PODS, &[label], count(&|it| is_static(it) == wanted && it.removal.is_none()));
        page.add(&ACTIVE_PODS, &[label], count(&|it| is_static(it) == wanted && is_active(it)));
        for (config, is_removed) in [("desired", false), ("orphan", true)] {
            for phase in ["sync", "terminating", "terminated"] {
                let pods = count(&|it| {
                    is_static(it) == wanted && it.removal.is_some() == is_removed && lifecycle(it) == phase
                });
                page.add(&WORKING_PODS, &[("config", config), ("lifecycle", phase), label], pods);
            }
        }
    }
    page.add(&MIRROR_PODS, &[], count(&|it| has_api_server && is_static(it) && it.removal.is_none()));
    page.add(&RUNNING_PODS, &[], count(&|it| is_active(it) && it.status.pod_ip.is_some()));

    let has = |report: &PodReport, name: &str, reason: Option<&str>| {
        let mut conditions = report.status.conditions.iter().flatten().filter(|it| it.type_ == name);
        is_active(report) && conditions.any(|it| reason.is_none() || it.reason.as_deref() == reason)
    };
    page.add(&RESIZES_IN_PROGRESS, &[], count(&|it| has(it, "PodResizeInProgress", None)));
    for (label, reason) in [("deferred", "Deferred"), ("infeasible", "Infeasible")] {
        page.add(&PENDING_RESIZES, &[("reason", label)], count(&|it| has(it, "PodResizePending", Some(reason))));
    }
}

fn add_containers(page: &mut MetricsPage, reports: &[Arc<PodReport>]) {
    let states = reports.iter().flat_map(|report| report.container_statuses()).filter_map(|it| it.state.as_ref());
    let running = states.filter(|state| state.running.is_some()).count();
    page.add(&CONTAINERS, &[("container_state", "running")], running as f64);
    let exited = reports.iter().flat_map(|report| &report.logs).filter(|log| log.ended).count();
    page.add(&CONTAINERS, &[("container_state", "exited")], exited as f64);
    let ephemeral = reports.iter().flat_map(|report| report.pod.pod_spec().ephemeral_containers.iter().flatten());
    page.add(&EPHEMERAL_CONTAINERS, &[], ephemeral.count() as f64);
    for report in reports.iter().filter(|report| report.stage < Stage::Stopped) {
        let (pod, uid) = (report.pod.full_name(), report.uid.as_str());
        for log in report.logs.iter().filter(|log| !log.ended) {
            let labels =
                [("container", &*log.container), ("namespace", &pod.namespace), ("pod", &pod.name), ("uid", uid)];
            page.add(&LOG_BYTES, &labels, logs::size(&log.path).0 as f64);
        }
    }
}

/// As upstream, a certificate that the node does not have yet never expires.
fn add_certificates(page: &mut MetricsPage, status: CertificateStatus, now: SystemTime) {
    let seconds = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs() as f64;
    let left = |expiry: Option<SystemTime>| expiry.map_or(f64::INFINITY, |expiry| seconds(expiry) - seconds(now));
    page.add(&CLIENT_TTL, &[], left(status.client_expiry));
    page.add(&SERVER_TTL, &[], left(status.serving_expiry));
    page.add(&CLIENT_RENEW_ERRORS, &[], status.failed_requests as f64);
    page.add(&SERVER_RENEW_ERRORS, &[], status.failed_requests as f64);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::report;

    fn samples(add: impl FnOnce(&mut MetricsPage)) -> Vec<String> {
        let mut page = MetricsPage::default();
        add(&mut page);
        let is_wanted = |line: &&str| !line.starts_with('#') && !line.ends_with(" 0");
        page.into_text().lines().filter(is_wanted).map(str::to_owned).collect()
    }

    #[test]
    fn pods_are_counted_by_source_and_stage() {
        let status = serde_json::json!({
            "podIP": "10.0.0.1", "conditions": [{"type": "PodResizePending", "status": "True", "reason": "Deferred"}],
        });
        let status = serde_json::from_value(status).unwrap();
        let bound = PodReport { source: Source::ApiServer, status, ..report("a", Stage::Running) };
        let reports = [bound, report("b", Stage::Released)].map(Arc::new);
        let expected = [
            r#"kubelet_active_pods{static=""} 1"#,
            r#"kubelet_desired_pods{static=""} 1"#,
            r#"kubelet_desired_pods{static="true"} 1"#,
            "kubelet_mirror_pods 1",
            r#"kubelet_pod_pending_resizes{reason="deferred"} 1"#,
            "kubelet_running_pods 1",
            r#"kubelet_working_pods{config="desired",lifecycle="sync",static=""} 1"#,
            r#"kubelet_working_pods{config="desired",lifecycle="terminated",static="true"} 1"#,
        ];
        assert_eq!(samples(|page| add_pods(page, &reports, true)), expected);
    }

    #[test]
    fn an_expired_certificate_has_a_negative_time_left_and_a_missing_one_never_expires() {
        let at = |second| SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(second);
        let status = CertificateStatus { client_expiry: Some(at(100)), serving_expiry: None, failed_requests: 0 };
        let expected = [
            "kubelet_certificate_manager_client_ttl_seconds -5",
            "kubelet_certificate_manager_server_ttl_seconds +Inf",
        ];
        assert_eq!(samples(|page| add_certificates(page, status, at(105))), expected);
    }
}
