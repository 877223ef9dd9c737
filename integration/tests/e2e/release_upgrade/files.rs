//! A scheduler with `--pods` is replaced, and upgrades the executor that its agent fetched from the released one.

use std::fs;
use std::path::Path;

use mesolet_integration::{Machine, Signal, http, on_both_runtimes, pod, wait_for};
use serde_json::{Value, json};

use super::{Fixtures, assert_each_ran_once, half_finished, install_new, released, wait_for_rollout};

const LISTEN: &str = "127.0.0.1:10251";

on_both_runtimes!(
    #[ignore = "make test-upgrade"]
    the_journal_opens_and_the_fetched_executor_is_upgraded
);

fn the_journal_opens_and_the_fetched_executor_is_upgraded(machine: &Machine) {
    machine.install(&released());
    let mesos = machine.start_mesos(&[]);
    let add = |name: &str, spec: Value| machine.write(format!("pods/{name}.yaml"), pod(name, spec).to_string());
    let start = || {
        let flags = ["--master", mesos.master(), "--pods", "pods", "--state-dir", "state", "--allow-plaintext-secrets"];
        machine.spawn(machine.mesolet(&["scheduler"]).args(flags))
    };
    let states = |name: &str| {
        let tasks = mesos.tasks().into_iter().filter(|task| task["name"] == format!("{name}.default"));
        Vec::from_iter(tasks.map(|task| task["state"].clone()))
    };
    let mut half = half_finished();
    let registry = machine.start_registry();
    half["imagePullSecrets"] = json!([{"name": "registry"}]);
    half["containers"][1]["image"] = registry.push("pulled:1").into();
    half["containers"][1]["ports"] = json!([{"containerPort": 80, "hostPort": 31000}]);
    let secret = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": "registry"}, "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": registry.docker_config()},
    });
    machine.write("pods/half.yaml", format!("{}\n---\n{secret}", pod("half", half)));
    add("job", json!({"restartPolicy": "Never", "containers": [{"sh": "true"}]}));
    let scheduler = start();
    let journal = || fs::read_to_string(machine.dir().join("state/journal.json")).unwrap_or_default();
    wait_for("the job's end", || journal().contains("completed"));
    wait_for("the other pod", || states("half") == ["TASK_RUNNING"]);
    let main = machine.wait_for_container("half", "main");
    let fixtures = Fixtures::new(machine.runtime());
    fixtures.copy("scheduler", &machine.dir().join("state"), &["journal.json"]);
    fixtures.copy("node", Path::new("/var/lib/kubelet"), &["images.json", "executor/runtime"]);
    let labels = Vec::from_iter(machine.containers().into_iter().map(|it| it.labels));
    fixtures.write("node/labels.json", format!("{:#}\n", json!(labels)));

    machine.step("the new scheduler reads the journal, and upgrades the executor");
    scheduler.signal(Signal::SIGTERM);
    scheduler.wait().success();
    let sha256 = install_new(machine);
    let scheduler = start();
    wait_for_rollout(LISTEN, 1, &sha256);
    add("later", json!({"containers": [{}]}));
    wait_for("a new pod on the same executor", || states("later") == ["TASK_RUNNING"]);
    assert_eq!(mesos.query("GET_EXECUTORS")["executors"].as_array().unwrap().len(), 1);
    assert_eq!([states("half"), states("job")], [["TASK_RUNNING"], ["TASK_FINISHED"]]);
    assert_eq!(machine.wait_for_container("half", "main"), main);
    assert_each_ran_once(&machine.exec(&main, "cat /scratch/runs").success().stdout);
    assert_eq!(http::get(LISTEN, "/readyz").unwrap().status, 200);

    machine.step("the new warden cleans up after the released supervisor");
    // The supervisor is still the released one, and the warden the new one.
    let child = machine.processes().into_iter().find(|it| it.has_arg("--role=child")).unwrap();
    drop(scheduler);
    machine.processes().into_iter().find(|it| it.pid == child.parent).unwrap().signal(Signal::SIGKILL);
    machine.assert_clean();
}
