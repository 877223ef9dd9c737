//! What others do to the API server behind the scheduler's back.

use k8s_openapi::api::core::v1::Node;
use mesolet_contract::annotations::TASK_ID;
use mesolet_kubeapi::Watched;
use mesolet_pod::PodUid;
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{AgentId, TaskState};
use serde_json::{Value, from_value, json};

use super::api::{Api, bound_task};
use super::mesos::Link;
use super::world::{Sabotage, World};
use crate::cluster::node_object::Seen;
use crate::core::tests::bundle;

const RANGE: &str = "10.244.7.0/24";

impl World {
    /// With one pod, which runs on `agent0`.
    fn with_a_pod(sabotage: Sabotage) -> (Self, PodUid) {
        Self::with_a_pod_of(sabotage, json!({}))
    }

    fn with_a_pod_of(sabotage: Sabotage, metadata: Value) -> (Self, PodUid) {
        let (mut world, uid) = (Self::new(1, sabotage, false), PodUid::new("pod").unwrap());
        let spec = json!({"nodeName": "agent0", "restartPolicy": "Never", "containers": [{"name": "c"}]});
        world.api.put_pod(&uid, (**bundle("pod", "pod", metadata, spec).pod()).clone());
        world.settle().unwrap();
        (world, uid)
    }

    /// Lets timers pass too, which [`Self::settle`] does only until all is well.
    fn rest(&mut self) {
        self.pass(100);
        self.settle().unwrap();
    }

    fn pass(&mut self, turns: u32) {
        for _ in 0..turns {
            self.now += std::time::Duration::from_millis(200);
            self.turn().unwrap();
        }
    }

    fn restore(&mut self, copy: Api, bump: u64) {
        self.api = Api { version: copy.version + bump, ..copy };
        self.api.pod_news = [Watched::Listed(self.api.pods.values().cloned().collect())].into();
        self.api.node_news = [Watched::Listed(self.api.nodes.values().map(Seen::of).collect())].into();
    }

    fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) {
        let mut node = self.api.nodes[name].clone();
        edit(&mut node);
        self.api.put_node(name, node);
        self.rest();
    }

    fn delete_node(&mut self, name: &str) {
        self.api.node_news.extend(self.api.nodes.remove(name).map(|node| Watched::Deleted(Seen::of(&node))));
    }

    fn spec_of(&self, node: &str) -> Value {
        json!(self.api.nodes[node].spec)
    }
}

fn run_and_restore(seed: u64, sabotage: Sabotage) -> Result<(), String> {
    let mut world = World::new(seed, sabotage, false);
    (0..seed % 41).try_for_each(|_| world.step())?;
    let copy = world.api.clone();
    (0..60).try_for_each(|_| world.step())?;
    world.settle()?;
    world.rest();
    world.restore(copy, if seed & 2 == 0 { 0 } else { 1_000_000 });
    if seed & 4 == 0 {
        world.restart_scheduler();
    }
    world.turn()?;
    world.settle()
}

#[test]
fn after_a_restore_every_pod_runs_or_has_ended_and_none_runs_again() {
    for seed in (1..400).step_by(2) {
        assert_eq!(run_and_restore(seed, Sabotage::None), Ok(()), "seed {seed}");
    }
    let runs_again = |seed| run_and_restore(seed, Sabotage::ForgetPastTasks).is_err_and(|it| it.contains("ran again"));
    assert!((1..400).step_by(2).any(runs_again), "no seed needs the master's tasks");
}

#[test]
fn a_pod_that_succeeded_after_the_copy_was_made_succeeds_again() {
    for restarts in [false, true] {
        let (mut world, uid) = World::with_a_pod(Sabotage::None);
        let (copy, task) = (world.api.clone(), bound_task(&world.api.pods[&uid]).unwrap());
        world.mesos.report(&"agent0".into(), &task, TaskState::TaskFinished, Source::Executor);
        world.rest();
        world.restore(copy, 0);
        if restarts {
            world.restart_scheduler();
        }
        world.rest();
        assert_eq!(json!(world.api.pods[&uid].status)["phase"], "Succeeded");
    }
}

#[test]
fn a_pod_that_loses_its_annotation_gets_it_back_or_fails_but_never_runs_again() {
    for (restarts, has_ended) in [(false, false), (true, false), (true, true)] {
        let (mut world, uid) = World::with_a_pod(Sabotage::ForgetPastTasks);
        let mut pod = world.api.patch_status(&uid, json!({"startTime": "2026-01-02T03:04:05Z"})).unwrap();
        let task = bound_task(&pod);
        pod.metadata.annotations.as_mut().unwrap().remove(TASK_ID);
        world.api.put_pod(&uid, pod);
        if has_ended {
            world.mesos.end_executor(&"agent0".into());
        }
        if restarts {
            world.restart_scheduler();
        }
        world.rest();
        let pod = &world.api.pods[&uid];
        assert_eq!((bound_task(pod), json!(pod.status)["phase"] == "Failed"), (task.filter(|_| !has_ended), has_ended));
    }
}

