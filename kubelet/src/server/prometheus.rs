//! The four Prometheus endpoints, with upstream's metric names.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use mesolet_pod::PodExt;

use super::stats::{ContainerStats, InterfaceStats, StatsProvider, Traffic, ticks_to_time};
use crate::cgroups::Usage;
use crate::metrics::{Kind, MetricsPage};
use crate::sync::WatchExt;
use crate::{Stage, logs};

impl IntoResponse for MetricsPage {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.to_string()).into_response()
    }
}

/// `/metrics`
pub(super) async fn kubelet(State(provider): State<Arc<StatsProvider>>) -> MetricsPage {
    let (state, mut page) = (&provider.state, MetricsPage::default());
    state.metrics.write("kubelet_", &mut page);
    let reports = state.reports.all();
    let mut gauge = |name, labels: &[(&str, &str)], value: usize| page.add(Kind::Gauge, name, labels, value as f64);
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
        let name = report.pod.full_name();
        for log in report.logs.iter().filter(|log| !log.ended) {
            let labels = [
                ("container", &*log.container),
                ("namespace", &name.namespace),
                ("pod", &name.name),
                ("uid", report.uid.as_str()),
            ];
            gauge("kubelet_container_log_filesystem_used_bytes", &labels, logs::size(&log.path).0 as usize);
        }
    }
    add_process_metrics(&mut page);
    page
}

fn add_process_metrics(page: &mut MetricsPage) {
    let Ok(process) = procfs::process::Process::myself() else { return };
    let Ok(stat) = process.stat() else { return };
    page.add(Kind::Counter, "process_cpu_seconds_total", &[], ticks_to_time(stat.utime + stat.stime).as_secs_f64());
    page.add(Kind::Gauge, "process_virtual_memory_bytes", &[], stat.vsize as f64);
    page.add(Kind::Gauge, "process_resident_memory_bytes", &[], (stat.rss * procfs::page_size()) as f64);
    page.add(Kind::Gauge, "process_open_fds", &[], process.fd_count().unwrap_or_default() as f64);
}

/// `/metrics/probes`
pub(super) async fn probes(State(provider): State<Arc<StatsProvider>>) -> MetricsPage {
    let mut page = MetricsPage::default();
    provider.state.metrics.write("prober_", &mut page);
    page
}

/// `/metrics/resource`, which metrics-server reads. It ignores samples with no timestamp.
pub(super) async fn resource(State(provider): State<Arc<StatsProvider>>) -> MetricsPage {
    let stats = provider.read().await;
    let mut page = MetricsPage::at(stats.time);
    let add_usage =
        |page: &mut MetricsPage, [cpu, memory]: [&'static str; 2], labels: &[(&str, &str)], usage: &Usage| {
            page.add(Kind::Counter, cpu, labels, usage.cpu.as_secs_f64());
            page.add(Kind::Gauge, memory, labels, usage.working_set.0 as f64);
        };
    add_usage(&mut page, ["node_cpu_usage_seconds_total", "node_memory_working_set_bytes"], &[], &stats.node);
    for pod in &stats.pods {
        let name = pod.report.pod.full_name();
        let labels = [("namespace", &*name.namespace), ("pod", &name.name)];
        let names = ["pod_cpu_usage_seconds_total", "pod_memory_working_set_bytes"];
        add_usage(&mut page, names, &labels, &pod.cgroup.usage);
        for container in &pod.containers {
            let labels = [("container", &*container.name), labels[0], labels[1]];
            let names = ["container_cpu_usage_seconds_total", "container_memory_working_set_bytes"];
            add_usage(&mut page, names, &labels, &container.cgroup.usage);
            page.add(Kind::Gauge, "container_start_time_seconds", &labels, container.started.as_second() as f64);
        }
    }
    page
}

