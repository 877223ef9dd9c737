//! `mesolet scheduler --kubeconfig`, against a real API server and under the shipped RBAC rules.

mod removals;

use std::path::PathBuf;
use std::process::Command;

use mesolet_integration::*;
use serde_json::{Value, json};

use super::{executors, states};

const NODE: &str = "node/node1";
const NO_LOAD_BALANCERS: &str = "/metadata/labels/node.kubernetes.io~1exclude-from-external-load-balancers";

/// One agent with room for two pods of one cpu. The only controller is the one that signs nodes' certificates.
struct Site<'m> {
    machine: &'m Machine,
    plane: ControlPlane<'m>,
    mesos: Mesos<'m>,
    kubeconfig: PathBuf,
}

impl<'m> Site<'m> {
    fn start(machine: &'m Machine) -> Self {
        let agent =
            ["--hostname", NODE_NAME, "--resources", "cpus:2.6;mem:2048;disk:100", "--attributes", "rack:a;odd:a/b"];
        let mesos = machine.start_mesos(&agent);
        let plane = machine.start_control_plane_with(&["--disable-admission-plugins=TaintNodesByCondition"]);
        plane.start_controllers(&["--controllers=csrsigning"]);
        let kubeconfig = plane.kubeconfig_for("mesolet-scheduler", None);
        Self { machine, plane, mesos, kubeconfig }
    }

    fn allow(&self) {
        self.plane.apply(include_str!("../../../../deploy/rbac.yaml"));
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = self.machine.mesolet(&["scheduler", "--master", self.mesos.master(), "--leader-elect=false"]);
        command.args(["--network-plugin=runtime", "--run-proxy=false", "--install-routes=false"]).args(flags);
        command.arg("--kubeconfig").arg(&self.kubeconfig).arg("--executor-path").arg(self.machine.binary());
        command
    }

    fn start_scheduler(&self, flags: &[&str]) -> Process {
        let process = self.machine.spawn(self.command(flags));
        process.wait_for_stderr("subscribed as framework");
        process
    }

    fn apply(&self, items: &[Value]) {
        self.plane.apply(json!({"apiVersion": "v1", "kind": "List", "items": items}));
    }

    #[track_caller]
    fn running(&self, name: &str) -> Value {
        wait_for("the task", || states(&self.mesos, name).first().is_some_and(|state| state == "TASK_RUNNING"));
        self.plane.wait_for_field(&format!("pod/{name}"), "/status/phase", "Running")
    }

    #[track_caller]
    fn unschedulable(&self, name: &str, message: &str) {
        let pod = self.plane.wait_for_field(&format!("pod/{name}"), "/status/conditions/0/message", message);
        assert_eq!(
            (&pod["status"]["conditions"][0]["reason"], &pod["spec"]["nodeName"]),
            (&json!("Unschedulable"), &json!(null))
        );
    }

    #[track_caller]
    fn wait_for_events(&self, expected: &[(&str, &str)]) {
        wait_for("the events", || {
            let events = self.plane.list("events");
            let has = |(name, reason): &&(&str, &str)| {
                events.iter().any(|it| it["involvedObject"]["name"] == *name && it["reason"] == *reason)
            };
            expected.iter().find(|event| !has(event)).map_or(Ok(()), |missing| Err(format!("{missing:?}")))
        });
    }
}

fn asking(name: &str, cpu: &str, mut spec: Value) -> Value {
    spec["automountServiceAccountToken"] = json!(false);
    spec["containers"] = json!([{"resources": {"requests": {"cpu": cpu}}}]);
    pod(name, spec)
}

fn task_of(pod: &Value) -> &Value {
    &pod["metadata"]["annotations"]["k8s.mesosphere.io/task-id"]
}

