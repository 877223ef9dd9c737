//! `mesolet scheduler --kubeconfig`, against a real API server and under the shipped RBAC rules.

mod extended_resources;
mod removals;

use std::path::PathBuf;
use std::process::Command;

use mesolet_integration::*;
use serde_json::{Value, json};

use super::{executors, states};

const NODE: &str = "node/node1";
const EXECUTOR: &str = "/metadata/annotations/k8s.mesosphere.io~1executor-id";
const NO_LOAD_BALANCERS: &str = "/metadata/labels/node.kubernetes.io~1exclude-from-external-load-balancers";

/// One agent with room for two pods of one cpu. The only controller is the one that signs nodes' certificates.
struct Fixture<'m> {
    machine: &'m Machine,
    plane: ControlPlane<'m>,
    mesos: Mesos<'m>,
    kubeconfig: PathBuf,
}

impl<'m> Fixture<'m> {
    fn start(machine: &'m Machine) -> Self {
        let agent =
            ["--hostname", NODE_NAME, "--resources", "cpus:2.6;mem:2048;disk:100", "--attributes", "rack:a;odd:a/b"];
        let mesos = machine.start_mesos(&agent);
        let plane = machine.start_control_plane_with(&["--disable-admission-plugins=TaintNodesByCondition"]);
        plane.start_controllers(&["--controllers=csrsigning"]);
        let kubeconfig = plane.kubeconfig_for("mesolet-scheduler", None);
        Self { machine, plane, mesos, kubeconfig }
    }

