//! The four Prometheus endpoints, with upstream's metric names.

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use mesolet_pod::PodExt;

use super::handler::SharedState;
use super::stats::{self, ContainerStats, InterfaceStats, Traffic, ticks_to_time};
use crate::cgroups::Usage;
use crate::metrics::{MetricKind, MetricsPage};
use crate::sync::WatchExt;
use crate::{Stage, logs};

impl IntoResponse for MetricsPage {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.to_string()).into_response()
    }
}

/// `/metrics`
pub(super) async fn kubelet(State(state): SharedState) -> MetricsPage {
    let mut page = MetricsPage::default();
    state.metrics.write("kubelet_", &mut page);
    let reports = state.reports.all();
    let mut gauge =
        |name, labels: &[(&str, &str)], value: usize| page.add(MetricKind::Gauge, name, labels, value as f64);
    gauge("kubelet_node_name", &[("node", &state.node.name)], 1);
    let states = || reports.iter().flat_map(|report| report.container_statuses()).filter_map(|it| it.state.as_ref());
    let running = states().filter(|state| state.running.is_some()).count();
    gauge("kubelet_running_containers", &[("container_state", "running")], running);
    let ended = reports.iter().flat_map(|report| &report.logs).filter(|log| log.ended).count();
    gauge("kubelet_running_containers", &[("container_state", "exited")], ended);
    let active = || reports.iter().filter(|report| report.stage < Stage::Stopped);
    gauge("kubelet_running_pods", &[], active().filter(|report| report.status.pod_ip.is_some()).count());
    gauge("kubelet_active_pods", &[], active().count());
    gauge("kubelet_desired_pods", &[], reports.iter().filter(|report| report.removal.is_none()).count());
    for report in active() {
        let (name, uid) = (report.pod.full_name(), report.uid.as_str());
        let pod_labels = [("namespace", &*name.namespace), ("pod", &name.name), ("uid", uid)];
        for log in report.logs.iter().filter(|log| !log.ended) {
            let labels = [&[("container", &*log.container)], &pod_labels[..]].concat();
            gauge("kubelet_container_log_filesystem_used_bytes", &labels, logs::size(&log.path).0 as usize);
        }
    }
    add_process_metrics(&mut page);
    page
}

fn add_process_metrics(page: &mut MetricsPage) {
    let Ok(process) = procfs::process::Process::myself() else { return };
    let Ok(stat) = process.stat() else { return };
    page.add(
        MetricKind::Counter,
        "process_cpu_seconds_total",
        &[],
        ticks_to_time(stat.utime + stat.stime).as_secs_f64(),
    );
    page.add(MetricKind::Gauge, "process_virtual_memory_bytes", &[], stat.vsize as f64);
    page.add(MetricKind::Gauge, "process_resident_memory_bytes", &[], (stat.rss * procfs::page_size()) as f64);
    page.add(MetricKind::Gauge, "process_open_fds", &[], process.fd_count().unwrap_or_default() as f64);
}

/// `/metrics/probes`
pub(super) async fn probes(State(state): SharedState) -> MetricsPage {
    let mut page = MetricsPage::default();
    state.metrics.write("prober_", &mut page);
    page
}

/// `/metrics/resource`, which metrics-server reads. It ignores samples with no timestamp.
pub(super) async fn resource(State(state): SharedState) -> MetricsPage {
    let stats = stats::read(state).await;
    let mut page = MetricsPage::at(stats.time);
    let add_usage = |page: &mut MetricsPage, level: &str, labels: &[(&str, &str)], usage: &Usage| {
        page.add(MetricKind::Counter, &format!("{level}_cpu_usage_seconds_total"), labels, usage.cpu.as_secs_f64());
        page.add(MetricKind::Gauge, &format!("{level}_memory_working_set_bytes"), labels, usage.working_set.0 as f64);
    };
    add_usage(&mut page, "node", &[], &stats.node);
    for pod in &stats.pods {
        let name = pod.report.pod.full_name();
        let labels = [("namespace", &*name.namespace), ("pod", &name.name)];
        add_usage(&mut page, "pod", &labels, &pod.cgroup.usage);
        for container in &pod.containers {
            let labels = [("container", &*container.name), labels[0], labels[1]];
            add_usage(&mut page, "container", &labels, &container.cgroup.usage);
            page.add(MetricKind::Gauge, "container_start_time_seconds", &labels, container.started.as_second() as f64);
        }
    }
    page
}

