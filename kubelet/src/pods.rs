//! The node's pods: a worker for each that a source names, and the removal of all others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::Pod;
use mesolet_daemon::crash;
use mesolet_pod::{Bundle, PodExt, PodUid, support};
use mesolet_podsource::{Change, Removal, Source};
use tokio::task::{self, JoinError, JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::cluster::versions;
use crate::host::Refusal;
use crate::leftovers::{self, Remains};
use crate::reclaim::{Eviction, Reclaimer};
use crate::worker::{self, HeadStart, Mailbox, Past, Tools, set_aside};
use crate::{Report, Stage, admission, spec};

pub(crate) struct Pods {
    tools: Arc<Tools>,
    reclaimer: Arc<Reclaimer>,
    pods: BTreeMap<PodUid, Entry>,
    /// Pods that await admission, first come first.
    queue: Vec<PodUid>,
    /// Pods that are about to be bound to this node.
    expected: BTreeMap<PodUid, HeadStart>,
    /// What the node holds of pods that no source has named.
    unowned: BTreeMap<PodUid, Remains>,
    /// Unowned pods that are being removed.
    clearing: BTreeMap<PodUid, Remains>,
    /// Pods that came back while their UID was still being cleared. One that is removed meanwhile still gets its
    /// worker, since its source waits for the reports of its end.
    returning: BTreeMap<PodUid, (Source, Bundle, Option<Removal>)>,
    /// Pods that are gone from here, but that their API server still lists.
    deleted: BTreeSet<PodUid>,
    tasks: JoinSet<()>,
    owners: BTreeMap<task::Id, PodUid>,
    gate_open: bool,
    /// Cancelled when the gate is open and nothing unowned is left.
    pub(crate) tidy: CancellationToken,
    /// The longest grace period, once the kubelet is shutting down.
    closing: Option<Duration>,
}

struct Entry {
    source: Source,
    bundle: Bundle,
    mailbox: Arc<Mailbox>,
    /// Admitted, and not yet reclaimed.
    holds_resources: bool,
    stopping: bool,
    /// The shortest that was asked for.
    removal_grace: Option<Duration>,
    /// It was running before this kubelet started.
    adopted: bool,
}

impl Pods {
    pub(crate) fn new(tools: Arc<Tools>, reclaimer: Arc<Reclaimer>, unowned: BTreeMap<PodUid, Remains>) -> Self {
        Self {
            tools,
            reclaimer,
            pods: BTreeMap::new(),
            queue: Vec::new(),
            expected: BTreeMap::new(),
            unowned,
            clearing: BTreeMap::new(),
            returning: BTreeMap::new(),
            deleted: BTreeSet::new(),
            tasks: JoinSet::new(),
            owners: BTreeMap::new(),
            gate_open: false,
            tidy: CancellationToken::new(),
            closing: None,
        }
    }

    pub(crate) fn apply(&mut self, change: Change) {
        match change {
            Change::Upsert(source, bundle) if is_unbound(source, bundle.pod()) => self.expect(bundle),
            Change::Upsert(Source::ApiServer, bundle) => self.follow(bundle),
            Change::Upsert(source, bundle) => self.upsert(source, bundle),
            Change::Remove(uid, removal) => {
                self.deleted.remove(&uid);
                self.remove(&uid, removal);
            }
            Change::Conflict(conflict) => {
                tracing::error!("{conflict}");
                let events = self.tools.host.events.about_name(&conflict.uid, conflict.name.clone());
                events.warning("DuplicatePod", conflict.to_string());
            }
            Change::GateOpen => self.gate_open = true,
        }
    }

    pub(crate) fn evict(&self, eviction: Eviction) {
        if let Some(entry) = self.pods.get(&eviction.uid) {
            entry.mailbox.post(|mail| _ = mail.eviction.get_or_insert(eviction));
        }
    }

    pub(crate) fn close(&mut self, longest_grace: Duration) {
        self.closing = Some(longest_grace);
        self.returning.clear();
        Vec::from_iter(self.expected.keys().cloned()).iter().for_each(|uid| self.withdraw(uid));
        let graces: Vec<_> = self.pods.iter().map(|(uid, entry)| (uid.clone(), entry.pod().grace_period())).collect();
        for (uid, grace) in graces {
            let grace = self.pods.get(&uid).and_then(|entry| entry.removal_grace).unwrap_or(grace).min(longest_grace);
            self.remove(&uid, Removal { grace: Some(grace), reason: "the kubelet is shutting down".to_owned() });
        }
    }

    pub(crate) fn gate_is_open(&self) -> bool {
        self.gate_open
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closing.is_some() && self.tasks.is_empty()
    }

    /// Whether the report changes what others may have.
    pub(crate) fn heard(&mut self, report: &Report) -> bool {
        // A last report may be read after the UID has a new worker.
        let current = |entry: &&mut Entry| report.removal.is_none() || entry.removal_grace.is_some();
        let Some(entry) = self.pods.get_mut(&report.uid).filter(current) else { return false };
        entry.stopping |= report.stage > Stage::Running;
        report.stage >= Stage::Reclaimed && std::mem::take(&mut entry.holds_resources)
    }

    /// Checks what the workers believe against a fresh survey.
    pub(crate) fn compare(&mut self, mut found: BTreeMap<PodUid, Remains>) {
        for (uid, entry) in &self.pods {
            if found.remove(uid).unwrap_or_default().live != self.tools.exits.claimed(uid) {
                entry.mailbox.post(|mail| mail.doubt = true);
            }
        }
        found.retain(|uid, _| !self.clearing.contains_key(uid) && !self.expected.contains_key(uid));
        self.unowned = found;
    }

    /// Waits for a pod to be gone. Cancel-safe.
    pub(crate) async fn reap(&mut self) -> Result<(), JoinError> {
        let Some(ended) = self.tasks.join_next_with_id().await else { return std::future::pending().await };
        if let Some(uid) = self.owners.remove(&ended?.0) {
            self.pods.remove(&uid);
            self.clearing.remove(&uid);
            if let Some((source, bundle, removal)) = self.returning.remove(&uid) {
                self.apply(Change::Upsert(source, bundle));
                removal.into_iter().for_each(|removal| self.apply(Change::Remove(uid.clone(), removal)));
            }
        }
        Ok(())
    }

    /// Acts on all that has changed since it was last called.
    pub(crate) async fn settle(&mut self) {
        self.clear_unowned();
        if self.gate_open && self.clearing.is_empty() {
            self.tidy.cancel();
        }
        let (mut verdicts, mut names_awaited) = (Vec::new(), BTreeSet::new());
        for uid in std::mem::take(&mut self.queue) {
            let Some(entry) = self.pods.get(&uid).filter(|entry| entry.removal_grace.is_none()) else { continue };
            let name = entry.pod().full_name();
            let verdict = crash::sync_scope(uid.as_str(), || self.judge(entry.source, &entry.bundle, entry.adopted));
            let Some(verdict) = verdict.filter(|_| !names_awaited.contains(&name)) else {
                names_awaited.insert(name);
                self.queue.push(uid);
                continue;
            };
            if let Some(entry) = self.pods.get_mut(&uid) {
                entry.holds_resources = verdict.is_ok();
                verdicts.push((entry.mailbox.clone(), verdict));
            }
        }
        let (host, holders) = (&self.tools.host, self.holders(|_| true));
        if let Err(error) = self.tools.tree.resize(&host.machine(), &holders, &host.settings().cgroups).await {
            tracing::warn!("could not set the limits of the pods' cgroup tree: {error}");
        }
        for (mailbox, verdict) in verdicts {
            mailbox.post(|mail| mail.admission = Some(verdict));
        }
    }

    pub(crate) async fn abandon(&mut self) {
        self.expected.clear();
        self.tasks.shutdown().await;
    }

    /// Takes a pod that an executor has a task for, and that has no node yet. Only its sandbox is begun, and only if
    /// nothing stands in the way.
    fn expect(&mut self, bundle: Bundle) {
        let uid = bundle.uid().clone();
        let is_known = self.pods.contains_key(&uid)
            || self.expected.contains_key(&uid)
            || self.unowned.contains_key(&uid)
            || self.clearing.contains_key(&uid);
        let is_open = self.gate_open && self.closing.is_none();
        if is_open
            && !is_known
            && self.tools.host.crashes.count(&uid) == 0
            && HeadStart::suits(bundle.pod())
            && crash::sync_scope(uid.as_str(), || self.judge(Source::ApiServer, &bundle, false)) == Some(Ok(()))
        {
            self.expected.insert(uid, HeadStart::begin(self.tools.clone(), bundle));
        }
    }

    fn withdraw(&mut self, uid: &PodUid) {
        if let Some(head_start) = self.expected.remove(uid) {
            self.clear(uid.clone(), Remains::default(), head_start.call_off());
        }
    }

    /// Takes a version of a pod from an API server.
    fn follow(&mut self, bundle: Bundle) {
        let (uid, deletion) = (bundle.uid().clone(), versions::deletion(bundle.pod()));
        let before = self.pods.get(&uid).map(Entry::pod);
        if before.is_none() && self.deleted.contains(&uid) {
            return;
        }
        let held = versions::without_resize(before, &bundle);
        let resize_asked = Some(held.is_some());
        self.upsert(Source::ApiServer, held.unwrap_or(bundle));
        if let Some(entry) = self.pods.get(&uid) {
            entry.mailbox.post(|mail| mail.resize_asked = resize_asked);
            if let Some(removal) = deletion {
                self.remove(&uid, removal);
                self.deleted.insert(uid);
            }
        }
    }

    fn upsert(&mut self, source: Source, bundle: Bundle) {
        let uid = bundle.uid().clone();
        if self.expected.get(&uid).is_some_and(|head_start| !head_start.is_for(bundle.pod())) {
            self.withdraw(&uid);
        }
        match self.pods.get_mut(&uid) {
            // An API server never uses a UID again, so this is the pod that is stopping.
            Some(entry) if entry.removal_grace.is_none() || source == Source::ApiServer => {
                entry.bundle = bundle.clone();
                entry.mailbox.post(|mail| mail.bundle = Some(bundle));
            }
            _ if self.closing.is_some() => {}
            None if !self.clearing.contains_key(&uid) => {
                let (mailbox, remains) = (Arc::<Mailbox>::default(), self.unowned.remove(&uid));
                let past = match (self.expected.remove(&uid), &remains) {
                    (Some(head_start), _) => Past::HeadStart(Box::new(head_start)),
                    (None, Some(_)) => Past::Remains,
                    (None, None) => Past::Nothing,
                };
                let (tools, why_aside) = (self.tools.clone(), self.tools.host.crashes.reason(&uid));
                let work = match why_aside.clone() {
                    Some(why) => set_aside::run(tools, source, bundle.clone(), mailbox.clone(), why).boxed(),
                    None => worker::run(tools, source, bundle.clone(), mailbox.clone(), past).boxed(),
                };
                let work = work.instrument(tracing::error_span!("pod", pod = %bundle.pod().full_name()));
                self.owners.insert(self.tasks.spawn(crash::scope(uid.as_str(), work)).id(), uid.clone());
                let adopted = remains.is_some_and(|remains| remains.name.is_some());
                let (holds_resources, stopping) = (false, false);
                let entry = Entry { source, bundle, mailbox, holds_resources, stopping, removal_grace: None, adopted };
                self.pods.insert(uid.clone(), entry);
                if why_aside.is_none() {
                    // Pods that already run have first claim on what they use.
                    self.queue.insert(if adopted { 0 } else { self.queue.len() }, uid);
                }
            }
            _ => _ = self.returning.insert(uid, (source, bundle, None)),
        }
    }

    fn remove(&mut self, uid: &PodUid, removal: Removal) {
        self.withdraw(uid);
        if let Some((.., asked)) = self.returning.get_mut(uid) {
            *asked = Some(removal.clone());
        }
        let Some(entry) = self.pods.get_mut(uid) else { return };
        let grace = removal.grace.unwrap_or(entry.pod().grace_period());
        if entry.removal_grace.is_none() {
            tracing::info!(pod = %entry.pod().full_name(), "removing the pod: {}", removal.reason);
        }
        entry.stopping = true;
        entry.removal_grace = Some(entry.removal_grace.map_or(grace, |earlier| earlier.min(grace)));
        entry.mailbox.post(|mail| mail.removal = Some(Removal { grace: entry.removal_grace, ..removal }));
    }

    /// Until the gate opens, only what a new pod of the same name replaces is known to be unwanted.
    fn clear_unowned(&mut self) {
        let replaced = |remains: &Remains| self.pods.values().any(|pod| Some(pod.pod().full_name()) == remains.name);
        let all = self.gate_open || self.closing.is_some();
        let unwanted: Vec<_> = self.unowned.extract_if(.., |_, remains| all || replaced(remains)).collect();
        unwanted.into_iter().for_each(|(uid, remains)| self.clear(uid, remains, async {}));
    }

    fn clear(&mut self, uid: PodUid, remains: Remains, first: impl Future<Output = ()> + Send + 'static) {
        let (tools, pod, longest_grace) = (self.tools.clone(), uid.clone(), self.closing.unwrap_or(Duration::MAX));
        let removal = async move {
            first.await;
            leftovers::remove_pod_with_retries(&tools, &pod, longest_grace).await;
        };
        self.owners.insert(self.tasks.spawn(crash::scope(uid.as_str(), removal)).id(), uid.clone());
        self.clearing.insert(uid, remains);
    }

    fn holders(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<&Pod> {
        self.pods.values().filter(|entry| entry.holds_resources && wanted(entry)).map(Entry::pod).collect()
    }

    /// `None` if the pod must wait for one that is on its way out.
    fn judge(&self, source: Source, bundle: &Bundle, adopted: bool) -> Option<Result<(), Refusal>> {
        let (pod, host) = (bundle.pod().as_ref(), &self.tools.host);
        let settings = host.settings();
        let review = if source == Source::ApiServer { support::review_admitted(pod) } else { support::review(pod) };
        if !review.refusals.is_empty() {
            let causes: Vec<_> = review.refusals.iter().map(ToString::to_string).collect();
            return Some(Err(Refusal::new("UnsupportedField", causes.join("; "))));
        }
        // An executor's upgrade restarts its kubelet with new settings, and those are for later pods.
        if adopted && !host.node.framework.is_empty() {
            return Some(Ok(()));
        }
        let allowed = spec::admit(pod, source, &settings.admission);
        if allowed.is_err() || adopted || source == Source::ApiServer && versions::has_ended(pod) {
            return Some(allowed);
        }
        if let Err(refusal) = admission::is_small_enough(pod) {
            return Some(Err(refusal));
        }
        if !matches!(source, Source::Mesos | Source::ApiServer)
            && let Err(refusal) = admission::selects(pod, &host.node.name)
        {
            return Some(Err(refusal));
        }
        let name = pod.full_name();
        if self.holders(|other| other.stopping).iter().any(|other| other.full_name() == name)
            || self.clearing.values().any(|remains| !remains.live.is_empty())
        {
            return None;
        }
        let fits = |others: Vec<&Pod>| admission::fits(pod, &others, &host.machine(), &settings);
        match fits(self.holders(|_| true)) {
            Ok(()) => {
                // An expected pod is judged again once it is bound.
                if !is_unbound(source, pod) {
                    let events = host.events.about(bundle.uid(), pod);
                    review.warnings.iter().for_each(|warning| events.warning("IgnoredField", warning.to_string()));
                }
                Some(self.reclaimer.admit(pod))
            }
            Err(_) => fits(self.holders(|other| !other.stopping)).err().map(Err),
        }
    }
}

impl Entry {
    fn pod(&self) -> &Pod {
        self.bundle.pod()
    }
}

fn is_unbound(source: Source, pod: &Pod) -> bool {
    source == Source::ApiServer && pod.pod_spec().node_name.is_none()
}
