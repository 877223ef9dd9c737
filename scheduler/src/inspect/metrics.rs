//! The scheduler's Prometheus metrics.

use std::sync::{Mutex, PoisonError};

use mesolet_proto::v1::TaskState::{self, TaskFailed, TaskFinished, TaskGone, TaskKilled};
use mesolet_proto::v1::TaskState::{TaskKilling, TaskRunning, TaskStaging, TaskStarting, TaskUnreachable};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::cluster::RecordCounts;
use crate::core::{Counts, Notice};
use crate::driver::DriverError;

type ByLabel<M> = Family<[(&'static str, &'static str); 1], M>;

/// Series for these labels are served even while they are 0.
const LIVE_STATES: [TaskState; 5] = [TaskStaging, TaskStarting, TaskRunning, TaskKilling, TaskUnreachable];
const TERMINAL_STATES: [TaskState; 4] = [TaskFinished, TaskFailed, TaskKilled, TaskGone];
const ERROR_KINDS: [&str; 3] = ["disconnected", "rejected", "operator_api"];

pub(super) struct Metrics {
    /// The lock also keeps two concurrent scrapes from mixing their gauges.
    registry: Mutex<Registry>,
    leader: Gauge,
    subscribed: Gauge,
    agents: Gauge,
    executors: Gauge,
    pending: Gauge,
    held_offers: Gauge,
    pod_records: Gauge,
    pending_pod_records: Gauge,
    tasks: ByLabel<Gauge>,
    subscriptions: Counter,
    pub(super) offers: Counter,
    launches: Counter,
    failed_launches: Counter,
    ended: ByLabel<Counter>,
    errors: ByLabel<Counter>,
    pub(super) step: Histogram,
    pub(super) pod_start: Histogram,
}

fn register<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub(super) fn new() -> Self {
        let mut registry = Registry::with_prefix("mesolet_scheduler");
        let step = Histogram::new(exponential_buckets(0.0001, 4.0, 9));
        registry.register("step_duration_seconds", "Time spent deciding, for each batch of events", step.clone());
        let pod_start = Histogram::new(exponential_buckets(0.25, 2.0, 12));
        registry.register("pod_start_duration_seconds", "Time from a pod's arrival until it runs", pod_start.clone());
        let all = &mut registry;
        let metrics = Self {
            leader: register(all, "leader", "1 if this scheduler leads"),
            subscribed: register(all, "subscribed", "1 if it is subscribed to a Mesos master"),
            agents: register(all, "agents", "Agents that it knows"),
            executors: register(all, "executors", "Agents that run its executor"),
            pending: register(all, "pending_pods", "Pods that have no task"),
            held_offers: register(all, "held_offers", "Offers that it has not yet answered"),
            pod_records: register(all, "pod_records", "Pod addresses that it has published to nodes"),
            pending_pod_records: register(all, "pending_pod_records", "Pod addresses whose record waits to be written"),
            tasks: register(all, "tasks", "Live tasks, by state"),
            subscriptions: register(all, "subscriptions", "Times that it has subscribed"),
            offers: register(all, "offers", "Offers received"),
            launches: register(all, "launches", "Tasks launched"),
            failed_launches: register(all, "false_starts", "Tasks that ended before their pod or kubelet began"),
            ended: register(all, "ended_tasks", "Tasks that ended with their pod, by state"),
            errors: register(all, "mesos_errors", "Failures in talking to the master, by kind"),
            step,
            pod_start,
            registry: Mutex::new(registry),
        };
        // Prometheus sees no increase in a series that begins at 1.
        TERMINAL_STATES.iter().for_each(|state| _ = metrics.ended.get_or_create(&[("state", state.as_str_name())]));
        ERROR_KINDS.iter().for_each(|kind| _ = metrics.errors.get_or_create(&[("kind", kind)]));
        metrics
    }

    pub(super) fn handle_notice(&self, notice: &Notice) {
        match notice {
            Notice::Subscribed(_) => self.subscriptions.inc(),
            Notice::Launched(..) => self.launches.inc(),
            Notice::LaunchFailed { .. } | Notice::StartEnded(_, Some(_)) => self.failed_launches.inc(),
            Notice::Ended(_, termination) if termination.task.is_some() => {
                self.ended.get_or_create(&[("state", termination.state.as_str_name())]).inc()
            }
            _ => return,
        };
    }

    pub(super) fn handle_error(&self, error: &DriverError) {
        let kind = match error {
            DriverError::Disconnected(_) => "disconnected",
            DriverError::Rejected { .. } => "rejected",
            DriverError::ListAgents(_) | DriverError::WatchAgents(_) => "operator_api",
            DriverError::Fatal(_) => return,
        };
        self.errors.get_or_create(&[("kind", kind)]).inc();
    }

    /// `counts` is `None` for a standby.
    pub(super) fn encode(&self, counts: Option<(Counts, RecordCounts)>) -> String {
        let registry = self.registry.lock().unwrap_or_else(PoisonError::into_inner);
        self.leader.set(counts.is_some().into());
        let (Counts { subscribed, agents, executors, pending, held_offers, tasks }, records) =
            counts.unwrap_or_default();
        self.pod_records.set(records.published as i64);
        self.pending_pod_records.set(records.pending as i64);
        self.subscribed.set(subscribed.into());
        self.agents.set(agents as i64);
        self.executors.set(executors as i64);
        self.pending.set(pending as i64);
        self.held_offers.set(held_offers as i64);
        self.tasks.clear();
        for (state, count) in LIVE_STATES.map(|state| (state.as_str_name(), 0)).into_iter().chain(tasks) {
            self.tasks.get_or_create(&[("state", state)]).set(count as i64);
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}
