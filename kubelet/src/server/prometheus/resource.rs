//! `/metrics/resource`, which metrics-server reads. It ignores usage that has no timestamp.

use axum::extract::State;
use mesolet_pod::PodExt;

use crate::cgroups::Usage;
use crate::metrics::{Family, Labels, MetricsPage, counter, gauge};
use crate::server::handler::{ServerState, SharedState};
use crate::server::stats;

/// CPU, memory and swap.
type UsageFamilies = [Family; 3];

const NODE: UsageFamilies = [
    counter("node_cpu_usage_seconds_total", "CPU time of the node."),
    gauge("node_memory_working_set_bytes", "The node's working set."),
    gauge("node_swap_usage_bytes", "Swap that the node uses."),
];
const POD: UsageFamilies = [
    counter("pod_cpu_usage_seconds_total", "CPU time of the pod."),
    gauge("pod_memory_working_set_bytes", "The pod's working set."),
    gauge("pod_swap_usage_bytes", "Swap that the pod uses."),
];
const CONTAINER: UsageFamilies = [
    counter("container_cpu_usage_seconds_total", "CPU time of the container."),
    gauge("container_memory_working_set_bytes", "The container's working set."),
    gauge("container_swap_usage_bytes", "Swap that the container uses."),
];
const SWAP_LIMIT: Family = gauge("container_swap_limit_bytes", "Swap that the container may use, if it has a limit.");
const START_TIME: Family = gauge("container_start_time_seconds", "When the container started, in Unix time.");
const SCRAPE_ERROR: Family = gauge("resource_scrape_error", "1 if the pods' cgroups could not be read.");

pub(crate) async fn resource(State(state): SharedState) -> MetricsPage {
    stats::blocking(move || page(&state)).await
}

fn page(state: &ServerState) -> MetricsPage {
    let (mut page, stats) = (MetricsPage::default(), stats::read_blocking(state));
    let add_usage =
        |page: &mut MetricsPage, [cpu, memory, swap]: &UsageFamilies, labels: &Labels<'_>, usage: &Usage| {
            page.add_at(stats.time, cpu, labels, usage.cpu.as_secs_f64());
            page.add_at(stats.time, memory, labels, usage.working_set.0 as f64);
            page.add_at(stats.time, swap, labels, usage.swap.0 as f64);
        };
    add_usage(&mut page, &NODE, &[], &stats.node);
    for pod in &stats.pods {
        let name = pod.report.pod.full_name();
        let labels = [("namespace", &*name.namespace), ("pod", &name.name)];
        add_usage(&mut page, &POD, &labels, &pod.cgroup.usage);
        for container in &pod.containers {
            let labels = [("container", &*container.name), labels[0], labels[1]];
            add_usage(&mut page, &CONTAINER, &labels, &container.cgroup.usage);
            let swap_limit = state.cgroups.by_id(&container.cgroup.id).swap_allowance();
            page.add_at(stats.time, &SWAP_LIMIT, &labels, swap_limit as f64);
            page.add(&START_TIME, &labels, container.started.as_second() as f64);
        }
    }
    page.add(&SCRAPE_ERROR, &[], stats.all_pods.is_none().into());
    page
}
