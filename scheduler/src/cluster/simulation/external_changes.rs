//! Scenarios in which etcd is restored, or someone deletes or edits the scheduler's objects.

use k8s_openapi::api::core::v1::Node;
use mesolet_contract::annotations::TASK_ID;
use mesolet_kubeapi::Watched;
use mesolet_pod::PodUid;
use mesolet_pod::admission::{CRITICAL_PRIORITY, is_preempted};
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{AgentId, TaskState};
use serde_json::{Value, from_value, json};

use super::api::{FakeApiServer, bound_task};
use super::mesos::AgentState;
use super::world::{InjectedBug, Simulation};
use crate::cluster::nodes::object::ObservedNode;
use crate::core::tests::bundle;

const POD_CIDR: &str = "10.244.7.0/24";

impl Simulation {
    /// With one pod, which runs on `agent0`.
    fn with_a_pod(bug: InjectedBug) -> (Self, PodUid) {
        Self::with_a_pod_of(bug, json!({}))
    }

    fn with_a_pod_of(bug: InjectedBug, metadata: Value) -> (Self, PodUid) {
        let (mut simulation, uid) = (Self::new(1, bug, false), PodUid::new("pod").unwrap());
        let spec = json!({"nodeName": "agent0", "restartPolicy": "Never", "containers": [{"name": "c"}]});
        simulation.api.put_pod(&uid, (**bundle("pod", "pod", metadata, spec).pod()).clone());
        simulation.settle().unwrap();
        (simulation, uid)
    }

    /// [`Self::settle`] alone returns as soon as the state is right, before pending timers have fired.
    fn run_timers_and_settle(&mut self) {
        self.run_turns(100);
        self.settle().unwrap();
    }

    fn run_turns(&mut self, turns: u32) {
        for _ in 0..turns {
            self.now += std::time::Duration::from_millis(200);
            self.turn().unwrap();
        }
    }

    fn restore(&mut self, backup: FakeApiServer, bump: u64) {
        self.api = FakeApiServer { version: backup.version + bump, ..backup };
        self.api.pod_events = [Watched::Listed(self.api.pods.values().cloned().collect())].into();
        self.api.node_events = [Watched::Listed(self.api.nodes.values().map(ObservedNode::of).collect())].into();
    }

    fn edit_node(&mut self, name: &str, edit: impl FnOnce(&mut Node)) {
        let mut node = self.api.nodes[name].clone();
        edit(&mut node);
        self.api.put_node(name, node);
        self.run_timers_and_settle();
    }

    fn delete_node(&mut self, name: &str) {
        self.api.node_events.extend(self.api.nodes.remove(name).map(|node| Watched::Deleted(ObservedNode::of(&node))));
    }

    fn spec_of(&self, node: &str) -> Value {
        json!(self.api.nodes[node].spec)
    }
}

fn run_and_restore(seed: u64, bug: InjectedBug) -> Result<(), String> {
    let mut simulation = Simulation::new(seed, bug, false);
    (0..seed % 41).try_for_each(|_| simulation.step())?;
    let backup = simulation.api.clone();
    (0..60).try_for_each(|_| simulation.step())?;
    simulation.settle()?;
    simulation.run_timers_and_settle();
    simulation.restore(backup, if seed & 2 == 0 { 0 } else { 1_000_000 });
    if seed & 4 == 0 {
        simulation.restart_scheduler();
    }
    simulation.turn()?;
    simulation.settle()
}

#[test]
fn after_a_restore_every_pod_runs_or_has_ended_and_none_runs_again() {
    for seed in (1..400).step_by(2) {
        assert_eq!(run_and_restore(seed, InjectedBug::None), Ok(()), "seed {seed}");
    }
}

#[test]
fn without_the_masters_tasks_a_restore_runs_some_pod_again() {
    let runs_again =
        |seed| run_and_restore(seed, InjectedBug::ForgetPastTasks).is_err_and(|cause| cause.contains("ran again"));
    assert!((1..400).step_by(2).any(runs_again), "no seed needs the master's tasks");
}

