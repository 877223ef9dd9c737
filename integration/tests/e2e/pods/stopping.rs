//! Hooks and signals when a pod is removed. The kubelet's unit tests cover their order and timing.

use mesolet_integration::{Machine, on_both_runtimes};
use serde_json::json;

use super::fixture::{IDLE, KubeletFixture};

on_both_runtimes!(pods_stop_gracefully);

fn pods_stop_gracefully(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    kubelet.run(
        "web",
        json!({"terminationGracePeriodSeconds": 600, "containers": [
            {"name": "server", "sh": format!("trap exit TERM; httpd -f -vv -p 80 -h /t 2>>/t/requests & {IDLE}"),
             "ports": [{"name": "web", "containerPort": 80}],
             "readinessProbe": {"tcpSocket": {"port": "web"}, "periodSeconds": 1},
             "lifecycle": {"postStart": {"sleep": {"seconds": 1}},
                           "preStop": {"httpGet": {"port": "web", "path": "/bye", "scheme": "HTTP"}}}},
        ]}),
    );
    kubelet.run(
        "stuck",
        json!({"terminationGracePeriodSeconds": 1, "containers": [{
            "sh": format!("trap 'echo term >/t/signal' TERM; echo up >/t/up; {IDLE}"),
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", "3600"]}}},
        }]}),
    );
    kubelet.wait_for_file("stuck", "up", "up");
    let pods = ["web", "stuck"];
    for pod in pods {
        kubelet.expect(pod, json!({"conditions": [{"type": "Ready", "status": "True"}]}));
    }
    pods.iter().for_each(|pod| kubelet.delete(pod));
    pods.iter().for_each(|pod| kubelet.wait_until_gone(pod));

    machine.check("an HTTP preStop hook is called", || {
        assert!(kubelet.read("web", "requests").contains("url:/bye"));
    });
    machine.check("a hook that outlasts the grace period is still followed by SIGTERM", || {
        assert_eq!(kubelet.read("stuck", "signal"), "term");
    });
    machine.check("no container is left", || {
        assert_eq!(machine.containers(), []);
    });
}
