//! What `/metrics` shows.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::core::{Counts, Notice};
use crate::driver::Trouble;

type By<M> = Family<[(&'static str, &'static str); 1], M>;

pub(super) struct Metrics {
    /// Also keeps two scrapes from mixing their gauges.
    registry: Mutex<Registry>,
    leader: Gauge,
    subscribed: Gauge,
    agents: Gauge,
    executors: Gauge,
    pending: Gauge,
    held_offers: Gauge,
    tasks: By<Gauge>,
    subscriptions: Counter,
    launches: Counter,
    false_starts: Counter,
    ended: By<Counter>,
    errors: By<Counter>,
    step: Histogram,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub(super) fn new() -> Self {
        let mut registry = Registry::with_prefix("mesolet_scheduler");
        let step = Histogram::new(exponential_buckets(0.0001, 4.0, 9));
        registry.register("step_duration_seconds", "Time spent deciding, for each batch of news", step.clone());
        let all = &mut registry;
        Self {
            leader: add(all, "leader", "1 if this scheduler leads"),
            subscribed: add(all, "subscribed", "1 if it is subscribed to a Mesos master"),
            agents: add(all, "agents", "Agents that it knows"),
            executors: add(all, "executors", "Agents that run its executor"),
            pending: add(all, "pending_pods", "Pods that have no task"),
            held_offers: add(all, "held_offers", "Offers that it has not yet answered"),
            tasks: add(all, "tasks", "Live tasks, by state"),
            subscriptions: add(all, "subscriptions", "Times that it has subscribed"),
            launches: add(all, "launches", "Tasks launched"),
            false_starts: add(all, "false_starts", "Tasks that ended before their pod began"),
            ended: add(all, "ended_tasks", "Tasks that ended with their pod, by state"),
            errors: add(all, "mesos_errors", "Failures in talking to the master, by kind"),
            step,
            registry: Mutex::new(registry),
        }
    }

    pub(super) fn notice(&self, notice: &Notice) {
        match notice {
            Notice::Subscribed(_) => self.subscriptions.inc(),
            Notice::Launched(..) => self.launches.inc(),
            Notice::FalseStart { .. } => self.false_starts.inc(),
            Notice::Ended(_, ending) if ending.task.is_some() => {
                self.ended.get_or_create(&[("state", ending.state.as_str_name())]).inc()
            }
            _ => return,
        };
    }

    pub(super) fn trouble(&self, trouble: &Trouble) {
        let kind = match trouble {
            Trouble::Disconnected(_) => "disconnected",
            Trouble::Rejected(..) => "rejected",
            Trouble::Unsurveyed(_) => "operator_api",
            Trouble::Fatal(_) => return,
        };
        self.errors.get_or_create(&[("kind", kind)]).inc();
    }

    pub(super) fn stepped(&self, took: Duration) {
        self.step.observe(took.as_secs_f64());
    }

    /// A scheduler that stands by has no counts.
    pub(super) fn encode(&self, counts: Option<Counts>) -> String {
        let registry = self.registry.lock().unwrap_or_else(PoisonError::into_inner);
        self.leader.set(counts.is_some().into());
        let Counts { subscribed, agents, executors, pending, held_offers, tasks } = counts.unwrap_or_default();
        self.subscribed.set(subscribed.into());
        for (gauge, count) in [
            (&self.agents, agents),
            (&self.executors, executors),
            (&self.pending, pending),
            (&self.held_offers, held_offers),
        ] {
            gauge.set(count as i64);
        }
        self.tasks.clear();
        for (state, count) in tasks {
            self.tasks.get_or_create(&[("state", state)]).set(count as i64);
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}
