//! Stands in for the pod loop and its tasks. It fails the test if an action of the table breaks a rule.
//!
//! A pod's name is the first letter of its UID. Pods with an upper-case letter come from an API server, and the others
//! from files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use mesolet_pod::{NamespacedName, PodBundle, PodUid};
use mesolet_podsource::{Removal, Source};
use serde_json::json;
use tokio::sync::watch;

use crate::admission::Admitter;
use crate::cleanup::{FoundPod, FoundPods};
use crate::plan::RuntimeId;
use crate::pod_error::Reason;
use crate::pods::table::{Action, PodTable};
use crate::worker::Message;
use crate::{MachineInfo, NodePolicy, PodReport, Stage, testing};

const MAX_PODS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Task {
    EarlySandbox,
    Worker,
    Removal,
}

pub(super) struct Worker {
    adopted: bool,
    pub(super) admission: Option<Result<(), Reason>>,
    pub(super) grace: Option<Duration>,
    pub(super) stage: Stage,
}

pub(super) struct Model {
    pub(super) table: PodTable,
    pub(super) tasks: BTreeMap<String, Task>,
    pub(super) workers: BTreeMap<String, Worker>,
    /// The pods that the cgroup limits include.
    in_limits: BTreeSet<String>,
    /// Whether the table knows that no source wants the orphans.
    may_remove_orphans: bool,
}

fn pod_uid(uid: &str) -> PodUid {
    PodUid::new(uid).unwrap()
}

fn name(uid: &str) -> NamespacedName {
    NamespacedName { namespace: "default".to_owned(), name: uid[..1].to_lowercase() }
}

pub(super) fn source(uid: &str) -> Source {
    if uid.starts_with(char::is_uppercase) { Source::ApiServer } else { Source::File }
}

fn bundle(uid: &str, bound: bool, deleted: bool) -> PodBundle {
    let deletion = deleted.then_some("2026-01-01T00:00:00Z");
    let metadata = json!({"namespace": "default", "name": name(uid).name, "uid": uid, "deletionTimestamp": deletion});
    let spec = json!({"nodeName": bound.then_some("node1"), "containers": [{"name": "main", "image": "i"}]});
    let pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    PodBundle::new(pod_uid(uid), pod, Default::default())
}

fn found(uids: &[&str]) -> FoundPods {
    let pod = |uid: &&str| {
        let running = [RuntimeId::Sandbox(mesolet_runtime::SandboxId(uid.to_string()))].into();
        (pod_uid(uid), FoundPod { name: Some(name(uid)), source: Some(source(uid)), running })
    };
    uids.iter().map(pod).collect()
}

impl Model {
    pub(super) fn with_orphans(uids: &[&str]) -> Self {
        let admitter = Admitter {
            node_name: "node1".to_owned(),
            policy: NodePolicy::default(),
            settings: watch::channel(Arc::new(testing::settings(&[("max-pods", &MAX_PODS.to_string())]))).1,
            machine: watch::channel(MachineInfo::default()).1,
            runtime: Arc::new(mesolet_runtime::fake::FakeRuntime::default()),
            check_pressure: Box::new(|_| Ok(())),
            node_cache: None,
        };
        let (tasks, workers, in_limits, may_remove_orphans) = Default::default();
        Self {
            table: PodTable::new(found(uids), admitter, Arc::default()),
            tasks,
            workers,
            in_limits,
            may_remove_orphans,
        }
    }

    /// An empty node whose sources have all sent their pods.
    pub(super) fn ready() -> Self {
        let mut model = Self::with_orphans(&[]);
        model.sources_ready();
        model
    }

    pub(super) fn task(&self, uid: &str) -> Option<Task> {
        self.tasks.get(uid).copied()
    }

    pub(super) fn admission(&self, uid: &str) -> Option<Result<(), Reason>> {
        self.workers[uid].admission
    }

    pub(super) fn grace(&self, uid: &str) -> Option<u64> {
        Some(self.workers.get(uid)?.grace?.as_secs())
    }

    pub(super) fn upsert(&mut self, uid: &str) {
        self.table.handle_upsert(source(uid), bundle(uid, true, false));
        self.poll();
    }

    /// Sends a pod that is not bound yet.
    pub(super) fn upsert_unbound(&mut self, uid: &str) {
        self.table.handle_upsert(Source::ApiServer, bundle(uid, false, false));
        self.poll();
    }

