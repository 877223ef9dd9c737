use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::Secrets;
use serde_json::{Value, json};

use super::*;
use crate::tasks::{Action, Now, Table, Timeouts};

const TASK: &str = "default.web.u.00000001.v1";

fn version(metadata: Value, phase: &str) -> Bundle {
    let pod = json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "image": "i"}]}, "status": {"phase": phase}});
    Bundle::new(PodUid::new("u").unwrap(), serde_json::from_value::<Pod>(pod).unwrap(), <_>::default())
}

fn bound_to(task: &str) -> Value {
    json!({"name": "web", "annotations": {annotations::TASK_ID: task}})
}

struct Node {
    pods: Pods,
    table: Table,
}

impl Node {
    fn new(restarted: bool) -> Self {
        let timeouts = Timeouts { disconnect: Duration::MAX, idle: None, shutdown: Duration::MAX };
        let mut pods = Pods::new("c".into(), Volumes::new("/".into(), None), BTreeMap::new(), |_| false, restarted);
        pods.updates.clear();
        Self { pods, table: Table::new(timeouts, 0, Now::default(), None, BTreeMap::new()) }
    }

    fn launched() -> Self {
        let mut node = Self::new(false);
        node.launch(json!({"name": "web"}));
        assert_eq!(node.hear(Update::Snapshot(vec![])), ["snapshot of 0"]);
        node
    }

    fn launch(&mut self, metadata: Value) {
        let bundle = version(metadata, "Pending");
        let envelope = Envelope { bundle, settings: <_>::default(), output_to_sandbox: false, bound_by_api: true };
        let task = TaskInfo { task_id: TASK.into(), data: envelope.encode(Secrets::Refuse).ok(), ..<_>::default() };
        let claim = self.pods.receive(&task, Some(Duration::MAX), &mut <_>::default(), &Checkpoint::none());
        self.apply(Event::Launch(TASK.into(), Ok(claim.unwrap())));
    }

    fn apply(&mut self, event: Event) {
        for action in self.table.apply(Now::default(), event) {
            match action {
                Action::ExpectPod(id) => self.pods.expect(&id),
                Action::StartPod(id) => self.pods.start(&id),
                Action::RemovePod(uid, removal) => self.pods.remove(uid, removal),
                Action::CloseOutput(id) => self.apply(Event::OutputClosed(id)),
                Action::Release(id) => self.pods.release(&id, &Checkpoint::none()),
                _ => {}
            }
        }
    }

    /// Returns what the kubelet is told.
    fn hear(&mut self, update: Update) -> Vec<String> {
        self.pods
            .follow(update, self.table.tasks(), &Checkpoint::none())
            .into_iter()
            .for_each(|event| self.apply(event));
        self.told()
    }

    fn told(&mut self) -> Vec<String> {
        let mut told: Vec<_> =
            self.pods.updates.drain(..).inspect(|(source, _)| assert_eq!(*source, Source::ApiServer)).collect();
        told.dedup();
        let word = |(_, update)| match update {
            Update::Snapshot(all) => format!("snapshot of {}", all.len()),
            Update::Upsert(_) => "upsert".to_owned(),
            Update::Remove(_, removal) => format!("remove in {:?}", removal.grace.unwrap()),
        };
        told.into_iter().map(word).collect()
    }
}

#[test]
fn only_a_bind_for_this_very_task_starts_the_pod_and_then_the_annotation_no_longer_matters() {
    let mut node = Node::launched();
    let bare = json!({"name": "web"});
    for metadata in [bare.clone(), bound_to("default.web.u.00000002.v1")] {
        assert_eq!(node.hear(Update::Upsert(version(metadata, "Pending"))), [""; 0]);
    }
    for metadata in [bound_to(TASK), bare] {
        assert_eq!(node.hear(Update::Upsert(version(metadata, "Pending"))), ["upsert"]);
    }
}

#[test]
fn a_running_pod_that_a_list_lacks_is_stopped_unless_it_is_soon_bound_again() {
    for (bound_again, told) in [(true, &[][..]), (false, &["remove in 2s"])] {
        let (mut node, bound) = (Node::launched(), || Update::Upsert(version(bound_to(TASK), "Pending")));
        node.hear(bound());
        assert_eq!(node.hear(Update::Snapshot(vec![])), [""; 0]);
        if bound_again {
            assert_eq!(node.hear(bound()), ["upsert"]);
        }
        for event in node.pods.stop_missing(Instant::now() + KEPT_WHILE_UNLISTED, node.table.tasks()) {
            node.apply(event);
        }
        assert_eq!(node.told(), told);
    }
}

