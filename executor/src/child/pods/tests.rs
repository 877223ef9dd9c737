use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::SecretPolicy;
use serde_json::{Value, json};

use super::*;
use crate::tasks::{Action, Now, TaskTable, Timeouts};

const TASK: &str = "default.web.u.00000001.v1";

fn version(metadata: Value, phase: &str) -> PodBundle {
    let pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "i"}]}, "status": {"phase": phase}});
    PodBundle::new(PodUid::new("u").unwrap(), serde_json::from_value::<Pod>(pod).unwrap(), <_>::default())
}

fn bound_to(task: &str) -> Value {
    json!({"name": "web", "annotations": {annotations::TASK_ID: task}})
}

struct Node {
    pods: TaskPods,
    table: TaskTable,
}

impl Node {
    fn new(restarted: bool) -> Self {
        Self::with_checkpoint(Checkpoint::default(), restarted)
    }

    fn with_checkpoint(checkpoint: Checkpoint, restarted: bool) -> Self {
        let timeouts = Timeouts { disconnect: Duration::MAX, idle: None, shutdown: Duration::MAX };
        let volumes = Volumes { sandbox: "/".into(), link_dir: None };
        let mut pods = TaskPods::new("c".into(), volumes, checkpoint, BTreeMap::new(), |_| false, restarted);
        pods.updates.clear();
        Self { pods, table: TaskTable::new(timeouts, 0, Now::default(), None, BTreeMap::new()) }
    }

    fn launched() -> Self {
        let mut node = Self::new(false);
        node.launch(json!({"name": "web"}));
        assert_eq!(node.watch_update(Update::Snapshot(vec![])), ["snapshot of 0"]);
        node
    }

    fn launch(&mut self, metadata: Value) {
        let bundle = version(metadata, "Pending");
        let envelope = Envelope { bundle, settings: <_>::default(), output_to_sandbox: false, bound_by_api: true };
        let task =
            TaskInfo { task_id: TASK.into(), data: envelope.encode(SecretPolicy::Refuse).ok(), ..<_>::default() };
        let task_pod = self.pods.accept_task(&task, Some(Duration::MAX), &mut <_>::default());
        self.apply(Event::Launch(TASK.into(), task_pod.unwrap()));
    }

    fn apply(&mut self, event: Event) {
        for action in self.table.handle_event(Now::default(), event) {
            match action {
                Action::PreparePodSandbox(id) => self.pods.prepare_sandbox(&id),
                Action::StartPod(id) => self.pods.start(&id),
                Action::RemovePod(uid, removal) => self.pods.remove(uid, removal),
                Action::CloseOutput(id) => self.apply(Event::OutputClosed(id)),
                Action::ForgetPod(id) => self.pods.forget(&id),
                _ => {}
            }
        }
    }

    /// Returns the resulting updates for the kubelet.
    fn watch_update(&mut self, update: Update) -> Vec<String> {
        self.pods.handle_api_update(update, self.table.tasks()).into_iter().for_each(|event| self.apply(event));
        self.kubelet_updates()
    }

    fn kubelet_updates(&mut self) -> Vec<String> {
        let mut kubelet_updates: Vec<_> =
            self.pods.updates.drain(..).inspect(|(source, _)| assert_eq!(*source, Source::ApiServer)).collect();
        kubelet_updates.dedup();
        let describe = |(_, update)| match update {
            Update::Snapshot(all) => format!("snapshot of {}", all.len()),
            Update::Upsert(_) => "upsert".to_owned(),
            Update::Remove(_, removal) => format!("remove in {:?}", removal.grace.unwrap()),
        };
        kubelet_updates.into_iter().map(describe).collect()
    }
}

#[test]
fn only_a_bind_for_this_very_task_starts_the_pod_and_then_the_annotation_no_longer_matters() {
    let mut node = Node::launched();
    let bare = json!({"name": "web"});
    for metadata in [bare.clone(), bound_to("default.web.u.00000002.v1")] {
        assert_eq!(node.watch_update(Update::Upsert(version(metadata, "Pending"))), [""; 0]);
    }
    for metadata in [bound_to(TASK), bare] {
        assert_eq!(node.watch_update(Update::Upsert(version(metadata, "Pending"))), ["upsert"]);
    }
}

#[test]
fn a_running_pod_that_a_list_lacks_is_stopped_unless_it_is_soon_bound_again() {
    for (bound_again, kubelet_updates) in [(true, &[][..]), (false, &["remove in 2s"])] {
        let (mut node, bound) = (Node::launched(), || Update::Upsert(version(bound_to(TASK), "Pending")));
        node.watch_update(bound());
        assert_eq!(node.watch_update(Update::Snapshot(vec![])), [""; 0]);
        if bound_again {
            assert_eq!(node.watch_update(bound()), ["upsert"]);
        }
        for event in node.pods.stop_missing(Instant::now() + MISSING_POD_GRACE, node.table.tasks()) {
            node.apply(event);
        }
        assert_eq!(node.kubelet_updates(), kubelet_updates);
    }
}