    fn apply_rbac(&self) {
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
    fn wait_until_running(&self, name: &str) -> Value {
        wait_for("the task", || states(&self.mesos, name).first().is_some_and(|state| state == "TASK_RUNNING"));
        self.plane.wait_for_field(&format!("pod/{name}"), "/status/phase", "Running")
    }

    #[track_caller]
    fn wait_until_unschedulable(&self, name: &str, message: &str) {
        let pod = wait_for(&format!("{name} to be pending, since {message}"), || {
            let pod = self.plane.get(&format!("pod/{name}"));
            let shown = pod["status"]["conditions"][0]["message"].as_str().unwrap_or_default().to_owned();
            if shown.ends_with(message) { Ok(pod) } else { Err(shown) }
        });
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

fn requesting(name: &str, cpu: &str, mut spec: Value) -> Value {
    spec["automountServiceAccountToken"] = json!(false);
    spec["containers"] = json!([{"resources": {"requests": {"cpu": cpu}}}]);
    pod(name, spec)
}

fn task_of(pod: &Value) -> &Value {
    &pod["metadata"]["annotations"]["k8s.mesosphere.io/task-id"]
}

#[test]
fn the_scheduler_takes_pods_from_launch_to_their_end() {
    let machine = Machine::start(Runtime::Docker);
    let fixture = Fixture::start(&machine);
    let Fixture { plane, mesos, .. } = &fixture;
    machine.check("a scheduler without permissions names what it lacks", || {
        let refusal = machine.output(fixture.command(&[])).expect_code(1).stderr;
        assert!(refusal.contains("create pods/binding") && refusal.contains("deploy/rbac.yaml"), "{refusal}");
    });
    fixture.apply_rbac();
    let scheduler = fixture.start_scheduler(&[]);

    machine.check("an agent with no pod has a kubelet, a Node, a CSINode and a Lease", || {
        let node = plane.wait_for_condition(NODE, "Ready");
        let mut allocatable = node["status"]["allocatable"].clone();
        allocatable.as_object_mut().unwrap().retain(|name, _| !name.starts_with("hugepages-"));
        assert_eq!(
            allocatable,
            json!({"cpu": "2500m", "memory": "1920Mi", "ephemeral-storage": "100Mi", "pods": "250"})
        );
        assert_eq!(node["metadata"]["labels"]["k8s.mesosphere.io/attribute-rack"], "a");
        assert_eq!((executors(mesos).len(), &node["status"]["nodeInfo"]["operatingSystem"]), (1, &json!("linux")));
        plane.wait_for_field("csinode/node1", "/metadata/ownerReferences/0/uid", node["metadata"]["uid"].clone());
        plane.wait_for_field("-n kube-node-lease lease/node1", "/spec/holderIdentity", NODE_NAME);
    });

    machine.step("pods are launched and bound");
    // It fits its Node, but no offer has its role.
    let mut stuck = requesting("stuck", "100m", json!({"nodeName": NODE_NAME}));
    stuck["metadata"]["annotations"] = json!({"k8s.mesosphere.io/roles": "another"});
    fixture.apply(&[
        requesting("web", "100m", json!({})),
        requesting("pinned", "100m", json!({"nodeName": NODE_NAME, "schedulerName": "another"})),
        requesting("gated", "100m", json!({"schedulingGates": [{"name": "example.com/wait"}]})),
        requesting("foreign", "100m", json!({"schedulerName": "another"})),
        requesting("huge", "64", json!({})),
        requesting("oversized", "64", json!({"nodeName": NODE_NAME})),
        stuck,
    ]);
    let [web, pinned] = ["web", "pinned"].map(|name| fixture.wait_until_running(name));
    let ids: Vec<_> = mesos.tasks().iter().map(|task| task["task_id"]["value"].clone()).collect();
    assert!(ids.len() == 2 && ids.contains(task_of(&web)) && ids.contains(task_of(&pinned)), "{ids:?}");
    machine.check("a pod that fits nowhere has the reason in its condition", || {
        fixture.wait_until_unschedulable("huge", "needs 64 cpus; the largest agent has 2.6");
    });
    machine.check("a pod that does not fit the Node that it names fails", || {
        plane.wait_for_field("pod/oversized", "/status/reason", "OutOfcpu");
    });
    machine.check("scheduling decisions are events", || {
        fixture.wait_for_events(&[("web", "Scheduled"), ("huge", "FailedScheduling"), ("stuck", "FailedScheduling")]);
    });
    machine.step("the Node takes load balancers' traffic, and names the kubelet's port");
    let node = plane.wait_for_field(NODE, NO_LOAD_BALANCERS, Value::Null);
    assert_eq!(node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"], 10250);
    machine.step("a pod runs when its gate is removed, and an unlaunched pod can be deleted");
    plane.kubectl(&["patch", "pod/gated", "--type=merge", r#"--patch={"spec":{"schedulingGates":null}}"#]);
    // No kubelet has it, so only the scheduler can finish its deletion.
    plane.kubectl(&["delete", "pod/stuck", "--grace-period=30", "--wait=false"]);
    plane.wait_until_gone("pod/stuck");
    fixture.wait_until_running("gated");

    machine.step("the scheduler dies between a launch and its bind, and the next one catches up");
    let container = machine.wait_for_container("web", "main");
    // While the child is stopped no task reports its start, which a bind waits for.
    let child = machine.processes().into_iter().find(|it| it.has_arg("--role=child")).unwrap();
    child.signal(Signal::SIGSTOP);
    let waiting = ["unbound", "changed", "withdrawn"];
    fixture.apply(&waiting.map(|name| requesting(name, "100m", json!({}))));
    wait_for("the launches", || waiting.iter().all(|name| states(mesos, name) == ["TASK_STAGING"]));
    drop(scheduler);
    child.signal(Signal::SIGCONT);
    wait_for("the starts", || waiting.iter().all(|name| states(mesos, name) == ["TASK_STARTING"]));
    let sandboxes = |pod| Vec::from_iter(machine.containers().into_iter().filter(|it| it.pod == pod && it.sandbox));
    let early = waiting.map(|pod| wait_for("its sandbox", || sandboxes(pod).pop().filter(|it| it.running)));
    assert!(machine.containers().iter().all(|it| it.sandbox || !waiting.contains(&it.pod.as_str())));
    plane.kubectl(&["delete", "pod/pinned", "pod/withdrawn", "--force"]);
    plane.kubectl(&["patch", "pod/changed", "--type=merge", r#"--patch={"spec":{"activeDeadlineSeconds":999}}"#]);
    let _scheduler = fixture.start_scheduler(&[]);
    fixture.wait_until_running("unbound");
    assert_eq!(states(mesos, "unbound"), ["TASK_RUNNING"]);
    fixture.wait_until_running("changed");
    // A sandbox that was begun before the bind is kept only if the pod has not changed since.
    assert_eq!(sandboxes("unbound"), early[..1]);
    assert!(matches!(&sandboxes("changed")[..], [new] if new.id != early[1].id));
    wait_for("the sandbox of the pod that was never bound to go", || sandboxes("withdrawn").is_empty());
    wait_for("the deleted pod's end", || states(mesos, "pinned") == ["TASK_KILLED"]);
    assert_eq!((machine.wait_for_container("web", "main"), executors(mesos).len()), (container, 1));

    machine.step("the pods of a dead executor fail");
    machine.processes().into_iter().find(ProcessInfo::is_supervisor).unwrap().signal(Signal::SIGKILL);
    let status = plane.wait_for_field("pod/web", "/status/phase", "Failed")["status"].take();
    assert_eq!(
        (&status["reason"], &status["containerStatuses"][0]["state"]["terminated"]["exitCode"]),
        (&json!("TaskFailed"), &json!(137))
    );
    machine.step("the Node gets another executor, with no pod to bring it");
    wait_for("another executor", || {
        plane.get(NODE).pointer(EXECUTOR).is_some_and(|id| Some(id) != node.pointer(EXECUTOR))
    });
    plane.wait_for_condition(NODE, "Ready");
    wait_for("every end to be acknowledged", || mesos.query("GET_TASKS")["tasks"].as_array().is_none_or(Vec::is_empty));
    machine.step("the Node of an agent that is marked gone is deleted");
    let agent = &node["metadata"]["annotations"]["k8s.mesosphere.io/agent-id"];
    mesos.call(&json!({"type": "MARK_AGENT_GONE", "mark_agent_gone": {"agent_id": {"value": agent}}}));
    plane.wait_until_gone(NODE);
    assert_eq!(states(mesos, "foreign"), [""; 0]);
}

#[test]
#[ignore = "make test-long"]
fn gang_scheduling_and_preemption_work() {
    let machine = Machine::start(Runtime::Cri);
    let fixture = Fixture::start(&machine);
    let Fixture { plane, mesos, .. } = &fixture;
    fixture.apply_rbac();
    let _scheduler = fixture.start_scheduler(&[]);
    let class = json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 100});
    fixture.apply(&[class, requesting("low", "1", json!({}))]);
    fixture.wait_until_running("low");

    machine.step("a gang waits until all its pods fit");
    let member = |name| {
        let mut pod = requesting(name, "1", json!({}));
        pod["metadata"]["labels"] = json!({"scheduling.x-k8s.io/pod-group": "ring", "name": name});
        pod["metadata"]["annotations"] = json!({"k8s.mesosphere.io/pod-group-min-size": "2"});
        pod
    };
    fixture.apply(&[member("one"), member("two")]);
    fixture.wait_until_unschedulable("two", "its group ring needs room for 2 pods at once, and offers hold 1");
    wait_for("the offer to be given back", || {
        mesos.query("GET_FRAMEWORKS")["frameworks"][0]["offers"].as_array().is_none_or(Vec::is_empty)
    });
    assert_eq!(mesos.tasks().len(), 1);
    plane.kubectl(&["delete", "pod/low", "--wait=false"]);
    for name in ["one", "two"] {
        fixture.wait_until_running(name);
    }

    machine.step("a higher priority preempts a pod that no budget protects");
    // Of two equal pods the newer would be preempted. Its budget prevents that: with no controller, it allows no
    // disruption.
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"name": "two"}}});
    let budget =
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "two"}, "spec": spec});
    fixture.apply(&[budget, requesting("urgent", "1", json!({"priorityClassName": "high"}))]);
    fixture.wait_until_running("urgent");
    assert_eq!([states(mesos, "one"), states(mesos, "two")], [["TASK_KILLED"], ["TASK_RUNNING"]]);
    fixture.wait_for_events(&[("one", "Preempted")]);
}

