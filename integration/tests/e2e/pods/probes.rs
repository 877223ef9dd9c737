//! Startup, liveness and readiness probes, of each kind.

use std::fs;
use std::net::TcpListener;

use mesolet_integration::{Machine, NODE_IP, on_both_runtimes, wait_for};
use serde_json::{Value, json};

use super::fixture::{IDLE, KubeletFixture};
use super::servers;

on_both_runtimes!(exec_probes_run_in_the_container, http_https_tcp_and_grpc_probes_pass_and_fail);

/// Gives a probe a period of one second and a long timeout, unless it has its own.
fn frequent(mut probe: Value) -> Value {
    for (field, default) in [("periodSeconds", 1), ("timeoutSeconds", 60)] {
        probe.as_object_mut().unwrap().entry(field).or_insert(default.into());
    }
    probe
}

fn script(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

fn exec_probes_run_in_the_container(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    kubelet.run(
        "slow",
        json!({"containers": [{
            "env": [{"name": "WORD", "value": "ready"}],
            "startupProbe": frequent(json!({"exec": script("echo not yet; [ -e /t/up ]"), "failureThreshold": 999})),
            "readinessProbe": frequent(json!({"exec": script("echo '$(WORD)' >>/t/tries"), "successThreshold": 2})),
        }]}),
    );
    let fatal = |exec| frequent(json!({"exec": exec, "failureThreshold": 1, "terminationGracePeriodSeconds": 1}));
    let mut hanging = fatal(script("sleep 3600"));
    hanging["timeoutSeconds"] = 1.into();
    kubelet.run(
        "killed",
        json!({"restartPolicy": "Never", "terminationGracePeriodSeconds": 600, "containers": [
            {"name": "hanging", "livenessProbe": hanging},
        ]}),
    );
    kubelet.run(
        "broken",
        json!({"containers": [{
            "livenessProbe": fatal(json!({"command": ["/no/such/program"]})),
            "readinessProbe": frequent(json!({"tcpSocket": {"port": "unnamed"}})),
        }]}),
    );

    machine.check("a startup probe delays the readiness probe", || {
        wait_for("two failed startup probes", || kubelet.count_events("slow", "Startup probe failed: not yet") >= 2);
        kubelet.expect_container("slow", "main", json!({"state": {"running": {}}, "started": false, "ready": false}));
        assert_eq!(kubelet.read("slow", "tries"), "");
        kubelet.touch("slow", "up");
        kubelet.expect_container("slow", "main", json!({"started": true, "ready": true, "restartCount": 0}));
        assert!(kubelet.read("slow", "tries").starts_with("ready ready"));
    });

    machine.check("a liveness probe that times out kills its container", || {
        kubelet.expect("killed", json!({"phase": "Failed"}));
        kubelet.wait_for_event("killed", "Warning Unhealthy: Liveness probe failed: command timed out");
    });

    machine.check("a probe that cannot run restarts nothing", || {
        wait_for("two probes that cannot run", || kubelet.count_events("broken", "Liveness probe errored") >= 2);
        kubelet.wait_for_event("broken", "Readiness probe errored");
        kubelet.expect_container(
            "broken",
            "main",
            json!({"state": {"running": {}}, "restartCount": 0, "ready": false}),
        );
    });
}

fn http_https_tcp_and_grpc_probes_pass_and_fail(machine: &Machine) {
    let listen = |port| TcpListener::bind((NODE_IP, port)).unwrap();
    let _servers = (servers::https(listen(8443)), servers::grpc(listen(9000)), listen(9001));
    let kubelet = KubeletFixture::start(machine, &[]);
    let reply = r#"read -r method path rest; echo "$method $path" >>/t/requests
        while read -r line && [ ${#line} -gt 1 ]; do echo "$line" >>/t/requests; done
        case $path in /moved*) code=302;; *) code=$(cat /t/code);; esac
        printf 'HTTP/1.1 %s X\r\nLocation: /here\r\nContent-Length: 0\r\n\r\n' $code"#;
    fs::write(kubelet.folder("web").join("reply"), reply).unwrap();
    let answer = |code: &str| machine.write(kubelet.folder("web").join("code"), code);
    answer("204");
    let headers = json!([{"name": "Host", "value": "virtual.test"}]);
    kubelet.run(
        "web",
        json!({"containers": [
            {"sh": "exec nc -ll -p 8080 -e sh /t/reply", "ports": [{"name": "web", "containerPort": 8080}],
             "readinessProbe": frequent(json!({"httpGet": {"port": "web", "path": "moved?deep=1", "httpHeaders": headers},
                                            "failureThreshold": 1}))},
            {"name": "tcp", "sh": format!("httpd -p 81; httpd -p 127.0.0.1:82; echo up >/t/up; {IDLE}"),
             "startupProbe": frequent(json!({"tcpSocket": {"port": 81}, "failureThreshold": 999})),
             "readinessProbe": frequent(json!({"tcpSocket": {"port": 82}}))},
        ]}),
    );
    let https = |path| json!({"scheme": "HTTPS", "port": 8443, "path": path});
    kubelet.run(
        "host",
        json!({"hostNetwork": true, "containers": [
            {"name": "https", "startupProbe": frequent(json!({"httpGet": https("/ok")})),
             "lifecycle": {"postStart": {"httpGet": https("/any-answer-will-do")}},
             "livenessProbe": frequent(json!({"httpGet": {"port": 9001}, "timeoutSeconds": 1, "failureThreshold": 999})),
             "readinessProbe": frequent(json!({"httpGet": https("/absent")}))},
            {"name": "grpc", "startupProbe": frequent(json!({"grpc": {"port": 9000}})),
             "lifecycle": {"postStart": {"httpGet": {"scheme": "HTTPS", "port": 9000}}},
             "livenessProbe": frequent(json!({"grpc": {"port": 9001}, "timeoutSeconds": 1, "failureThreshold": 999})),
             "readinessProbe": frequent(json!({"grpc": {"port": 9000, "service": "down"}}))},
        ]}),
    );

    machine.check("an HTTP probe sends its headers, follows a redirect, and goes by the status code", || {
        kubelet.expect_container("web", "main", json!({"ready": true}));
        let requests = kubelet.read("web", "requests");
        for part in ["GET /moved?deep=1", "GET /here", "Host: virtual.test", "User-Agent: kube-probe/1.34"] {
            assert!(requests.contains(part), "{part} is not in {requests}");
        }
        answer("503");
        kubelet.expect_container("web", "main", json!({"ready": false}));
        kubelet
            .wait_for_event("web", "Warning Unhealthy: Readiness probe failed: HTTP probe failed with statuscode: 503");
        answer("399");
        kubelet.expect_container("web", "main", json!({"ready": true, "restartCount": 0}));
    });
    machine.check("a TCP probe connects to the pod's address", || {
        kubelet.wait_for_file("web", "up", "up");
        kubelet.wait_for_event("web", ":82: connect: connection refused");
        kubelet.expect(
            "web",
            json!({
                "containerStatuses": [{"name": "tcp", "started": true, "ready": false}],
                "conditions": [{"type": "Ready", "message": "containers with unready status: [tcp]"}],
            }),
        );
    });

    machine.check("an HTTPS probe goes by the status code", || {
        kubelet.wait_for_event("host", "Readiness probe failed: HTTP probe failed with statuscode: 404");
    });
    machine.check("a gRPC probe goes by the serving status", || {
        kubelet.wait_for_event("host", "Readiness probe failed: service unhealthy (responded with \"NOT_SERVING\")");
    });
    machine.check("HTTP and gRPC probes time out", || {
        kubelet.wait_for_event(
            "host",
            &format!("Liveness probe failed: Get \"http://{NODE_IP}:9001/\": context deadline exceeded"),
        );
        kubelet.wait_for_event("host", "Liveness probe failed: timeout: ");
    });
    machine.check("an HTTPS hook falls back to HTTP", || {
        kubelet.wait_for_event("host", "Warning LifecycleHTTPFallback: ");
    });
    machine.check("HTTPS and gRPC startup probes pass on the host's network", || {
        let probed = |name| json!({"name": name, "started": true, "ready": false, "restartCount": 0});
        kubelet.expect("host", json!({"podIP": NODE_IP, "containerStatuses": [probed("https"), probed("grpc")]}));
    });
}
