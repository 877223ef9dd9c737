//! What the scheduler and its executors keep when objects are deleted, or nothing runs any more.

use super::*;

const CONFIG_MAP: &str = "-n kube-system configmap/mesolet";
const FRAMEWORK: &str = "/metadata/annotations/k8s.mesosphere.io~1framework-id";

impl Fixture<'_> {
    fn delete_config_map(&self) {
        self.plane.kubectl(&["delete", "-n", "kube-system", "configmap/mesolet"]);
    }

    fn recorded_framework(&self) -> Value {
        wait_for("a framework on record", || {
            let journal = self.plane.get(CONFIG_MAP)["data"]["journal.json"].as_str()?.parse::<Value>().unwrap();
            Some(journal["framework"].clone()).filter(Value::is_string)
        })
    }

    /// The agent's reserved disk.
    fn reservations(&self) -> Vec<Value> {
        let total = self.mesos.query("GET_AGENTS")["agents"][0]["total_resources"].take();
        total.as_array().unwrap().iter().filter(|it| it["reservations"][0].is_object()).cloned().collect()
    }
}

#[test]
fn the_framework_id_survives_the_deletion_of_the_config_map() {
    let machine = Machine::without_runtime();
    let fixture = Fixture::start(&machine);
    let Fixture { plane, mesos, .. } = &fixture;
    fixture.apply_rbac();
    let scheduler = fixture.start_scheduler(&[]);
    let framework = fixture.recorded_framework();
    plane.wait_for_field(NODE, FRAMEWORK, framework.clone());
    machine.step("a running scheduler writes the ConfigMap again");
    fixture.delete_config_map();
    assert_eq!(fixture.recorded_framework(), framework);

    machine.step("a new scheduler recovers the ID from the Nodes");
    // The Node is as version 0.1 made it.
    drop(scheduler);
    plane.kubectl(&["annotate", NODE, "k8s.mesosphere.io/framework-config-map-"]);
    fixture.delete_config_map();
    let scheduler = fixture.start_scheduler(&[]);
    assert_eq!(fixture.recorded_framework(), framework);

    machine.step("a removed framework is replaced once the ConfigMap is deleted");
    // Deleting the ConfigMap is also how an operator starts over once Mesos has removed the framework.
    plane.kubectl(&["cordon", NODE_NAME]);
    mesos.call(&json!({"type": "TEARDOWN", "teardown": {"framework_id": {"value": framework}}}));
    assert!(scheduler.wait().expect_code(1).stderr.contains("remove the ConfigMap kube-system/mesolet"));
    fixture.delete_config_map();
    let _scheduler = fixture.start_scheduler(&[]);
    let next = fixture.recorded_framework();
    assert_ne!(next, framework);
    assert_eq!(plane.wait_for_field(NODE, FRAMEWORK, next)["spec"]["unschedulable"], true);
}

#[test]
#[ignore = "make test-long"]
fn cordons_taints_and_labels_survive_a_new_agent_id_and_a_new_scheduler() {
    let machine = Machine::without_runtime();
    let fixture = Fixture::start(&machine);
    let Fixture { plane, mesos, .. } = &fixture;
    fixture.apply_rbac();
    // With no runtime there is no kubelet, so only a Node whose executor starts on demand is ready.
    let on_demand = ["--executor-suicide-timeout=20m"];
    let scheduler = fixture.start_scheduler(&on_demand);
    plane.wait_for_condition(NODE, "Ready");
    plane.kubectl(&["cordon", NODE_NAME]);
    plane.kubectl(&["taint", "nodes", NODE_NAME, "disk=bad:NoSchedule"]);
    plane.kubectl(&["label", NODE, "team=db"]);
    let before = plane.get(NODE);
    let agent = &before["metadata"]["annotations"]["k8s.mesosphere.io/agent-id"];
    mesos.kill_agent();
    mesos.call(&json!({"type": "MARK_AGENT_GONE", "mark_agent_gone": {"agent_id": {"value": agent}}}));
    plane.wait_until_gone(NODE);

    drop(scheduler);
    let _scheduler = fixture.start_scheduler(&on_demand);
    mesolet_daemon::tree::remove(&machine.dir().join("agent")).unwrap();
    mesos.start_agent();
    let after = plane.wait_for_condition(NODE, "Ready");
    assert_eq!((&after["spec"], &after["metadata"]["labels"]["team"]), (&before["spec"], &json!("db")));
}