#[test]
#[ignore = "make test-long"]
fn the_scheduler_manages_only_its_own_nodes() {
    let machine = Machine::start(Runtime::Docker);
    let fixture = Fixture::start(&machine);
    let plane = &fixture.plane;
    fixture.apply_rbac();
    machine.step("a Node that the framework did not make is left alone");
    plane.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE_NAME}}));
    let foreign = plane.get(NODE);
    machine.write("static/shipper.yaml", requesting("shipper", "100m", json!({})).to_string());
    let scheduler = fixture.start_scheduler(&["--static-pods", "static", "--agent-selector", "rack=a"]);
    scheduler.wait_for_stderr("this framework did not make the Node node1");
    fixture.apply(&[requesting("web", "100m", json!({}))]);
    plane.wait_for_field("pod/web", "/status/conditions/0/reason", "Unschedulable");
    assert_eq!((plane.get(NODE), fixture.mesos.tasks()), (foreign, vec![]));

    machine.step("the scheduler makes its own Node once that one is deleted");
    plane.kubectl(&["delete", NODE]);
    fixture.wait_until_running("web");
    fixture.wait_until_running("shipper-node1");
    let container = machine.wait_for_container("shipper-node1", "main");

    machine.step("an agent that is no longer admitted keeps its Node until its pods are gone");
    // Its Node stays for as long as it has pods, and its static pod is recovered from the ConfigMap.
    drop(scheduler);
    let scheduler = fixture.start_scheduler(&["--static-pods", "static", "--agent-selector", "rack=b"]);
    fixture.apply(&[requesting("later", "100m", json!({}))]);
    plane.wait_for_field("pod/later", "/status/conditions/0/reason", "Unschedulable");
    assert_eq!(machine.wait_for_container("shipper-node1", "main"), container);
    plane.kubectl(&["delete", "pod/web"]);
    std::fs::remove_file(machine.dir().join("static/shipper.yaml")).unwrap();
    plane.wait_until_gone(NODE);
    wait_for("its executor to exit", || executors(&fixture.mesos).is_empty());
    assert!(scheduler.is_running());
}
