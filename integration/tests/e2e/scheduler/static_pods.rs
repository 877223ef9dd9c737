//! `--static-pods`, and the settings that every executor gets.

use mesolet_integration::*;
use serde_json::json;

use super::{Scheduler, once, states};

on_both_runtimes!(a_static_pod_runs_on_every_agent_and_follows_edits);

fn a_static_pod_runs_on_every_agent_and_follows_edits(machine: &Machine) {
    let mesos = machine.start_mesos(&["--hostname", NODE_NAME]);
    let write =
        |sh| machine.write("static/shipper.yaml", pod("shipper", json!({"containers": [{"sh": sh}]})).to_string());
    let path = write("sleep 3600");
    let scheduler = Scheduler::start(machine, &mesos, &["--static-pods", "static"]);
    let names = [format!("shipper-{NODE_NAME}"), "shipper-second-5052".to_owned()];
    scheduler.wait_until_running(&names[0]);

    machine.step("a new agent gets the static pod");
    // Two executors on one machine need a directory each.
    let variables = json!({"MESOLET_ROOT_DIR": "/var/lib/second"}).to_string();
    let _second = mesos.start_second_agent(&["--executor-environment-variables", &variables]);
    let runs = names.each_ref().map(|name| scheduler.wait_until_running(name));
    assert_ne!(runs[0]["task"]["agent"], runs[1]["task"]["agent"]);

    machine.step("an edit replaces the pod on each agent");
    write("sleep 7200");
    for (name, old) in names.iter().zip(&runs) {
        assert_eq!(scheduler.wait_until_replaced(name, old)["task"]["agent"], old["task"]["agent"]);
        machine.wait_for_container(name, "main");
    }
    machine.step("a removed manifest ends the pod on each agent");
    std::fs::remove_file(path).unwrap();
    wait_for("every task to end", || names.iter().all(|name| states(&mesos, name) == ["TASK_KILLED"; 2]));
}

#[test]
fn kubelet_settings_reach_new_and_running_executors() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&["--resources", "cpus:1.5;mem:700"]);
    let settings = |server| format!("kubelet:\n  root-dir: /var/lib/elsewhere\n  cluster-dns: [{server}]\n");
    machine.write("settings.yaml", settings("10.9.9.1"));
    let scheduler = Scheduler::start(&machine, &mesos, &["--settings", "settings.yaml"]);
    let resolver = |name| machine.exec(&machine.wait_for_container(name, "main"), "cat /etc/resolv.conf").stdout;
    machine.step("a new executor has the settings");
    scheduler.add("early", json!({"containers": [{}]}));
    let early = scheduler.wait_until_running("early");
    assert_eq!(early["task"]["summary"]["machine"]["capacity"], json!({"cpus": 1500, "memory": 700 << 20}));
    assert!(resolver("early").contains("10.9.9.1"));
    assert!(std::fs::exists(format!("/var/lib/elsewhere/pods/{}", early["uid"].as_str().unwrap())).unwrap());

    machine.step("a pod with a Secret waits for --allow-plaintext-secrets");
    let mut spec = once("[ $A = sesame ] && grep 10.9.9.2 /etc/resolv.conf");
    spec["containers"][0]["envFrom"] = json!([{"secretRef": {"name": "keys"}}]);
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"A": "sesame"}});
    machine.write("pods/user.yaml", format!("{}\n---\n{secret}", pod("user", spec)));
    let held = scheduler.wait_for("user", "/pending/outlook", "never");
    assert!(held["pending"]["message"].as_str().unwrap().contains("--allow-plaintext-secrets"), "{held}");

    machine.step("a running executor gets the next scheduler's settings");
    scheduler.process.signal(Signal::SIGTERM);
    scheduler.process.wait().success();
    machine.write("settings.yaml", settings("10.9.9.2"));
    let scheduler = Scheduler::start(&machine, &mesos, &["--settings", "settings.yaml", "--allow-plaintext-secrets"]);
    scheduler.wait_for("user", "/state", "succeeded");
    assert_eq!(scheduler.wait_until_running("early")["task"]["id"], early["task"]["id"]);
}
