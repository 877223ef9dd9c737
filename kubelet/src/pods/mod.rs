//! The kubelet's main loop. It gives each pod that a source names a worker, and removes all other pods.
//!
//! `table` makes the decisions, those on resizes with the help of `resize`. This module feeds it events and performs its actions.

mod resize;
mod table;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::OptionFuture;
use futures::stream::{FuturesUnordered, StreamExt};
use mesolet_daemon::{crash, heap};
use mesolet_pod::{PodExt, PodUid};
use mesolet_podsource::{PodChange, Source, SourceMerger, Update};
use mesolet_runtime::Event;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use self::table::{Action, PodTable};
use crate::admission::Admitter;
use crate::cleanup::{self, FoundPods};
use crate::eviction::Eviction;
use crate::metrics::families::ORPHANED_PODS;
use crate::sync::WatchExt;
use crate::worker::{self, ActionContext, Dependencies, EarlySandbox, Mailbox, Message, quarantine};
use crate::{Error, Grants, labels};

/// A runtime's listing lags behind its events, so an exit just before the event stream connects is in neither the
/// stream nor the first listing. The next listing comes this soon, and the interval doubles up to `--sync-frequency`.
const FIRST_RELIST_INTERVAL: Duration = Duration::from_millis(500);
const RELIST_RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub(crate) enum Mode {
    Run,
    /// Remove every pod, with at most this grace period, and then return.
    ShutDown(Duration),
    /// Return at once, and leave the pods running.
    Detach,
}

pub(crate) struct Inputs {
    pub(crate) updates: mpsc::Receiver<(Source, Update)>,
    pub(crate) evictions: mpsc::Receiver<Eviction>,
    /// Dropping the sender means [`Mode::Detach`].
    pub(crate) mode: watch::Receiver<Mode>,
    pub(crate) grants: watch::Receiver<Grants>,
}

pub(crate) struct PodLoop {
    table: PodTable,
    merger: SourceMerger,
    pub(crate) deps: Arc<Dependencies>,
    /// Workers and removals. Each returns the UID of its pod.
    tasks: JoinSet<PodUid>,
    mailboxes: BTreeMap<PodUid, Arc<Mailbox>>,
    early_sandboxes: BTreeMap<PodUid, EarlySandbox>,
    /// A one-way signal: cancelled once every source has sent its first snapshot.
    pub(crate) sources_ready: CancellationToken,
    /// A one-way signal: cancelled once the orphans are gone too.
    pub(crate) orphans_removed: CancellationToken,
    /// The pods that were running at the start, and that no worker has reported on yet.
    unadopted: BTreeSet<PodUid>,
}

impl PodLoop {
    /// Finds the pods that are already on the node. They are adopted as their `sources` name them.
    pub(crate) async fn new(deps: Arc<Dependencies>, admitter: Admitter, sources: Vec<Source>) -> Result<Self, Error> {
        let found = cleanup::find_pods(&deps.node, deps.runtime.as_ref(), deps.cgroups.as_ref()).await?;
        let mut merger = SourceMerger::new(sources);
        for (name, source) in found.values().filter_map(|pod| pod.name.clone().zip(pod.source)) {
            merger.reserve(name, source);
        }
        let allocated = |uid: &PodUid| Some((uid.clone(), worker::allocated_resources(&deps.node, uid)?));
        let allocations = found.keys().filter_map(allocated).collect();
        let unadopted = found.iter().filter(|(_, pod)| !pod.running.is_empty()).map(|(uid, _)| uid.clone()).collect();
        let mut table = PodTable::new(found, admitter, deps.crashes.clone());
        table.restore_allocations(allocations);
        let (tasks, mailboxes, early_sandboxes, sources_ready, orphans_removed) = Default::default();
        Ok(Self { table, merger, deps, tasks, mailboxes, early_sandboxes, sources_ready, orphans_removed, unadopted })
    }

