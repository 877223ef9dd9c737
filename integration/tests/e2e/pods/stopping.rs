//! What happens between a pod's removal and its end.

use mesolet_integration::{Machine, on_both_runtimes};
use serde_json::json;

use super::site::{IDLE, Site, until};

on_both_runtimes!(hooks_signals_and_sidecars_take_their_turns_within_the_grace_period);

fn hooks_signals_and_sidecars_take_their_turns_within_the_grace_period(machine: &Machine) {
    let site = Site::start(machine, &[]);
    let polite =
        |name: &str, first: &str| format!("trap '{first}; echo {name} >>/t/order; exit' TERM; echo up >>/t/up; {IDLE}");
    let hook = format!("echo hook >>/t/order; {}; echo hooked >>/t/order; exit 1", until("hook"));
    site.run("order", json!({
        "terminationGracePeriodSeconds": 600,
        "initContainers": [
            {"name": "first", "restartPolicy": "Always", "sh": polite("first", ":")},
            {"name": "second", "restartPolicy": "Always", "sh": polite("second", "sleep 0.5")},
        ],
        "containers": [{"sh": polite("main", ":"), "lifecycle": {"preStop": {"exec": {"command": ["sh", "-c", hook]}}}}],
    }));
    site.run("web", json!({"terminationGracePeriodSeconds": 600, "containers": [
        {"name": "server", "sh": format!("trap exit TERM; httpd -f -vv -p 80 -h /t 2>>/t/requests & {IDLE}"),
         "ports": [{"name": "web", "containerPort": 80}],
         "readinessProbe": {"tcpSocket": {"port": "web"}, "periodSeconds": 1},
         "lifecycle": {"postStart": {"sleep": {"seconds": 1}},
                       "preStop": {"httpGet": {"port": "web", "path": "/bye", "scheme": "HTTP"}}}},
        {"name": "sleeper", "sh": format!("trap 'date +%s >/t/term; exit' TERM; echo up >/t/up; {IDLE}"),
         "livenessProbe": {"exec": {"command": ["test", "!", "-e", "/t/dying"]}, "periodSeconds": 1, "timeoutSeconds": 60},
         "lifecycle": {"preStop": {"sleep": {"seconds": 3}}}},
    ]}));
    site.run(
        "deaf",
        json!({"terminationGracePeriodSeconds": 1, "containers": [{
            "sh": format!("trap 'echo term >/t/heard' TERM; echo up >/t/up; {IDLE}"),
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", "3600"]}}},
        }]}),
    );
    site.run(
        "unborn",
        json!({
            "terminationGracePeriodSeconds": 600,
            "volumes": [{"name": "v", "secret": {"secretName": "absent"}}],
            "containers": [{"volumeMounts": [{"name": "v", "mountPath": "/v"}]}],
        }),
    );
    for (pod, up) in [("order", "up up up"), ("web", "up"), ("deaf", "up")] {
        site.wait_for_file(pod, "up", up);
        site.expect(pod, json!({"conditions": [{"type": "Ready", "status": "True"}]}));
    }
    site.wait_for_event("unborn", "Warning FailedMount: ");

    let removed = jiff::Timestamp::now().as_second();
    let pods = ["order", "web", "deaf", "unborn"];
    pods.iter().for_each(|pod| site.delete(pod));
    site.wait_for_event("web", "Normal Killing: Stopping container sleeper");
    site.touch("web", "dying");
    site.wait_for_file("order", "order", "hook");
    site.touch("order", "hook");
    pods.iter().for_each(|pod| site.wait_until_gone(pod));

    assert_eq!(site.read("order", "order"), "hook hooked main second first");
    site.wait_for_event("order", "Warning FailedPreStopHook: ");
    assert!(site.read("web", "requests").contains("url:/bye"));
    assert!(site.read("web", "term").parse::<i64>().unwrap() >= removed + 3, "SIGTERM came before the sleep's end");
    assert_eq!(site.count_events("web", "Liveness probe failed"), 0);
    assert_eq!(site.read("deaf", "heard"), "term");
    assert_eq!(machine.containers(), []);
}
