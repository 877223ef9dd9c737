//! Starting, restarting and ending, and what the status says of each.

use mesolet_integration::{Machine, NODE_IP, on_both_runtimes};
use serde_json::json;

use super::site::{Site, until};

on_both_runtimes!(
    init_containers_sidecars_and_hooks_start_in_order,
    a_pod_ends_by_its_exit_codes_or_its_deadline,
    what_cannot_run_waits_with_a_reason,
);

fn init_containers_sidecars_and_hooks_start_in_order(machine: &Machine) {
    let site = Site::start(machine, &[]);
    let hook = format!("echo hook >>/t/order; {}; echo $WHO >>/t/order", until("hook"));
    site.run(
        "p",
        json!({
            "initContainers": [
                {"name": "init", "sh": format!("{}; echo init >>/t/order", until("init"))},
                {"name": "side", "restartPolicy": "Always",
                 "sh": format!("echo side >>/t/order; touch /t/up; {}; rm /t/crash; exit 4", until("crash")),
                 "startupProbe": {"exec": {"command": ["cat", "/t/up"]},
                                  "periodSeconds": 1, "timeoutSeconds": 60, "failureThreshold": 99}},
            ],
            "containers": [
                {"name": "zebra", "env": [{"name": "WHO", "value": "hooked"}],
                 "lifecycle": {"postStart": {"exec": {"command": ["sh", "-c", hook]}}}},
                {"name": "ant", "sh": "echo ant >>/t/order; exec sleep 3600"},
            ],
        }),
    );
    let initializing = json!({"state": {"waiting": {"reason": "PodInitializing"}}});
    site.expect(
        "p",
        json!({
            "phase": "Pending",
            "initContainerStatuses": [{"name": "init", "ready": false, "state": {"running": {}}}, initializing],
            "containerStatuses": [initializing],
            "conditions": [{"type": "Initialized", "status": "False", "reason": "ContainersNotInitialized",
                            "message": "containers with incomplete status: [init side]"}],
        }),
    );
    site.touch("p", "init");
    site.wait_for_file("p", "order", "init side hook");
    site.expect_of("p", "zebra", json!({"state": {"waiting": {}}, "started": false}));
    site.touch("p", "hook");
    site.wait_for_file("p", "order", "init side hook hooked ant");

    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];
    let status = site.expect("p", json!({
        "phase": "Running", "hostIP": NODE_IP, "podIP": "~.", "qosClass": "BestEffort",
        "conditions": conditions.map(|name| json!({"type": name, "status": "True"})),
        "initContainerStatuses": [{"name": "init", "ready": true, "state": {"terminated": {"reason": "Completed"}}}],
    }));
    let first = &status["containerStatuses"][0];
    assert_eq!([&first["name"], &first["image"]], ["ant", mesolet_integration::IMAGE]);
    for event in ["Normal Pulled: ", "Normal Created: ", "Normal Started: "] {
        assert_eq!(site.count_events("p", event), 4, "{event}");
    }

    site.touch("p", "crash");
    site.expect_of(
        "p",
        "side",
        json!({"restartCount": 1, "ready": true, "lastState": {"terminated": {"exitCode": 4}}}),
    );
    site.expect("p", json!({"podIP": status["podIP"], "containerStatuses": status["containerStatuses"]}));
    assert_eq!(site.read("p", "order"), "init side hook hooked ant side");
}

