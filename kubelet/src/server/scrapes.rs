//! The four pages for Prometheus, under upstream's metric names.

use std::fs;
use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use mesolet_pod::PodExt;
use nix::unistd::{SysconfVar, sysconf};

use super::stats::{Interface, Meter, Traffic, ticks_to_time};
use crate::cgroups::Usage;
use crate::metrics::{Kind, Page};
use crate::sync::WatchExt;
use crate::{Stage, logs};

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], self.to_string()).into_response()
    }
}

/// `/metrics`
pub(super) async fn kubelet(State(meter): State<Arc<Meter>>) -> Page {
    let (state, mut page) = (&meter.state, Page::default());
    state.metrics.write("kubelet_", &mut page);
    let reports = state.reports.all();
    let mut gauge = |name, labels: &[(&str, &str)], value: usize| page.add(Kind::Gauge, name, labels, value as f64);
    gauge("kubelet_node_name", &[("node", &state.node.name)], 1);
    let states = || reports.iter().flat_map(|report| report.container_statuses()).filter_map(|it| it.state.as_ref());
    gauge(
        "kubelet_running_containers",
        &[("container_state", "running")],
        states().filter(|it| it.running.is_some()).count(),
    );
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
    process(&mut page);
    page
}

fn process(page: &mut Page) {
    let stat = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // Numbered as in proc(5), whose second field is the name in brackets.
    let fields: Vec<&str> = stat.rsplit(") ").next().unwrap_or_default().split(' ').collect();
    let field = |number: usize| fields.get(number - 3).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
    let page_size = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096);
    page.add(Kind::Counter, "process_cpu_seconds_total", &[], ticks_to_time(field(14) + field(15)).as_secs_f64());
    page.add(Kind::Gauge, "process_virtual_memory_bytes", &[], field(23) as f64);
    page.add(Kind::Gauge, "process_resident_memory_bytes", &[], field(24) as f64 * page_size as f64);
    page.add(Kind::Gauge, "process_open_fds", &[], fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as f64);
}

/// `/metrics/probes`
pub(super) async fn probes(State(meter): State<Arc<Meter>>) -> Page {
    let mut page = Page::default();
    meter.state.metrics.write("prober_", &mut page);
    page
}

/// `/metrics/resource`, which metrics-server reads. It takes only samples that have a time.
pub(super) async fn resource(State(meter): State<Arc<Meter>>) -> Page {
    let figures = meter.read().await;
    let mut page = Page::at(figures.time);
    let both = |page: &mut Page, [cpu, memory]: [&'static str; 2], labels: &[(&str, &str)], usage: &Usage| {
        page.add(Kind::Counter, cpu, labels, usage.cpu.as_secs_f64());
        page.add(Kind::Gauge, memory, labels, usage.working_set.0 as f64);
    };
    both(&mut page, ["node_cpu_usage_seconds_total", "node_memory_working_set_bytes"], &[], &figures.node);
    for pod in &figures.pods {
        let name = pod.report.pod.full_name();
        let labels = [("namespace", &*name.namespace), ("pod", &name.name)];
        both(&mut page, ["pod_cpu_usage_seconds_total", "pod_memory_working_set_bytes"], &labels, &pod.own.usage);
        for container in &pod.containers {
            let labels = [("container", &*container.name), labels[0], labels[1]];
            let names = ["container_cpu_usage_seconds_total", "container_memory_working_set_bytes"];
            both(&mut page, names, &labels, &container.own.usage);
            page.add(Kind::Gauge, "container_start_time_seconds", &labels, container.started.as_second() as f64);
        }
    }
    page
}

/// `/metrics/cadvisor`
pub(super) async fn cadvisor(State(meter): State<Arc<Meter>>) -> Page {
    let (figures, capacity) = (meter.read().await, meter.state.machine.current().capacity);
    let mut page = Page::at(figures.time);
    page.add(Kind::Gauge, "machine_cpu_cores", &[], capacity.cpus.0 as f64 / 1000.0);
    page.add(Kind::Gauge, "machine_memory_bytes", &[], capacity.memory.0 as f64);
    let labelled = |values| -> Vec<(&str, &str)> {
        let values: [&str; 6] = values;
        ["container", "id", "image", "name", "namespace", "pod"].into_iter().zip(values).collect()
    };
    let root = labelled(["", "/", "", "", "", ""]);
    cgroup(&mut page, &root, &figures.node);
    network(&mut page, &root, &figures.network);
    if let Some(tree) = &figures.all_pods {
        cgroup(&mut page, &labelled(["", &tree.cgroup, "", "", "", ""]), &tree.usage);
    }
    let names: Vec<_> = figures.pods.iter().map(|pod| pod.report.pod.full_name()).collect();
    for (pod, name) in figures.pods.iter().zip(&names) {
        let labels = labelled(["", &pod.own.cgroup, "", "", &name.namespace, &name.name]);
        cgroup(&mut page, &labels, &pod.own.usage);
        network(&mut page, &labels, &pod.network);
        for it in &pod.containers {
            let labels = labelled([&it.name, &it.own.cgroup, &it.image, &it.id.0, &name.namespace, &name.name]);
            cgroup(&mut page, &labels, &it.own.usage);
            page.add(Kind::Gauge, "container_start_time_seconds", &labels, it.started.as_second() as f64);
            page.add(Kind::Gauge, "container_last_seen", &labels, figures.time.as_second() as f64);
        }
    }
    page
}

fn cgroup(page: &mut Page, labels: &[(&str, &str)], usage: &Usage) {
    page.add(
        Kind::Counter,
        "container_cpu_usage_seconds_total",
        &[labels, &[("cpu", "total")]].concat(),
        usage.cpu.as_secs_f64(),
    );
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

fn network(page: &mut Page, labels: &[(&str, &str)], interfaces: &[Interface]) {
    for Interface { name, received, sent } in interfaces {
        let labels = [labels, &[("interface", name)]].concat();
        for (direction, &Traffic { bytes, packets, errors, dropped }) in [("receive", received), ("transmit", sent)] {
            for (what, value) in
                [("bytes", bytes), ("packets", packets), ("errors", errors), ("packets_dropped", dropped)]
            {
                page.add(Kind::Counter, &format!("container_network_{direction}_{what}_total"), &labels, value as f64);
            }
        }
    }
}
