//! What happens between a pod's removal and its end.

use mesolet_integration::{Machine, on_both_runtimes};
use serde_json::json;

use super::fixture::{IDLE, KubeletFixture, wait_script};

on_both_runtimes!(pods_stop_gracefully);

fn pods_stop_gracefully(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    let records_term =
        |name: &str, first: &str| format!("trap '{first}; echo {name} >>/t/order; exit' TERM; echo up >>/t/up; {IDLE}");
    let hook = format!("echo hook >>/t/order; {}; echo hooked >>/t/order; exit 1", wait_script("hook"));
    kubelet.run("order", json!({
        "terminationGracePeriodSeconds": 600,
        "initContainers": [
            {"name": "first", "restartPolicy": "Always", "sh": records_term("first", ":")},
            {"name": "second", "restartPolicy": "Always", "sh": records_term("second", "sleep 0.5")},
        ],
        "containers": [{"sh": records_term("main", ":"), "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", hook]}}}}],
    }));
    kubelet.run("web", json!({"terminationGracePeriodSeconds": 600, "containers": [
        {"name": "server", "sh": format!("trap exit TERM; httpd -f -vv -p 80 -h /t 2>>/t/requests & {IDLE}"),
         "ports": [{"name": "web", "containerPort": 80}],
         "readinessProbe": {"tcpSocket": {"port": "web"}, "periodSeconds": 1},
         "lifecycle": {"postStart": {"sleep": {"seconds": 1}},
                       "preStop": {"httpGet": {"port": "web", "path": "/bye", "scheme": "HTTP"}}}},
        {"name": "sleeper", "sh": format!("trap 'date +%s >/t/term; exit' TERM; echo up >/t/up; {IDLE}"),
         "livenessProbe": {"exec": {"command": ["test", "!", "-e", "/t/dying"]}, "periodSeconds": 1, "timeoutSeconds": 60},
         "lifecycle": {"preStop": {"sleep": {"seconds": 3}}}},
    ]}));
    kubelet.run(
        "stuck",
        json!({"terminationGracePeriodSeconds": 1, "containers": [{
            "sh": format!("trap 'echo term >/t/signal' TERM; echo up >/t/up; {IDLE}"),
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", "3600"]}}},
        }]}),
    );
    kubelet.run(
        "unmounted",
        json!({
            "terminationGracePeriodSeconds": 600,
            "volumes": [{"name": "v", "secret": {"secretName": "absent"}}],
            "containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
        }),
    );
    for (pod, up) in [("order", "up up up"), ("web", "up"), ("stuck", "up")] {
        kubelet.wait_for_file(pod, "up", up);
        kubelet.expect(pod, json!({"conditions": [{"type": "Ready", "status": "True"}]}));
    }
    kubelet.wait_for_event("unmounted", "Warning FailedMount: ");

    let removed = jiff::Timestamp::now().as_second();
    let pods = ["order", "web", "stuck", "unmounted"];
    pods.iter().for_each(|pod| kubelet.delete(pod));
    kubelet.wait_for_event("web", "Normal Killing: Stopping container sleeper");
    kubelet.touch("web", "dying");
    kubelet.wait_for_file("order", "order", "hook");
    kubelet.touch("order", "hook");
    pods.iter().for_each(|pod| kubelet.wait_until_gone(pod));

    machine.check("the preStop hook comes first, then the main container, then sidecars in reverse", || {
        assert_eq!(kubelet.read("order", "order"), "hook hooked main second first");
    });
    machine.check("a failed preStop hook is an event", || {
        kubelet.wait_for_event("order", "Warning FailedPreStopHook: ");
    });
    machine.check("an HTTP preStop hook is called", || {
        assert!(kubelet.read("web", "requests").contains("url:/bye"));
    });
    machine.check("a sleep hook delays SIGTERM", || {
        assert!(
            kubelet.read("web", "term").parse::<i64>().unwrap() >= removed + 3,
            "SIGTERM came before the sleep's end"
        );
    });
    machine.check("liveness probes stop when the pod is deleted", || {
        assert_eq!(kubelet.count_events("web", "Liveness probe failed"), 0);
    });
    machine.check("a hook that outlasts the grace period is still followed by SIGTERM", || {
        assert_eq!(kubelet.read("stuck", "signal"), "term");
    });
    machine.check("no container is left", || {
        assert_eq!(machine.containers(), []);
    });
}