/// `/metrics/cadvisor`
pub(super) async fn cadvisor(State(provider): State<Arc<StatsProvider>>) -> MetricsPage {
    let (stats, capacity) = (provider.read().await, provider.state.machine.current().capacity);
    let mut page = MetricsPage::at(stats.time);
    page.add(Kind::Gauge, "machine_cpu_cores", &[], capacity.cpus.0 as f64 / 1000.0);
    page.add(Kind::Gauge, "machine_memory_bytes", &[], capacity.memory.0 as f64);
    let labelled = |values| -> Vec<(&str, &str)> {
        let values: [&str; 6] = values;
        ["container", "id", "image", "name", "namespace", "pod"].into_iter().zip(values).collect()
    };
    let root = labelled(["", "/", "", "", "", ""]);
    add_cgroup_metrics(&mut page, &root, &stats.node);
    add_network_metrics(&mut page, &root, &stats.network);
    if let Some(all_pods) = &stats.all_pods {
        add_cgroup_metrics(&mut page, &labelled(["", &all_pods.id, "", "", "", ""]), &all_pods.usage);
    }
    let names: Vec<_> = stats.pods.iter().map(|pod| pod.report.pod.full_name()).collect();
    for (pod, name) in stats.pods.iter().zip(&names) {
        let labels = labelled(["", &pod.cgroup.id, "", "", &name.namespace, &name.name]);
        add_cgroup_metrics(&mut page, &labels, &pod.cgroup.usage);
        add_network_metrics(&mut page, &labels, &pod.network);
        for ContainerStats { name: container, id, image, started, cgroup } in &pod.containers {
            let labels = labelled([container, &cgroup.id, image, &id.0, &name.namespace, &name.name]);
            add_cgroup_metrics(&mut page, &labels, &cgroup.usage);
            page.add(Kind::Gauge, "container_start_time_seconds", &labels, started.as_second() as f64);
            page.add(Kind::Gauge, "container_last_seen", &labels, stats.time.as_second() as f64);
        }
    }
    page
}

fn add_cgroup_metrics(page: &mut MetricsPage, labels: &[(&str, &str)], usage: &Usage) {
    let total = [labels, &[("cpu", "total")]].concat();
    page.add(Kind::Counter, "container_cpu_usage_seconds_total", &total, usage.cpu.as_secs_f64());
    page.add(Kind::Counter, "container_cpu_user_seconds_total", labels, usage.cpu_user.as_secs_f64());
    page.add(Kind::Counter, "container_cpu_system_seconds_total", labels, usage.cpu_system.as_secs_f64());
    page.add(Kind::Counter, "container_oom_events_total", labels, usage.oom_kills as f64);
    if let Some(quota) = usage.quota {
        page.add(Kind::Gauge, "container_spec_cpu_quota", labels, quota.quota_micros as f64);
        page.add(Kind::Gauge, "container_spec_cpu_period", labels, quota.period_micros as f64);
        page.add(Kind::Counter, "container_cpu_cfs_periods_total", labels, usage.periods as f64);
        page.add(Kind::Counter, "container_cpu_cfs_throttled_periods_total", labels, usage.throttled_periods as f64);
        page.add(Kind::Counter, "container_cpu_cfs_throttled_seconds_total", labels, usage.throttled.as_secs_f64());
    }
    for (name, value) in [
        ("container_memory_usage_bytes", usage.memory.0),
        ("container_memory_working_set_bytes", usage.working_set.0),
        ("container_memory_rss", usage.anonymous.0),
        ("container_memory_cache", usage.cache.0),
        ("container_spec_memory_limit_bytes", usage.memory_limit.unwrap_or_default().0),
        ("container_threads", usage.processes),
    ] {
        page.add(Kind::Gauge, name, labels, value as f64);
    }
}

fn add_network_metrics(page: &mut MetricsPage, labels: &[(&str, &str)], interfaces: &[InterfaceStats]) {
    for InterfaceStats { name, received, sent } in interfaces {
        let labels = [labels, &[("interface", name)]].concat();
        for (direction, &Traffic { bytes, packets, errors, dropped }) in [("receive", received), ("transmit", sent)] {
            for (unit, value) in
                [("bytes", bytes), ("packets", packets), ("errors", errors), ("packets_dropped", dropped)]
            {
                page.add(Kind::Counter, &format!("container_network_{direction}_{unit}_total"), &labels, value as f64);
            }
        }
    }
}
