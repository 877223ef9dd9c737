//! What the scheduler and its executors keep when objects are deleted, or nothing runs any more.

use super::*;

const CONFIG_MAP: &str = "-n kube-system configmap/mesolet";
const FRAMEWORK: &str = "/metadata/annotations/k8s.mesosphere.io~1framework-id";

impl Site<'_> {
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
        let total = self.mesos.ask("GET_AGENTS")["agents"][0]["total_resources"].take();
        total.as_array().unwrap().iter().filter(|it| it["reservations"][0].is_object()).cloned().collect()
    }
}

#[test]
fn a_deleted_config_map_is_written_again_or_made_up_for_by_the_nodes() {
    let machine = Machine::without_runtime();
    let site = Site::start(&machine);
    let Site { plane, mesos, .. } = &site;
    site.allow();
    let scheduler = site.start_scheduler(&[]);
    let framework = site.recorded_framework();
    plane.wait_for_field(NODE, FRAMEWORK, framework.clone());
    site.delete_config_map();
    assert_eq!(site.recorded_framework(), framework);

    // The Node is as version 0.1 made it.
    drop(scheduler);
    plane.kubectl(&["annotate", NODE, "k8s.mesosphere.io/framework-config-map-"]);
    site.delete_config_map();
    let scheduler = site.start_scheduler(&[]);
    assert_eq!(site.recorded_framework(), framework);

    // Deleting it is also how one begins again once Mesos has removed the framework.
    plane.kubectl(&["cordon", NODE_NAME]);
    mesos.call(&json!({"type": "TEARDOWN", "teardown": {"framework_id": {"value": framework}}}));
    assert!(scheduler.wait().expect_code(1).stderr.contains("remove the ConfigMap kube-system/mesolet"));
    site.delete_config_map();
    let _scheduler = site.start_scheduler(&[]);
    let next = site.recorded_framework();
    assert_ne!(next, framework);
    assert_eq!(plane.wait_for_field(NODE, FRAMEWORK, next)["spec"]["unschedulable"], true);
}

#[test]
#[ignore = "make test-long"]
fn a_quarantined_machine_comes_back_quarantined_to_the_next_scheduler() {
    let machine = Machine::without_runtime();
    let site = Site::start(&machine);
    let Site { plane, mesos, .. } = &site;
    site.allow();
    let scheduler = site.start_scheduler(&[]);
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
    let _scheduler = site.start_scheduler(&[]);
    mesolet_daemon::tree::remove(&machine.dir().join("agent")).unwrap();
    mesos.start_agent();
    let after = plane.wait_for_condition(NODE, "Ready");
    assert_eq!((&after["spec"], &after["metadata"]["labels"]["team"]), (&before["spec"], &json!("db")));
}

#[test]
#[ignore = "make test-long"]
fn logs_outlast_the_idle_timeout_and_the_child_and_go_with_a_drain() {
    let machine = Machine::start(Runtime::Docker);
    let site = Site::start(&machine);
    let Site { plane, mesos, .. } = &site;
    site.allow();
    let _scheduler = site.start_scheduler(&["--executor-suicide-timeout=3s"]);
    let fail = |name: &str| {
        let containers = json!([{"sh": "echo it broke; exit 7"}]);
        let spec = json!({"restartPolicy": "Never", "automountServiceAccountToken": false, "containers": containers});
        site.apply(&[pod(name, spec)]);
        plane.wait_for_field(&format!("pod/{name}"), "/status/phase", "Failed");
        wait_for("its task to end", || states(mesos, name) == ["TASK_FAILED"]);
    };
    let why = |name: &str| {
        let output = machine.output(machine.mesolet(&["why", name, "--kubeconfig"]).arg(plane.kubeconfig()));
        output.success().stdout
    };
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

    fail("drained");
    let agent = mesos.ask("GET_AGENTS")["agents"][0]["agent_info"]["id"].take();
    mesos.call(&json!({"type": "DRAIN_AGENT", "drain_agent": {"agent_id": agent}}));
    wait_for("the executor to leave", || executors(mesos).is_empty());
    assert!(why("drained").contains("node1 no longer has its logs"));
}

#[test]
#[ignore = "make test-long"]
fn a_volume_that_was_never_published_is_destroyed_by_the_next_scheduler_and_no_other_is() {
    let machine = Machine::without_runtime();
    let site = Site::start(&machine);
    let plane = &site.plane;
    site.allow();
    plane.apply(include_str!("../../../../../deploy/storage-class.yaml"));
    let scheduler = site.start_scheduler(&["--role=db"]);
    let volumes = || Vec::from_iter(site.reservations().iter().map(|it| it["disk"]["persistence"]["id"].clone()));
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
    let _scheduler = site.start_scheduler(&["--role=db"]);
    wait_for("only the database's volume to be left", || volumes() == [json!(database)]);
}