    /// Returns true once it has shut down, and false if it detached.
    pub(crate) async fn run(mut self, inputs: Inputs) -> Result<bool, Error> {
        let Inputs { mut updates, mut evictions, mut mode, mut grants } = inputs;
        let deps = self.deps.clone();
        let (mut settings, mut machine) = (deps.settings.clone(), deps.machine.clone());
        let mut reports = deps.reports.subscribe();
        let mut events = deps.runtime.events(&labels::node_selector(&deps.node));
        // Events report every exit, and periodic listings catch any that was missed. One listing runs at a time.
        let mut listings = FuturesUnordered::new();
        let mut relist_interval = settings.current().sync_period();
        let mut next_relist = Instant::now() + relist_interval;
        let mut idle = heap::IdleTimer::default();
        self.check_adoption();
        while !self.table.is_shut_down() {
            let idle_at = idle.deadline().map(Instant::from_std);
            tokio::select! {
                Some((source, update)) = updates.recv() => {
                    for change in self.merger.apply(source, update) {
                        self.handle_change(change);
                    }
                }
                report = reports.next() => {
                    let was_unadopted = self.unadopted.remove(&report.uid);
                    if !self.table.handle_report(&report) && !was_unadopted {
                        continue;
                    }
                }
                Some(exited) = self.tasks.join_next() => {
                    let uid = exited.map_err(|error| Error::WorkerCrashed(error.into()))?;
                    self.mailboxes.remove(&uid);
                    self.table.handle_task_exit(&uid);
                }
                Some(event) = events.next() => {
                    match event {
                        Event::Changed { id } => deps.router.deliver(id),
                        Event::Connected => (next_relist, relist_interval) = (Instant::now(), FIRST_RELIST_INTERVAL),
                    }
                    continue;
                }
                () = sleep_until(next_relist), if listings.is_empty() => {
                    let interval = relist_interval.min(deps.settings.current().sync_period());
                    (next_relist, relist_interval) = (Instant::now() + interval, interval * 2);
                    listings.push(async {
                        deps.cgroups.restore_oom_groups().await;
                        let listing = cleanup::find_pods(&deps.node, deps.runtime.as_ref(), deps.cgroups.as_ref());
                        deps.events.metrics.time_relist(listing).await
                    });
                }
                Some(found) = listings.next() => match found {
                    Ok(found) => self.handle_listing(found),
                    Err(error) => {
                        tracing::warn!("could not list the node's containers: {error}");
                        next_relist = next_relist.min(Instant::now() + RELIST_RETRY);
                    }
                },
                Some(eviction) = evictions.recv() => self.send(&eviction.uid.clone(), Message::Evict(eviction)),
                Ok(()) = settings.changed() => {}
                Ok(()) = machine.changed() => {}
                Some(()) = OptionFuture::from(deps.cluster.as_ref().map(|it| it.node_cache.read_ended())) => {}
                Ok(()) = grants.changed() => {}
                changed = mode.changed() => match changed.map_or(Mode::Detach, |()| *mode.borrow_and_update()) {
                    Mode::Run => {}
                    Mode::ShutDown(max_grace) => self.table.handle_shutdown(max_grace),
                    Mode::Detach => {
                        self.early_sandboxes.clear();
                        self.tasks.shutdown().await;
                        return Ok(false);
                    }
                },
                () = sleep_until(idle_at.unwrap_or(next_relist)), if idle_at.is_some() => {
                    if idle.poll_due(Instant::now().into_std()) {
                        heap::release();
                    }
                    continue;
                }
            }
            self.table.handle_grants(&grants.borrow_and_update());
            for action in self.table.poll_actions() {
                self.perform(action).await;
            }
            if self.table.orphans_are_removed() {
                self.orphans_removed.cancel();
            }
            self.check_adoption();
            idle.record_activity(Instant::now().into_std());
        }
        Ok(true)
    }

    /// Tells the firewall when it has every running pod that will stay.
    fn check_adoption(&mut self) {
        if self.sources_ready.is_cancelled() {
            self.unadopted.retain(|uid| self.mailboxes.contains_key(uid));
        }
        if let Some(gate) = self.deps.gate.as_ref().filter(|_| self.unadopted.is_empty()) {
            gate.set_complete();
        }
    }

    fn handle_change(&mut self, change: PodChange) {
        match change {
            PodChange::Upsert(source, bundle) => self.table.handle_upsert(source, bundle),
            PodChange::Remove(uid, removal) => self.table.handle_removal(&uid, removal),
            PodChange::NameConflict(conflict) => {
                tracing::error!("{conflict}");
                let events = self.deps.events.recorder(&conflict.uid, conflict.name.clone());
                events.warning("DuplicatePod", conflict.to_string());
            }
            PodChange::AllSourcesReady => {
                self.table.handle_sources_ready();
                self.sources_ready.cancel();
            }
        }
    }

    /// A worker that disagrees with the listing about what is running lists its own pod again.
    fn handle_listing(&mut self, mut found: FoundPods) {
        for (uid, mailbox) in &self.mailboxes {
            if found.remove(uid).unwrap_or_default().running != self.deps.router.watched_by(uid) {
                mailbox.send(Message::Relist);
            }
        }
        self.table.handle_listing(found);
    }

    async fn perform(&mut self, action: Action) {
        let deps = self.deps.clone();
        match action {
            Action::StartEarlySandbox(bundle) => {
                self.early_sandboxes.insert(bundle.uid().clone(), EarlySandbox::start(deps, bundle));
            }
            Action::StartWorker { source, bundle, recover, quarantine } => {
                let (uid, span) = (bundle.uid().clone(), tracing::error_span!("pod", pod = %bundle.pod().full_name()));
                let mailbox = self.mailboxes.entry(uid.clone()).or_default().clone();
                let early = self.early_sandboxes.remove(&uid);
                let worker = Box::pin(async move {
                    match quarantine {
                        Some(message) => quarantine::run(&deps, source, bundle, &mailbox, &message).await,
                        None => worker::run(ActionContext::new(deps, source, bundle), mailbox, recover, early).await,
                    }
                });
                self.spawn(uid, worker.instrument(span));
            }
            Action::Send(uid, message) => self.send(&uid, message),
            Action::RemovePod { uid, max_grace } => {
                let early_sandbox = self.early_sandboxes.remove(&uid);
                if early_sandbox.is_none() {
                    deps.events.metrics.increment(&ORPHANED_PODS, &[]);
                }
                self.spawn(uid.clone(), async move {
                    if let Some(sandbox) = early_sandbox {
                        sandbox.cancel().await;
                    }
                    deps.remove_pod(&uid, max_grace).await;
                });
            }
            Action::SetSharedLimits(pods) => {
                let (machine, settings) = (deps.machine.current(), deps.settings.current());
                let pods: Vec<_> = pods.iter().map(Arc::as_ref).collect();
                if let Err(error) = deps.cgroups.set_shared_limits(&machine, &pods, &settings.cgroups).await {
                    tracing::warn!("could not set the limits of the pods' cgroup tree: {error}");
                }
            }
            Action::WarnOfIgnoredField { uid, name, message } => {
                deps.events.recorder(&uid, name).warning("IgnoredField", message);
            }
        }
    }

    fn send(&self, uid: &PodUid, message: Message) {
        if let Some(mailbox) = self.mailboxes.get(uid) {
            mailbox.send(message);
        }
    }

    fn spawn(&mut self, uid: PodUid, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(crash::scope(uid.clone().as_str(), task.map(|()| uid)));
    }
}