/// `/metrics/cadvisor`
pub(super) async fn cadvisor(State(state): SharedState) -> MetricsPage {
    let (stats, capacity) = (stats::read(state.clone()).await, state.machine.current().capacity);
    let mut page = MetricsPage::at(stats.time);
    page.add(MetricKind::Gauge, "machine_cpu_cores", &[], capacity.cpus.0 as f64 / 1000.0);
    page.add(MetricKind::Gauge, "machine_memory_bytes", &[], capacity.memory.0 as f64);
    let root = cadvisor_labels(["", "/", "", "", "", ""]);
    add_cgroup_metrics(&mut page, &root, &stats.node);
    add_network_metrics(&mut page, &root, &stats.network);
    if let Some(all_pods) = &stats.all_pods {
        add_cgroup_metrics(&mut page, &cadvisor_labels(["", &all_pods.id, "", "", "", ""]), &all_pods.usage);
    }
    for pod in &stats.pods {
        let name = pod.report.pod.full_name();
        let labels = cadvisor_labels(["", &pod.cgroup.id, "", "", &name.namespace, &name.name]);
        add_cgroup_metrics(&mut page, &labels, &pod.cgroup.usage);
        add_network_metrics(&mut page, &labels, &pod.network);
        for ContainerStats { name: container, id, image, started, cgroup } in &pod.containers {
            let labels = cadvisor_labels([container, &cgroup.id, image, &id.0, &name.namespace, &name.name]);
            add_cgroup_metrics(&mut page, &labels, &cgroup.usage);
            page.add(MetricKind::Gauge, "container_start_time_seconds", &labels, started.as_second() as f64);
            page.add(MetricKind::Gauge, "container_last_seen", &labels, stats.time.as_second() as f64);
        }
    }
    page
}

fn cadvisor_labels(values: [&str; 6]) -> Vec<(&str, &str)> {
    ["container", "id", "image", "name", "namespace", "pod"].into_iter().zip(values).collect()
}

fn add_cgroup_metrics(page: &mut MetricsPage, labels: &[(&str, &str)], usage: &Usage) {
    let total = [labels, &[("cpu", "total")]].concat();
    page.add(MetricKind::Counter, "container_cpu_usage_seconds_total", &total, usage.cpu.as_secs_f64());
    page.add(MetricKind::Counter, "container_cpu_user_seconds_total", labels, usage.cpu_user.as_secs_f64());
    page.add(MetricKind::Counter, "container_cpu_system_seconds_total", labels, usage.cpu_system.as_secs_f64());
    page.add(MetricKind::Counter, "container_oom_events_total", labels, usage.oom_kills as f64);
    if let Some(quota) = usage.quota {
        page.add(MetricKind::Gauge, "container_spec_cpu_quota", labels, quota.quota_micros as f64);
        page.add(MetricKind::Gauge, "container_spec_cpu_period", labels, quota.period_micros as f64);
        page.add(MetricKind::Counter, "container_cpu_cfs_periods_total", labels, usage.periods as f64);
        page.add(
            MetricKind::Counter,
            "container_cpu_cfs_throttled_periods_total",
            labels,
            usage.throttled_periods as f64,
        );
        page.add(
            MetricKind::Counter,
            "container_cpu_cfs_throttled_seconds_total",
            labels,
            usage.throttled.as_secs_f64(),
        );
    }
    let mut gauge = |name, value: u64| page.add(MetricKind::Gauge, name, labels, value as f64);
    gauge("container_memory_usage_bytes", usage.memory.0);
    gauge("container_memory_working_set_bytes", usage.working_set.0);
    gauge("container_memory_rss", usage.anonymous.0);
    gauge("container_memory_cache", usage.cache.0);
    gauge("container_spec_memory_limit_bytes", usage.memory_limit.unwrap_or_default().0);
    gauge("container_threads", usage.processes);
}

fn add_network_metrics(page: &mut MetricsPage, labels: &[(&str, &str)], interfaces: &[InterfaceStats]) {
    for InterfaceStats { name, received, sent } in interfaces {
        let labels = [labels, &[("interface", name)]].concat();
        for (direction, &Traffic { bytes, packets, errors, dropped }) in [("receive", received), ("transmit", sent)] {
            let counters = [("bytes", bytes), ("packets", packets), ("errors", errors), ("packets_dropped", dropped)];
            for (unit, value) in counters {
                page.add(
                    MetricKind::Counter,
                    &format!("container_network_{direction}_{unit}_total"),
                    &labels,
                    value as f64,
                );
            }
        }
    }
}
