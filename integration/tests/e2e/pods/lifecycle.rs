//! The parts of a container's start and end that need a real runtime. The kubelet's unit tests cover the order of
//! starts, restarts and deadlines, on a fake one.

use mesolet_integration::{Machine, on_both_runtimes};
use serde_json::json;

use super::fixture::KubeletFixture;

on_both_runtimes!(a_post_start_hook_runs_in_its_container, termination_messages_have_each_source);

fn a_post_start_hook_runs_in_its_container(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    for (name, script) in [("passing", "echo $WHO >/t/hook"), ("failing", "false")] {
        let hook = json!({"postStart": {"exec": {"command": ["sh", "-c", script]}}});
        let main = json!({"env": [{"name": "WHO", "value": "hooked"}], "lifecycle": hook});
        kubelet.run(name, json!({"restartPolicy": "Never", "containers": [main]}));
    }
    machine.check("the hook has its container's environment", || kubelet.wait_for_file("passing", "hook", "hooked"));
    machine.check("a failed hook kills its container", || {
        let killed = json!({"state": {"terminated": {"exitCode": 137}}});
        kubelet.expect("failing", json!({"phase": "Failed", "containerStatuses": [killed]}));
        kubelet.wait_for_event("failing", "Warning FailedPostStartHook: ");
    });
}

fn termination_messages_have_each_source(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    let from_logs = "FallbackToLogsOnError";
    kubelet.run("p", json!({"restartPolicy": "Never", "containers": [
        {"name": "file", "sh": "echo log; printf 'START%06000dEND' 0 >/why; exit 3",
         "terminationMessagePath": "/why", "terminationMessagePolicy": from_logs, "securityContext": {"runAsUser": 7}},
        {"name": "logs", "sh": "seq 100; exit 1", "terminationMessagePolicy": from_logs},
        {"name": "absent", "command": ["/no/such/program"]},
    ]}));
    kubelet.expect("p", json!({"phase": "Failed"}));
    let expect_end =
        |container, end| _ = kubelet.expect_container("p", container, json!({"state": {"terminated": end}}));

    machine.check("the message is the end of the file, which any user can write", || {
        expect_end("file", json!({"exitCode": 3, "message": "0".repeat(4093) + "END"}));
    });
    machine.check("the message falls back to the last lines of the log", || {
        let last_lines: String = (21..=100).map(|line| format!("{line}\n")).collect();
        expect_end("logs", json!({"message": last_lines}));
    });
    machine.check("a failed start has the runtime's message", || {
        expect_end("absent", json!({"exitCode": 128, "reason": "StartError", "message": "~/no/such/program"}));
    });
}