#[test]
fn pods_are_launched_bound_explained_taken_over_and_ended() {
    let machine = Machine::start(Runtime::Docker);
    let site = Site::start(&machine);
    let Site { plane, mesos, .. } = &site;
    let refusal = machine.output(site.command(&[])).expect_code(1).stderr;
    assert!(refusal.contains("create pods/binding") && refusal.contains("deploy/rbac.yaml"), "{refusal}");
    site.allow();
    let scheduler = site.start_scheduler(&[]);

    // With no executor, the scheduler speaks for the Node.
    let node = plane.wait_for_condition(NODE, "Ready");
    assert_eq!(
        node["status"]["allocatable"],
        json!({"cpu": "2500m", "memory": "1920Mi", "ephemeral-storage": "100Mi", "pods": "250"})
    );
    assert_eq!(node["metadata"]["labels"]["k8s.mesosphere.io/attribute-rack"], "a");
    assert!(node.pointer(NO_LOAD_BALANCERS).is_some(), "{node}");
    plane.wait_for_field("-n kube-node-lease lease/node1", "/spec/holderIdentity", NODE_NAME);

    site.apply(&[
        asking("web", "100m", json!({})),
        asking("pinned", "100m", json!({"nodeName": NODE_NAME, "schedulerName": "another"})),
        asking("gated", "100m", json!({"schedulingGates": [{"name": "example.com/wait"}]})),
        asking("foreign", "100m", json!({"schedulerName": "another"})),
        asking("huge", "64", json!({})),
        asking("stuck", "64", json!({"nodeName": NODE_NAME})),
    ]);
    let [web, pinned] = ["web", "pinned"].map(|name| site.running(name));
    let ids: Vec<_> = mesos.tasks().iter().map(|task| task["task_id"]["value"].clone()).collect();
    assert!(ids.len() == 2 && ids.contains(task_of(&web)) && ids.contains(task_of(&pinned)), "{ids:?}");
    site.unschedulable("huge", "needs 64 cpus; the largest agent has 2.6");
    site.wait_for_events(&[("web", "Scheduled"), ("huge", "FailedScheduling"), ("stuck", "FailedScheduling")]);
    let node = plane.wait_for_field(NODE, NO_LOAD_BALANCERS, Value::Null);
    assert_eq!(node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"], 32000);
    plane.kubectl(&["patch", "pod/gated", "--type=merge", r#"--patch={"spec":{"schedulingGates":null}}"#]);
    // No kubelet has it, so only the scheduler can finish its deletion.
    plane.kubectl(&["delete", "pod/stuck", "--grace-period=30", "--wait=false"]);
    plane.wait_until_gone("pod/stuck");
    site.running("gated");

    // A scheduler dies between a launch and its bind, and a pod is deleted while there is none.
    let container = machine.wait_for_container("web", "main");
    // While the child is stopped no task reports its start, which a bind waits for.
    let child = machine.processes().into_iter().find(|it| it.has_arg("--role=child")).unwrap();
    child.signal(Signal::SIGSTOP);
    let waiting = ["unbound", "changed", "withdrawn"];
    site.apply(&waiting.map(|name| asking(name, "100m", json!({}))));
    wait_for("the launches", || waiting.iter().all(|name| states(mesos, name) == ["TASK_STAGING"]));
    drop(scheduler);
    child.signal(Signal::SIGCONT);
    wait_for("the starts", || waiting.iter().all(|name| states(mesos, name) == ["TASK_STARTING"]));
    let sandboxes = |pod| Vec::from_iter(machine.containers().into_iter().filter(|it| it.pod == pod && it.sandbox));
    let early = waiting.map(|pod| wait_for("its sandbox", || sandboxes(pod).pop().filter(|it| it.running)));
    assert!(machine.containers().iter().all(|it| it.sandbox || !waiting.contains(&it.pod.as_str())));
    plane.kubectl(&["delete", "pod/pinned", "pod/withdrawn", "--force"]);
    plane.kubectl(&["patch", "pod/changed", "--type=merge", r#"--patch={"spec":{"activeDeadlineSeconds":999}}"#]);
    let _scheduler = site.start_scheduler(&[]);
    site.running("unbound");
    assert_eq!(states(mesos, "unbound"), ["TASK_RUNNING"]);
    site.running("changed");
    // A sandbox that was begun before the bind serves only the very pod that it was begun for.
    assert_eq!(sandboxes("unbound"), early[..1]);
    assert!(matches!(&sandboxes("changed")[..], [new] if new.id != early[1].id));
    wait_for("the sandbox of the pod that was never bound to go", || sandboxes("withdrawn").is_empty());
    wait_for("the deleted pod's end", || states(mesos, "pinned") == ["TASK_KILLED"]);
    assert_eq!((machine.wait_for_container("web", "main"), executors(mesos).len()), (container, 1));

    // Mesos loses the tasks, and then the agent.
    let is_supervisor = |it: &Running| it.has_arg("executor") && !it.args.iter().any(|arg| arg.starts_with("--role"));
    machine.processes().into_iter().find(is_supervisor).unwrap().signal(Signal::SIGKILL);
    let status = plane.wait_for_field("pod/web", "/status/phase", "Failed")["status"].take();
    assert_eq!(
        (&status["reason"], &status["containerStatuses"][0]["state"]["terminated"]["exitCode"]),
        (&json!("TaskFailed"), &json!(137))
    );
    plane.wait_for_field(NODE, NO_LOAD_BALANCERS, "mesolet-idle");
    wait_for("every end to be acknowledged", || mesos.ask("GET_TASKS")["tasks"].as_array().is_none_or(Vec::is_empty));
    let agent = &node["metadata"]["annotations"]["k8s.mesosphere.io/agent-id"];
    mesos.call(&json!({"type": "MARK_AGENT_GONE", "mark_agent_gone": {"agent_id": {"value": agent}}}));
    plane.wait_until_gone(NODE);
    assert_eq!(states(mesos, "foreign"), [""; 0]);
}

#[test]
#[ignore = "make test-long"]
fn gangs_wait_whole_and_priority_preempts() {
    let machine = Machine::start(Runtime::Cri);
    let site = Site::start(&machine);
    let Site { plane, mesos, .. } = &site;
    site.allow();
    let _scheduler = site.start_scheduler(&[]);
    let class = json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 100});
    site.apply(&[class, asking("low", "1", json!({}))]);
    site.running("low");

    let member = |name| {
        let mut pod = asking(name, "1", json!({}));
        pod["metadata"]["labels"] = json!({"scheduling.x-k8s.io/pod-group": "ring", "name": name});
        pod["metadata"]["annotations"] = json!({"k8s.mesosphere.io/pod-group-min-size": "2"});
        pod
    };
    site.apply(&[member("one"), member("two")]);
    site.unschedulable("two", "its group ring needs room for 2 pods at once, and offers hold 1");
    wait_for("the offer to be given back", || {
        mesos.ask("GET_FRAMEWORKS")["frameworks"][0]["offers"].as_array().is_none_or(Vec::is_empty)
    });
    assert_eq!(mesos.tasks().len(), 1);
    plane.kubectl(&["delete", "pod/low", "--wait=false"]);
    for name in ["one", "two"] {
        site.running(name);
    }

    // The later of two equals would go, but for its budget, which with no controller allows nothing.
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"name": "two"}}});
    let budget =
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "two"}, "spec": spec});
    site.apply(&[budget, asking("urgent", "1", json!({"priorityClassName": "high"}))]);
    site.running("urgent");
    assert_eq!([states(mesos, "one"), states(mesos, "two")], [["TASK_KILLED"], ["TASK_RUNNING"]]);
    site.wait_for_events(&[("one", "Preempted")]);
}

