//! `--log-format json`.

use std::fs;

use mesolet_integration::{IMAGE, Machine, Runtime, wait_for};
use serde_json::{Value, json};

/// The complete lines of a log, parsed.
fn lines(log: &str) -> Vec<Value> {
    let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    whole.map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"))).collect()
}

#[test]
fn the_scheduler_and_the_executor_log_pod_and_task_as_fields() {
    let machine = Machine::start(Runtime::Cri);
    let mesos = machine.start_mesos(&[]);
    let spec = json!({"containers": [{"name": "c", "image": IMAGE, "command": ["sleep", "600"]}]});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec});
    machine.write("pods/web.json", pod.to_string());
    let flags = ["--log-format=json", "scheduler", "--pods=pods", "--master", mesos.master(), "--executor-path"];
    let scheduler = machine.spawn(machine.mesolet(&flags).arg(machine.binary()));
    scheduler.wait_for_stderr("TASK_RUNNING");

    let task = mesos.tasks().remove(0);
    let id = |name: &str| task[name]["value"].as_str().unwrap();
    let sandbox =
        ["slaves", id("agent_id"), "frameworks", id("framework_id"), "executors", id("executor_id")].join("/");
    let executor = wait_for("the kubelet's lines", || {
        let log = fs::read_to_string(machine.dir().join(format!("agent/{sandbox}/runs/latest/stderr"))).unwrap();
        // Mesos's containerizer writes this before it starts the executor, when it makes a mount namespace.
        log.contains("Started: ").then(|| log.strip_prefix("Marked '/' as rslave\n").unwrap_or(&log).to_owned())
    });
    for log in [scheduler.stderr(), executor] {
        let mut lines = lines(&log);
        assert!(lines.iter().all(|line| ["time", "level", "message"].iter().all(|key| line[key].is_string())), "{log}");
        lines.retain(|line| line.to_string().contains("web") && !line.to_string().contains("pending"));
        assert!(lines.len() > 1, "{log}");
        assert!(lines.iter().all(|line| line["pod"] == "default/web" && line["task"] == id("task_id")), "{log}");
    }
}

#[test]
fn a_fatal_error_is_logged_as_json() {
    let machine = Machine::without_runtime();
    let refused =
        machine.output(machine.mesolet(&["scheduler", "--log-format=json", "--master=m", "--pods=p", "--node-ip=::1"]));
    assert_eq!(lines(&refused.expect_code(1).stderr)[0]["level"], "error");
}