#[test]
fn a_deleted_node_comes_back_with_its_range_unless_another_has_that() {
    for (restarts, is_taken) in [(false, false), (true, false), (true, true)] {
        let (mut world, uid) = World::with_a_pod(Sabotage::None);
        let set_range = |node: &mut Node| node.spec = from_value(json!({"podCIDRs": [RANGE]})).unwrap();
        world.edit_node("agent0", set_range);
        world.delete_node("agent0");
        if is_taken {
            world.api.nodes.get_mut("agent1").into_iter().for_each(set_range);
        }
        if restarts {
            world.restart_scheduler();
        }
        world.rest();
        assert_eq!(world.spec_of("agent0")["podCIDR"] == RANGE, !is_taken);
        assert!(world.mesos.live_tasks(&"agent0".into()).contains(&bound_task(&world.api.pods[&uid]).unwrap()));
    }
}

#[test]
fn a_machine_that_leaves_comes_back_to_the_next_scheduler_with_what_the_operator_set() {
    let ((mut world, _), agent) = (World::with_a_pod(Sabotage::None), AgentId::new("agent1"));
    let own = json!({"key": "bad-disk", "effect": "NoSchedule"});
    let taints = json!([own, {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]);
    world.edit_node("agent1", |node| {
        node.spec = from_value(json!({"podCIDRs": [RANGE], "unschedulable": true, "taints": taints})).unwrap();
        node.metadata.labels.as_mut().unwrap().insert("team".into(), "db".into());
    });
    world.mesos.set_link(&agent, Link::Gone);
    world.rest();
    assert!(!world.api.nodes.contains_key("agent1"));
    world.restart_scheduler();
    world.mesos.set_link(&agent, Link::Up);
    world.rest();
    assert_eq!(world.spec_of("agent1"), json!({"podCIDRs": [], "unschedulable": true, "taints": [own]}));
    assert_eq!(world.api.nodes["agent1"].metadata.labels.as_ref().unwrap()["team"], "db");
}

#[test]
fn a_node_that_loses_its_annotations_gets_them_back_and_keeps_its_pods() {
    let (mut world, _) = World::with_a_pod(Sabotage::None);
    world.rest();
    let annotations = world.api.nodes.get_mut("agent0").unwrap().metadata.annotations.take();
    world.restart_scheduler();
    world.rest();
    assert_eq!(world.api.nodes["agent0"].metadata.annotations, annotations);
}

#[test]
fn a_pod_that_was_launched_as_its_node_was_deleted_is_bound_when_the_node_is_back() {
    for turns in 0..6 {
        let ((mut world, _), uid) = (World::with_a_pod(Sabotage::None), PodUid::new("next").unwrap());
        let spec = json!({"schedulerName": "default-scheduler", "containers": [{"name": "c"}]});
        world.api.put_pod(&uid, (**bundle("next", "next", json!({}), spec).pod()).clone());
        for _ in 0..turns {
            world.now += std::time::Duration::from_millis(200);
            world.turn().unwrap();
        }
        ["agent0", "agent1"].into_iter().for_each(|node| world.delete_node(node));
        world.rest();
        assert!(bound_task(&world.api.pods[&uid]).is_some());
    }
}

#[test]
fn a_stateful_sets_pod_fails_after_its_executors_death_only_once_its_agent_is_swept_or_gone() {
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "u", "controller": true});
    for last in [Link::Up, Link::Gone] {
        let (mut world, uid) = World::with_a_pod_of(Sabotage::None, json!({"ownerReferences": [owner]}));
        let (agent, status) = (AgentId::new("agent0"), |world: &World| json!(world.api.pods[&uid].status));
        world.mesos.end_executor(&agent);
        world.pass(4);
        assert_eq!(status(&world)["conditions"][0]["reason"], "ExecutorTerminated");
        world.mesos.set_link(&agent, Link::Unreachable);
        world.pass(300);
        assert_ne!(status(&world)["phase"], "Failed");
        world.mesos.set_link(&agent, last);
        world.rest();
        assert!(!world.api.pods.contains_key(&uid) || status(&world)["phase"] == "Failed");
    }
}