#[test]
#[ignore = "make test-long"]
fn only_admitted_agents_get_nodes_and_a_node_of_another_is_left_alone() {
    let machine = Machine::start(Runtime::Docker);
    let site = Site::start(&machine);
    let plane = &site.plane;
    site.allow();
    plane.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE_NAME}}));
    let foreign = plane.get(NODE);
    machine.write("static/shipper.yaml", asking("shipper", "100m", json!({})).to_string());
    let scheduler = site.start_scheduler(&["--static-pods", "static", "--agent-selector", "rack=a"]);
    scheduler.wait_for_stderr("this framework did not make the Node node1");
    site.apply(&[asking("web", "100m", json!({}))]);
    plane.wait_for_field("pod/web", "/status/conditions/0/reason", "Unschedulable");
    assert_eq!((plane.get(NODE), site.mesos.tasks()), (foreign, vec![]));

    plane.kubectl(&["delete", NODE]);
    site.running("web");
    site.running("shipper-node1");
    let container = machine.wait_for_container("shipper-node1", "main");

    // Its Node stays for as long as it has pods, and its static pod is taken back from the ConfigMap.
    drop(scheduler);
    let scheduler = site.start_scheduler(&["--static-pods", "static", "--agent-selector", "rack=b"]);
    site.apply(&[asking("later", "100m", json!({}))]);
    plane.wait_for_field("pod/later", "/status/conditions/0/reason", "Unschedulable");
    assert_eq!(machine.wait_for_container("shipper-node1", "main"), container);
    plane.kubectl(&["delete", "pod/web"]);
    std::fs::remove_file(machine.dir().join("static/shipper.yaml")).unwrap();
    plane.wait_until_gone(NODE);
    assert!(scheduler.is_running());
}