#[test]
fn a_pod_that_succeeded_after_the_backup_was_made_succeeds_again() {
    for restarts in [false, true] {
        let (mut simulation, uid) = Simulation::with_a_pod(InjectedBug::None);
        let (backup, task) = (simulation.api.clone(), bound_task(&simulation.api.pods[&uid]).unwrap());
        simulation.mesos.send_status(&"agent0".into(), &task, TaskState::TaskFinished, Source::Executor);
        simulation.run_timers_and_settle();
        simulation.restore(backup, 0);
        if restarts {
            simulation.restart_scheduler();
        }
        simulation.run_timers_and_settle();
        assert_eq!(json!(simulation.api.pods[&uid].status)["phase"], "Succeeded");
    }
}

#[test]
fn a_pod_that_loses_its_annotation_gets_it_back_or_fails_but_never_runs_again() {
    for (restarts, has_ended) in [(false, false), (true, false), (true, true)] {
        let (mut simulation, uid) = Simulation::with_a_pod(InjectedBug::ForgetPastTasks);
        let mut pod = simulation.api.patch_status(&uid, json!({"startTime": "2026-01-02T03:04:05Z"})).unwrap();
        let task = bound_task(&pod);
        pod.metadata.annotations.as_mut().unwrap().remove(TASK_ID);
        simulation.api.put_pod(&uid, pod);
        if has_ended {
            simulation.mesos.end_executor(&"agent0".into());
        }
        if restarts {
            simulation.restart_scheduler();
        }
        simulation.run_timers_and_settle();
        let pod = &simulation.api.pods[&uid];
        assert_eq!((bound_task(pod), json!(pod.status)["phase"] == "Failed"), (task.filter(|_| !has_ended), has_ended));
    }
}

#[test]
fn a_deleted_node_comes_back_with_its_pod_cidr_unless_another_node_has_that() {
    for (restarts, is_taken) in [(false, false), (true, false), (true, true)] {
        let (mut simulation, uid) = Simulation::with_a_pod(InjectedBug::None);
        let set_cidr = |node: &mut Node| node.spec = from_value(json!({"podCIDRs": [POD_CIDR]})).unwrap();
        simulation.edit_node("agent0", set_cidr);
        simulation.delete_node("agent0");
        if is_taken {
            simulation.api.nodes.get_mut("agent1").into_iter().for_each(set_cidr);
        }
        if restarts {
            simulation.restart_scheduler();
        }
        simulation.run_timers_and_settle();
        assert_eq!(simulation.spec_of("agent0")["podCIDR"] == POD_CIDR, !is_taken);
        assert!(
            simulation.mesos.live_tasks(&"agent0".into()).contains(&bound_task(&simulation.api.pods[&uid]).unwrap())
        );
    }
}