    pub(super) fn mark_deleted(&mut self, uid: &str) {
        self.table.handle_upsert(Source::ApiServer, bundle(uid, true, true));
        self.poll();
    }

    pub(super) fn remove(&mut self, uid: &str, grace: u64) {
        self.table
            .handle_removal(&pod_uid(uid), Removal { grace: Some(Duration::from_secs(grace)), ..Removal::default() });
        self.poll();
    }

    pub(super) fn sources_ready(&mut self) {
        self.may_remove_orphans = true;
        self.table.handle_sources_ready();
        self.poll();
    }

    pub(super) fn shut_down(&mut self, grace: u64) {
        self.may_remove_orphans = true;
        self.table.handle_shutdown(Duration::from_secs(grace));
        self.poll();
    }

    pub(super) fn list(&mut self, uids: &[&str]) {
        self.table.handle_listing(found(uids));
        self.poll();
    }

    pub(super) fn report(&mut self, uid: &str, stage: Stage) {
        let worker = self.workers.get_mut(uid).unwrap();
        worker.stage = worker.stage.max(stage);
        let removal = worker.grace.map(|_| Removal::default());
        if self.table.handle_report(&PodReport { removal, ..testing::report(uid, worker.stage) }) {
            self.poll();
        }
    }

    /// The pod's worker or removal returns. A worker's last report arrives only afterwards.
    pub(super) fn finish(&mut self, uid: &str) {
        self.tasks.remove(uid).unwrap();
        let had_worker = self.workers.remove(uid).is_some();
        self.table.handle_task_exit(&pod_uid(uid));
        self.poll();
        let last = PodReport { removal: Some(Removal::default()), ..testing::report(uid, Stage::Gone) };
        if had_worker && self.table.handle_report(&last) {
            self.poll();
        }
    }

    fn poll(&mut self) {
        for action in self.table.poll_actions() {
            self.perform(action);
        }
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::StartEarlySandbox(bundle) => {
                assert_eq!(self.tasks.insert(bundle.uid().to_string(), Task::EarlySandbox), None);
            }
            Action::StartWorker { bundle, recover, quarantine: None, .. } => {
                let uid = bundle.uid().to_string();
                self.start_task(&uid, Task::Worker);
                self.workers
                    .insert(uid, Worker { adopted: recover, admission: None, grace: None, stage: Stage::Running });
            }
            Action::RemovePod { uid, .. } => {
                let is_replaced = self.workers.keys().any(|other| name(other) == name(uid.as_str()));
                let was_deleted = source(uid.as_str()) == Source::ApiServer;
                assert!(self.may_remove_orphans || is_replaced || was_deleted, "{uid} may still be wanted");
                self.start_task(uid.as_str(), Task::Removal);
            }
            Action::SetSharedLimits(pods) => {
                self.in_limits = pods.iter().flat_map(|pod| pod.metadata.uid.clone()).collect()
            }
            Action::Send(uid, message) => self.deliver(uid.as_str(), message),
            Action::StartWorker { .. } | Action::WarnOfIgnoredField { .. } => unreachable!(),
        }
    }

    fn start_task(&mut self, uid: &str, task: Task) {
        let before = self.tasks.insert(uid.to_owned(), task);
        assert!(matches!(before, None | Some(Task::EarlySandbox)), "two tasks for {uid}");
    }

    fn deliver(&mut self, uid: &str, message: Message) {
        let holds_resources = |worker: &&Worker| worker.admission == Some(Ok(())) && worker.stage < Stage::Released;
        let holders = self.workers.values().filter(holds_resources).count();
        let worker = self.workers.get_mut(uid).expect("a message for a pod with no worker");
        match message {
            Message::Admission(result) => {
                assert!(result.is_err() || self.in_limits.contains(uid), "{uid} starts outside the shared limits");
                assert!(result.is_err() || worker.adopted || holders < MAX_PODS, "{uid} does not fit");
                assert_eq!(
                    worker.admission.replace(result.map_err(|error| error.reason)),
                    None,
                    "{uid} is decided twice"
                );
            }
            Message::Remove(Removal { grace, .. }) => {
                assert!(grace.is_some() && worker.grace.is_none_or(|earlier| grace <= Some(earlier)), "the grace grew");
                worker.grace = grace;
            }
            _ => {}
        }
    }
}