#[test]
#[ignore = "make test-long"]
fn an_ended_pod_keeps_its_logs_until_its_agent_is_drained() {
    let machine = Machine::start(Runtime::Docker);
    let fixture = Fixture::start(&machine);
    let Fixture { plane, mesos, .. } = &fixture;
    fixture.apply_rbac();
    let _scheduler = fixture.start_scheduler(&["--executor-suicide-timeout=3s"]);
    let fail = |name: &str| {
        let containers = json!([{"sh": "echo it broke; exit 7"}]);
        let spec = json!({"restartPolicy": "Never", "automountServiceAccountToken": false, "containers": containers});
        fixture.apply(&[pod(name, spec)]);
        plane.wait_for_field(&format!("pod/{name}"), "/status/phase", "Failed");
        wait_for("its task to end", || states(mesos, name) == ["TASK_FAILED"]);
    };
    let why = |name: &str| {
        let output = machine.output(machine.mesolet(&["why", name, "--kubeconfig"]).arg(plane.kubeconfig()));
        output.success().stdout
    };
    machine.step("an agent gets no executor before its first pod, and the scheduler stands in for the kubelet");
    let node = plane.wait_for_condition(NODE, "Ready");
    assert!(node.pointer(NO_LOAD_BALANCERS).is_some() && executors(mesos).is_empty(), "{node}");
    machine.step("logs outlast the idle timeout and a crash of the child");
    fail("nightly");
    machine.processes().iter().filter(|it| it.has_arg("--role=child")).for_each(|it| it.signal(Signal::SIGKILL));
    // Renewals are further apart than the idle timeout.
    for _ in 0..2 {
        let renewed = || plane.get("-n kube-node-lease lease/node1")["spec"]["renewTime"].take();
        let last = renewed();
        wait_for("a renewal of the Lease", || renewed() != last);
    }
    assert_eq!(plane.kubectl(&["logs", "nightly"]), "it broke\n");
    assert!(why("nightly").contains("kubectl logs"));
    plane.kubectl(&["delete", "pod/nightly"]);
    wait_for("the idle exit", || executors(mesos).is_empty());
    plane.wait_for_field(NODE, NO_LOAD_BALANCERS, "mesolet-idle");
    plane.wait_for_field(NODE, "/status/daemonEndpoints/kubeletEndpoint/Port", 0);

    machine.step("a drain removes the logs, and why says so");
    fail("drained");
    let agent = mesos.query("GET_AGENTS")["agents"][0]["agent_info"]["id"].take();
    mesos.call(&json!({"type": "DRAIN_AGENT", "drain_agent": {"agent_id": agent}}));
    wait_for("the executor to leave", || executors(mesos).is_empty());
    assert!(why("drained").contains("node1 no longer has its logs"));
}

#[test]
#[ignore = "make test-long"]
fn the_next_scheduler_destroys_only_volumes_that_never_had_a_persistent_volume() {
    let machine = Machine::without_runtime();
    let fixture = Fixture::start(&machine);
    let plane = &fixture.plane;
    fixture.apply_rbac();
    plane.apply(include_str!("../../../../../deploy/storage-class.yaml"));
    let scheduler = fixture.start_scheduler(&["--role=mesolet"]);
    let volumes = || Vec::from_iter(fixture.reservations().iter().map(|it| it["disk"]["persistence"]["id"].clone()));
    let claim = |name: &str| {
        let metadata = json!({"name": name, "annotations": {"volume.kubernetes.io/selected-node": NODE_NAME}});
        let resources = json!({"requests": {"storage": "1Mi"}});
        let spec = json!({"storageClassName": "mesos", "accessModes": ["ReadWriteOnce"], "resources": resources});
        plane.apply(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec}));
        let volume = format!("pvc-{}", plane.get(&format!("pvc/{name}"))["metadata"]["uid"].as_str().unwrap());
        wait_for("its volume", || volumes().contains(&json!(volume)));
        volume
    };
    // No controller runs that would take the finalizers off.
    let delete = |object: &str| {
        plane.kubectl(&["delete", object, "--wait=false"]);
        plane.kubectl(&["patch", object, "--type=merge", r#"--patch={"metadata":{"finalizers":null}}"#]);
    };
    let database = claim("database");
    plane.wait_for_field(&format!("pv/{database}"), "/spec/claimRef/name", "database");

    let mut role = plane.get("clusterrole/mesolet-scheduler");
    let creates = |rule: &Value| rule["resources"] == json!(["persistentvolumes"]) && rule["verbs"][0] == "create";
    role["rules"].as_array_mut().unwrap().retain(|rule| !creates(rule));
    plane.apply(role);
    claim("short-lived");
    scheduler.wait_for_stderr("claim default/short-lived gets no volume");
    drop(scheduler);
    ["pvc/short-lived", "pvc/database", &format!("pv/{database}")].into_iter().for_each(delete);
    let _scheduler = fixture.start_scheduler(&["--role=mesolet"]);
    wait_for("only the database's volume to be left", || volumes() == [json!(database)]);
}