#[test]
fn a_machine_that_leaves_comes_back_to_the_next_scheduler_with_what_the_operator_set() {
    let ((mut simulation, _), agent) = (Simulation::with_a_pod(InjectedBug::None), AgentId::new("agent1"));
    let own = json!({"key": "bad-disk", "effect": "NoSchedule"});
    let taints = json!([own, {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]);
    simulation.edit_node("agent1", |node| {
        node.spec = from_value(json!({"podCIDRs": [POD_CIDR], "unschedulable": true, "taints": taints})).unwrap();
        node.metadata.labels.as_mut().unwrap().insert("team".into(), "db".into());
    });
    simulation.mesos.set_state(&agent, AgentState::Gone);
    simulation.run_timers_and_settle();
    assert!(!simulation.api.nodes.contains_key("agent1"));
    simulation.restart_scheduler();
    simulation.mesos.set_state(&agent, AgentState::Up);
    simulation.run_timers_and_settle();
    assert_eq!(simulation.spec_of("agent1"), json!({"podCIDRs": [], "unschedulable": true, "taints": [own]}));
    assert_eq!(simulation.api.nodes["agent1"].metadata.labels.as_ref().unwrap()["team"], "db");
}

#[test]
fn a_node_that_loses_its_annotations_gets_them_back_and_keeps_its_pods() {
    let (mut simulation, _) = Simulation::with_a_pod(InjectedBug::None);
    simulation.run_timers_and_settle();
    let annotations = simulation.api.nodes.get_mut("agent0").unwrap().metadata.annotations.take();
    simulation.restart_scheduler();
    simulation.run_timers_and_settle();
    assert_eq!(simulation.api.nodes["agent0"].metadata.annotations, annotations);
}

#[test]
fn a_pod_that_was_launched_as_its_node_was_deleted_is_bound_when_the_node_is_back() {
    for turns in 0..6 {
        let ((mut simulation, _), uid) = (Simulation::with_a_pod(InjectedBug::None), PodUid::new("next").unwrap());
        let spec = json!({"schedulerName": "default-scheduler", "containers": [{"name": "c"}]});
        simulation.api.put_pod(&uid, (**bundle("next", "next", json!({}), spec).pod()).clone());
        simulation.run_turns(turns);
        ["agent0", "agent1"].into_iter().for_each(|node| simulation.delete_node(node));
        simulation.run_timers_and_settle();
        assert!(bound_task(&simulation.api.pods[&uid]).is_some());
    }
}

#[test]
fn a_stateful_sets_pod_fails_after_its_executors_death_only_once_its_agent_is_swept_or_gone() {
    let owner = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "u", "controller": true});
    for last in [AgentState::Up, AgentState::Gone] {
        let (mut simulation, uid) = Simulation::with_a_pod_of(InjectedBug::None, json!({"ownerReferences": [owner]}));
        let (agent, status) =
            (AgentId::new("agent0"), |simulation: &Simulation| json!(simulation.api.pods[&uid].status));
        simulation.mesos.end_executor(&agent);
        simulation.run_turns(4);
        assert_eq!(status(&simulation)["conditions"][0]["reason"], "ExecutorTerminated");
        simulation.mesos.set_state(&agent, AgentState::Unreachable);
        simulation.run_turns(300);
        assert_ne!(status(&simulation)["phase"], "Failed");
        simulation.mesos.set_state(&agent, last);
        simulation.run_timers_and_settle();
        assert!(!simulation.api.pods.contains_key(&uid) || status(&simulation)["phase"] == "Failed");
    }
}

#[test]
fn a_pod_that_cannot_run_on_the_node_that_it_names_fails_without_a_task() {
    for restart_after in 0..8 {
        let ((mut simulation, _), uid) = (Simulation::with_a_pod(InjectedBug::None), PodUid::new("next").unwrap());
        let spec = json!({"nodeName": "agent0", "nodeSelector": {"disk": "ssd"}, "containers": [{"name": "c"}]});
        simulation.api.put_pod(&uid, (**bundle("next", "next", json!({}), spec).pod()).clone());
        simulation.run_turns(restart_after);
        simulation.restart_scheduler();
        simulation.run_timers_and_settle();
        let pod = &simulation.api.pods[&uid];
        assert_eq!((bound_task(pod), &json!(pod.status)["reason"]), (None, &json!("NodeAffinity")));
    }
}

#[test]
fn a_critical_pods_victim_is_deleted_if_its_executor_ignores_the_annotation() {
    let (mut simulation, _) = Simulation::with_a_pod(InjectedBug::None);
    let allocatable = json!({"example.com/dongle": "1"});
    simulation.edit_node("agent0", |node| {
        let status = node.status.get_or_insert_default();
        (status.capacity, status.allocatable) =
            (from_value(allocatable.clone()).unwrap(), from_value(allocatable).unwrap());
    });
    let [victim, critical] = [("victim", 0), ("critical", CRITICAL_PRIORITY)].map(|(name, priority)| {
        let container = json!({"name": "c", "resources": {"requests": {"example.com/dongle": "1"}}});
        let spec = json!({"nodeName": "agent0", "priority": priority, "containers": [container]});
        let uid = PodUid::new(name).unwrap();
        simulation.api.put_pod(&uid, (**bundle(name, name, json!({}), spec).pod()).clone());
        simulation.run_turns(50);
        uid
    });
    assert!(is_preempted(&simulation.api.pods[&victim]) && bound_task(&simulation.api.pods[&critical]).is_none());
    simulation.run_turns(250);
    simulation.settle().unwrap();
    assert!(!simulation.api.pods.contains_key(&victim) && bound_task(&simulation.api.pods[&critical]).is_some());
}