fn a_pod_ends_by_its_exit_codes_or_its_deadline(machine: &Machine) {
    let site = Site::start(machine, &[]);
    site.run(
        "job",
        json!({
            "restartPolicy": "OnFailure",
            "initContainers": [{"name": "side", "restartPolicy": "Always"}],
            "containers": [{"sh": "[ -e /t/tried ] || { touch /t/tried; exit 1; }"}],
        }),
    );
    site.run(
        "bad-init",
        json!({
            "restartPolicy": "Never", "initContainers": [{"name": "bad", "sh": "exit 9"}], "containers": [{}],
        }),
    );
    let from_logs = "FallbackToLogsOnError";
    site.run("messages", json!({"restartPolicy": "Never", "containers": [
        {"name": "file", "sh": "echo log; printf 'START%06000dEND' 0 >/why; exit 3",
         "terminationMessagePath": "/why", "terminationMessagePolicy": from_logs, "securityContext": {"runAsUser": 7}},
        {"name": "logs", "sh": "seq 100; exit 1", "terminationMessagePolicy": from_logs},
        {"name": "absent", "command": ["/no/such/program"]},
    ]}));
    site.run("late", json!({"containers": [{}]}));

    site.expect(
        "job",
        json!({
            "phase": "Succeeded",
            "containerStatuses": [{"restartCount": 1, "state": {"terminated": {"exitCode": 0, "reason": "Completed"}},
                                   "lastState": {"terminated": {"exitCode": 1, "reason": "Error"}}}],
            "initContainerStatuses": [{"state": {"terminated": {"exitCode": 137}}}],
            "conditions": [{"type": "Ready", "status": "False", "reason": "PodCompleted"},
                           {"type": "PodReadyToStartContainers", "status": "False"}],
        }),
    );
    site.expect(
        "bad-init",
        json!({
            "phase": "Failed",
            "initContainerStatuses": [{"state": {"terminated": {"exitCode": 9}}}],
            "containerStatuses": [{"state": {"waiting": {"reason": "PodInitializing"}}}],
        }),
    );
    let last_lines: String = (21..=100).map(|line| format!("{line}\n")).collect();
    site.expect(
        "messages",
        json!({"phase": "Failed", "containerStatuses": [
            {"name": "file", "state": {"terminated": {"exitCode": 3, "message": "0".repeat(4093) + "END"}}},
            {"name": "logs", "state": {"terminated": {"message": last_lines}}},
            {"name": "absent",
             "state": {"terminated": {"exitCode": 128, "reason": "StartError", "message": "~/no/such/program"}}},
        ]}),
    );

    site.expect("late", json!({"phase": "Running"}));
    site.run("late", json!({"activeDeadlineSeconds": 1, "containers": [{}]}));
    site.expect(
        "late",
        json!({
            "phase": "Failed", "reason": "DeadlineExceeded",
            "containerStatuses": [{"restartCount": 0, "state": {"terminated": {"exitCode": 137}}}],
        }),
    );
    site.wait_for_event("late", "Normal DeadlineExceeded: ");
}

fn what_cannot_run_waits_with_a_reason(machine: &Machine) {
    let site = Site::start(machine, &[]);
    site.run(
        "p",
        json!({"containers": [
            {"name": "crashing", "sh": "printf why >/dev/termination-log; exit 7"},
            {"name": "missing", "image": "localhost:1/absent:1"},
            {"name": "forbidden", "image": "localhost:1/absent:1", "imagePullPolicy": "Never"},
            {"name": "malformed", "image": "localhost:1/UPPER::case"},
        ]}),
    );
    site.run(
        "hook",
        json!({"restartPolicy": "Never", "containers": [
            {"lifecycle": {"postStart": {"exec": {"command": ["false"]}}}},
        ]}),
    );

    site.expect_of("p", "crashing", json!({
        "state": {"waiting": {"reason": "CrashLoopBackOff", "message": "~back-off 10s restarting failed container="}},
        "lastState": {"terminated": {"exitCode": 7, "message": "why"}},
        "restartCount": 1,
    }));
    site.wait_for_event("p", "Warning BackOff: Back-off restarting failed container crashing");
    site.expect_waiting("p", "missing", "ImagePullBackOff", "localhost:1/absent:1");
    site.wait_for_event("p", "Warning Failed: Error: ErrImagePull");
    site.wait_for_event("p", "Normal BackOff: Back-off pulling image");
    site.expect_waiting("p", "forbidden", "ErrImageNeverPull", "");
    site.expect_waiting("p", "malformed", "InvalidImageName", "");
    site.expect("p", json!({"phase": "Pending"}));

    site.expect(
        "hook",
        json!({"phase": "Failed", "containerStatuses": [{"state": {"terminated": {"exitCode": 137}}}]}),
    );
    site.wait_for_event("hook", "Warning FailedPostStartHook: ");
}