#[test]
fn a_new_childs_first_list_stops_a_running_pod_no_sooner_than_a_later_one() {
    let mut node = Node::new(true);
    node.launch(json!({"name": "web"}));
    node.watch_update(Update::Upsert(version(bound_to(TASK), "Running")));
    assert_eq!(node.watch_update(Update::Snapshot(vec![])), ["snapshot of 1"]);
    assert!(node.pods.timeout().is_some());
}

#[test]
fn a_deletion_reaches_the_kubelet_once_and_later_versions_only_shorten_its_grace() {
    let mut node = Node::launched();
    let deleted = |grace| {
        let mut metadata = bound_to(TASK);
        (metadata["deletionTimestamp"], metadata["deletionGracePeriodSeconds"]) =
            ("2026-01-02T03:04:05Z".into(), json!(grace));
        Update::Upsert(version(metadata, "Running"))
    };
    assert_eq!(node.watch_update(deleted(90)), ["upsert", "remove in 90s"]);
    assert_eq!(node.watch_update(deleted(90)), [""; 0]);
    assert_eq!(node.watch_update(deleted(0)), ["remove in 1s"]);
}

#[test]
fn a_finished_pod_stays_until_it_is_deleted_but_none_runs_with_no_task() {
    let mut node = Node::launched();
    node.watch_update(Update::Upsert(version(bound_to(TASK), "Running")));
    let finished = mesolet_contract::StatusUpdate::new(mesolet_proto::v1::TaskState::TaskFinished, "");
    node.apply(Event::Report(PodUid::new("u").unwrap(), mesolet_kubelet::Stage::Released, finished));
    assert_eq!(node.watch_update(Update::Upsert(version(bound_to(TASK), "Succeeded"))), ["upsert"]);
    assert_eq!(node.watch_update(Update::Snapshot(vec![])), ["remove in 2s"]);

    for (restarted, phase, last) in [(true, "Succeeded", 1), (true, "Running", 0), (false, "Succeeded", 0)] {
        let kubelet_updates = Node::new(restarted).watch_update(Update::Snapshot(vec![version(bound_to(TASK), phase)]));
        assert_eq!(kubelet_updates.last().unwrap(), &format!("snapshot of {last}"));
    }
}

#[test]
fn a_valid_pod_goes_to_the_kubelet_before_its_bind_and_is_removed_if_its_task_ends() {
    let launched = |name| {
        let mut node = Node::new(false);
        node.watch_update(Update::Snapshot(vec![]));
        node.launch(json!({"name": name, "namespace": "default"}));
        node
    };
    assert_eq!(launched("../web").kubelet_updates(), [""; 0]);
    for (bound, removal) in [(false, "remove in 0ns"), (true, "remove in 7s")] {
        let mut node = launched("web");
        assert_eq!(node.kubelet_updates(), ["upsert"]);
        if bound {
            assert_eq!(node.watch_update(Update::Upsert(version(bound_to(TASK), "Pending"))), ["upsert"]);
        }
        node.apply(Event::Kill(TASK.into(), Some(Duration::from_secs(7))));
        assert_eq!(node.kubelet_updates(), [removal]);
    }
}

#[test]
fn a_new_child_keeps_a_finished_pod_whose_end_was_never_stored_and_does_not_run_it() {
    let root = tempfile::tempdir().unwrap();
    let checkpoint = Checkpoint::open(root.path()).unwrap().0;
    let mut first = Node::with_checkpoint(checkpoint.clone(), false);
    first.launch(json!({"name": "web"}));
    assert_eq!(first.watch_update(Update::Snapshot(vec![])), ["snapshot of 0"]);
    let running = || version(bound_to(TASK), "Running");
    first.watch_update(Update::Upsert(running()));
    first.pods.forget(&TASK.into());

    let mut next = Node::with_checkpoint(checkpoint.clone(), true).pods;
    next.handle_api_update(Update::Snapshot(vec![running()]), &BTreeMap::new());
    let Some((_, Update::Snapshot(kept))) = next.updates.pop_back() else { panic!("no snapshot") };
    assert_eq!(json!(kept[0].pod().status)["phase"], "Failed");
    next.handle_api_update(Update::Snapshot(vec![]), &BTreeMap::new());
    assert!(checkpoint.finished().is_empty() && !next.may_have_api_pods());
}
