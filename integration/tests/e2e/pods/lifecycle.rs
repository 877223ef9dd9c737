//! Starting, restarting and ending, and what the status says of each.

use mesolet_integration::{Machine, NODE_IP, on_both_runtimes};
use serde_json::json;

use super::fixture::{KubeletFixture, wait_script};

on_both_runtimes!(
    init_containers_sidecars_and_hooks_start_in_order,
    a_pod_ends_by_its_exit_codes_or_its_deadline,
    a_container_that_cannot_run_has_the_reason_in_its_status,
);

fn init_containers_sidecars_and_hooks_start_in_order(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    let hook = format!("echo hook >>/t/order; {}; echo $WHO >>/t/order", wait_script("hook"));
    kubelet.run(
        "p",
        json!({
            "initContainers": [
                {"name": "init", "sh": format!("{}; echo init >>/t/order", wait_script("init"))},
                {"name": "side", "restartPolicy": "Always",
                 "sh": format!("echo side >>/t/order; touch /t/up; {}; rm /t/crash; exit 4", wait_script("crash")),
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
    machine.step("containers wait for the init containers");
    let initializing = json!({"state": {"waiting": {"reason": "PodInitializing"}}});
    kubelet.expect(
        "p",
        json!({
            "phase": "Pending",
            "initContainerStatuses": [{"name": "init", "ready": false, "state": {"running": {}}}, initializing],
            "containerStatuses": [initializing],
            "conditions": [{"type": "Initialized", "status": "False", "reason": "ContainersNotInitialized",
                            "message": "containers with incomplete status: [init side]"}],
        }),
    );
    machine.step("a postStart hook delays the next container");
    kubelet.touch("p", "init");
    kubelet.wait_for_file("p", "order", "init side hook");
    kubelet.expect_container("p", "zebra", json!({"state": {"waiting": {}}, "started": false}));
    kubelet.touch("p", "hook");
    kubelet.wait_for_file("p", "order", "init side hook hooked ant");

    machine.step("the running pod has its conditions and events");
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];
    let status = kubelet.expect("p", json!({
        "phase": "Running", "hostIP": NODE_IP, "podIP": "~.", "qosClass": "BestEffort",
        "conditions": conditions.map(|name| json!({"type": name, "status": "True"})),
        "initContainerStatuses": [{"name": "init", "ready": true, "state": {"terminated": {"reason": "Completed"}}}],
    }));
    let first = &status["containerStatuses"][0];
    assert_eq!([&first["name"], &first["image"]], ["ant", mesolet_integration::IMAGE]);
    for event in ["Normal Pulled: ", "Normal Created: ", "Normal Started: "] {
        assert_eq!(kubelet.count_events("p", event), 4, "{event}");
    }

    machine.step("a crashed sidecar restarts alone");
    kubelet.touch("p", "crash");
    kubelet.expect_container(
        "p",
        "side",
        json!({"restartCount": 1, "ready": true, "lastState": {"terminated": {"exitCode": 4}}}),
    );
    kubelet.expect("p", json!({"podIP": status["podIP"], "containerStatuses": status["containerStatuses"]}));
    assert_eq!(kubelet.read("p", "order"), "init side hook hooked ant side");
}

fn a_pod_ends_by_its_exit_codes_or_its_deadline(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    kubelet.run(
        "job",
        json!({
            "restartPolicy": "OnFailure",
            "initContainers": [{"name": "side", "restartPolicy": "Always"}],
            "containers": [{"sh": "[ -e /t/tried ] || { touch /t/tried; exit 1; }"}],
        }),
    );
    kubelet.run(
        "bad-init",
        json!({
            "restartPolicy": "Never", "initContainers": [{"name": "bad", "sh": "exit 9"}], "containers": [{}],
        }),
    );
    let from_logs = "FallbackToLogsOnError";
    kubelet.run("messages", json!({"restartPolicy": "Never", "containers": [
        {"name": "file", "sh": "echo log; printf 'START%06000dEND' 0 >/why; exit 3",
         "terminationMessagePath": "/why", "terminationMessagePolicy": from_logs, "securityContext": {"runAsUser": 7}},
        {"name": "logs", "sh": "seq 100; exit 1", "terminationMessagePolicy": from_logs},
        {"name": "absent", "command": ["/no/such/program"]},
    ]}));
    kubelet.run("late", json!({"containers": [{}]}));

    machine.check("OnFailure restarts a container until it succeeds, and then stops the sidecar", || {
        kubelet.expect(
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
    });
    machine.check("a failed init container fails the pod", || {
        kubelet.expect(
            "bad-init",
            json!({
                "phase": "Failed",
                "initContainerStatuses": [{"state": {"terminated": {"exitCode": 9}}}],
                "containerStatuses": [{"state": {"waiting": {"reason": "PodInitializing"}}}],
            }),
        );
    });
    machine.check("termination messages come from the file, the log, or the runtime", || {
        let last_lines: String = (21..=100).map(|line| format!("{line}\n")).collect();
        kubelet.expect(
            "messages",
            json!({"phase": "Failed", "containerStatuses": [
                {"name": "file", "state": {"terminated": {"exitCode": 3, "message": "0".repeat(4093) + "END"}}},
                {"name": "logs", "state": {"terminated": {"message": last_lines}}},
                {"name": "absent",
                 "state": {"terminated": {"exitCode": 128, "reason": "StartError", "message": "~/no/such/program"}}},
            ]}),
        );
    });

    machine.check("an active deadline fails a running pod", || {
        kubelet.expect("late", json!({"phase": "Running"}));
        kubelet.run("late", json!({"activeDeadlineSeconds": 1, "containers": [{}]}));
        kubelet.expect(
            "late",
            json!({
                "phase": "Failed", "reason": "DeadlineExceeded",
                "containerStatuses": [{"restartCount": 0, "state": {"terminated": {"exitCode": 137}}}],
            }),
        );
        kubelet.wait_for_event("late", "Normal DeadlineExceeded: ");
    });
}

fn a_container_that_cannot_run_has_the_reason_in_its_status(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    kubelet.run(
        "p",
        json!({"containers": [
            {"name": "crashing", "sh": "printf why >/dev/termination-log; exit 7"},
            {"name": "missing", "image": "localhost:1/absent:1"},
            {"name": "forbidden", "image": "localhost:1/absent:1", "imagePullPolicy": "Never"},
            {"name": "malformed", "image": "localhost:1/UPPER::case"},
        ]}),
    );
    kubelet.run(
        "hook",
        json!({"restartPolicy": "Never", "containers": [
            {"lifecycle": {"postStart": {"exec": {"command": ["false"]}}}},
        ]}),
    );

    machine.check("a crashing container is in CrashLoopBackOff", || {
        kubelet.expect_container("p", "crashing", json!({
            "state": {"waiting": {"reason": "CrashLoopBackOff", "message": "~back-off 10s restarting failed container="}},
            "lastState": {"terminated": {"exitCode": 7, "message": "why"}},
            "restartCount": 1,
        }));
        kubelet.wait_for_event("p", "Warning BackOff: Back-off restarting failed container crashing");
    });
    machine.check("a failed pull gives ImagePullBackOff", || {
        kubelet.expect_waiting("p", "missing", "ImagePullBackOff", "localhost:1/absent:1");
        kubelet.wait_for_event("p", "Warning Failed: Error: ErrImagePull");
        kubelet.wait_for_event("p", "Normal BackOff: Back-off pulling image");
    });
    machine.check("a missing image under the policy Never gives ErrImageNeverPull", || {
        kubelet.expect_waiting("p", "forbidden", "ErrImageNeverPull", "");
    });
    machine.check("a malformed image name gives InvalidImageName", || {
        kubelet.expect_waiting("p", "malformed", "InvalidImageName", "");
    });
    machine.check("the pod is Pending while a container has never run", || {
        kubelet.expect("p", json!({"phase": "Pending"}));
    });

    machine.check("a failed postStart hook kills its container", || {
        kubelet.expect(
            "hook",
            json!({"phase": "Failed", "containerStatuses": [{"state": {"terminated": {"exitCode": 137}}}]}),
        );
        kubelet.wait_for_event("hook", "Warning FailedPostStartHook: ");
    });
}