#[test]
fn a_new_childs_first_list_stops_a_running_pod_no_sooner_than_a_later_one() {
    let mut node = Node::new(true);
    node.launch(json!({"name": "web"}));
    node.hear(Update::Upsert(version(bound_to(TASK), "Running")));
    assert_eq!(node.hear(Update::Snapshot(vec![])), ["snapshot of 1"]);
    assert!(node.pods.wait().is_some());
}

#[test]
fn a_deletion_reaches_the_kubelet_once_and_later_versions_can_only_hurry_it() {
    let mut node = Node::launched();
    let deleted = |grace| {
        let mut metadata = bound_to(TASK);
        (metadata["deletionTimestamp"], metadata["deletionGracePeriodSeconds"]) =
            ("2026-01-02T03:04:05Z".into(), json!(grace));
        Update::Upsert(version(metadata, "Running"))
    };
    assert_eq!(node.hear(deleted(90)), ["upsert", "remove in 90s"]);
    assert_eq!(node.hear(deleted(90)), [""; 0]);
    assert_eq!(node.hear(deleted(0)), ["remove in 1s"]);
}

#[test]
fn a_finished_pod_stays_until_it_is_deleted_but_none_runs_with_no_task() {
    let mut node = Node::launched();
    node.hear(Update::Upsert(version(bound_to(TASK), "Running")));
    let finished = mesolet_contract::Progress::new(mesolet_proto::v1::TaskState::TaskFinished, "");
    node.apply(Event::Report(PodUid::new("u").unwrap(), mesolet_kubelet::Stage::Reclaimed, finished));
    assert_eq!(node.hear(Update::Upsert(version(bound_to(TASK), "Succeeded"))), ["upsert"]);
    assert_eq!(node.hear(Update::Snapshot(vec![])), ["remove in 2s"]);

    for (restarted, phase, last) in [(true, "Succeeded", 1), (true, "Running", 0), (false, "Succeeded", 0)] {
        let told = Node::new(restarted).hear(Update::Snapshot(vec![version(bound_to(TASK), phase)]));
        assert_eq!(told.last().unwrap(), &format!("snapshot of {last}"));
    }
}

#[test]
fn a_valid_pod_is_expected_until_its_bind_or_the_end_of_its_task() {
    let launched = |name| {
        let mut node = Node::new(false);
        node.hear(Update::Snapshot(vec![]));
        node.launch(json!({"name": name, "namespace": "default"}));
        node
    };
    assert_eq!(launched("../web").told(), [""; 0]);
    for (bound, removal) in [(false, "remove in 0ns"), (true, "remove in 7s")] {
        let mut node = launched("web");
        assert_eq!(node.told(), ["upsert"]);
        if bound {
            assert_eq!(node.hear(Update::Upsert(version(bound_to(TASK), "Pending"))), ["upsert"]);
        }
        node.apply(Event::Kill(TASK.into(), Some(Duration::from_secs(7))));
        assert_eq!(node.told(), [removal]);
    }
}

#[test]
fn a_new_child_keeps_a_finished_pod_whose_end_was_never_stored_and_does_not_run_it() {
    let root = tempfile::tempdir().unwrap();
    let (checkpoint, mut first) = (Checkpoint::open(root.path()).unwrap().0, Node::launched());
    first.pods.recover_finished(&checkpoint);
    let running = || version(bound_to(TASK), "Running");
    first.hear(Update::Upsert(running()));
    first.pods.release(&TASK.into(), &checkpoint);

    let mut next = Node::new(true).pods;
    next.recover_finished(&checkpoint);
    next.follow(Update::Snapshot(vec![running()]), &BTreeMap::new(), &checkpoint);
    let Some((_, Update::Snapshot(kept))) = next.updates.pop_back() else { panic!("no snapshot") };
    assert_eq!(json!(kept[0].pod().status)["phase"], "Failed");
    next.follow(Update::Snapshot(vec![]), &BTreeMap::new(), &checkpoint);
    assert!(checkpoint.finished().is_empty() && !next.may_have_api_pods());
}
