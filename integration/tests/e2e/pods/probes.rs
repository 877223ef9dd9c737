//! Startup, liveness and readiness probes, of each kind.

use std::fs;
use std::net::TcpListener;

use mesolet_integration::{Machine, NODE_IP, on_both_runtimes, wait_for};
use serde_json::{Value, json};

use super::servers;
use super::site::{IDLE, Site};

on_both_runtimes!(each_probe_decides_by_its_thresholds, http_https_tcp_and_grpc_probes_pass_and_fail);

/// Every second, and with time to spare, unless it says otherwise.
fn often(mut probe: Value) -> Value {
    for (field, default) in [("periodSeconds", 1), ("timeoutSeconds", 60)] {
        probe.as_object_mut().unwrap().entry(field).or_insert(default.into());
    }
    probe
}

fn script(script: &str) -> Value {
    json!({"command": ["sh", "-c", script]})
}

fn each_probe_decides_by_its_thresholds(machine: &Machine) {
    let site = Site::start(machine, &[]);
    site.run(
        "slow",
        json!({"containers": [{
            "env": [{"name": "WORD", "value": "ready"}],
            "startupProbe": often(json!({"exec": script("echo not yet; [ -e /t/up ]"), "failureThreshold": 999})),
            "livenessProbe": {"exec": script("false"), "initialDelaySeconds": 600, "periodSeconds": 1},
            "readinessProbe": often(json!({"exec": script("echo '$(WORD)' >>/t/tries"), "successThreshold": 2})),
        }]}),
    );
    // Fails twice, passes, fails three times, and passes from then on.
    let sickly = "echo x >>/t/tries; case $$(($(wc -l </t/tries))) in [12456]) exit 1; esac";
    site.run(
        "sickly",
        json!({"restartPolicy": "OnFailure", "terminationGracePeriodSeconds": 60, "containers": [{
            "sh": format!("trap 'cp /t/tries /t/fatal; exit 0' TERM; {IDLE}"),
            "livenessProbe": often(json!({"exec": script(sickly)})),
        }]}),
    );
    let fatal = |exec| often(json!({"exec": exec, "failureThreshold": 1, "terminationGracePeriodSeconds": 1}));
    let mut hanging = fatal(script("sleep 3600"));
    hanging["timeoutSeconds"] = 1.into();
    site.run(
        "doomed",
        json!({"restartPolicy": "Never", "terminationGracePeriodSeconds": 600, "containers": [
            {"name": "hanging", "livenessProbe": hanging},
            {"name": "unstarted", "startupProbe": fatal(script("false"))},
        ]}),
    );
    site.run(
        "broken",
        json!({"containers": [{
            "livenessProbe": fatal(json!({"command": ["/no/such/program"]})),
            "readinessProbe": often(json!({"tcpSocket": {"port": "unnamed"}})),
        }]}),
    );

    wait_for("two failed startup probes", || site.count_events("slow", "Startup probe failed: not yet") >= 2);
    site.expect_of("slow", "main", json!({"state": {"running": {}}, "started": false, "ready": false}));
    assert_eq!(site.read("slow", "tries"), "");
    site.touch("slow", "up");
    site.expect_of("slow", "main", json!({"started": true, "ready": true, "restartCount": 0}));
    assert!(site.read("slow", "tries").starts_with("ready ready"));

    site.expect_of("sickly", "main", json!({"restartCount": 1, "lastState": {"terminated": {"exitCode": 0}}}));
    assert_eq!(site.read("sickly", "fatal"), "x x x x x x");
    site.wait_for_event("sickly", "Normal Killing: Container main failed liveness probe, will be restarted");

    site.expect("doomed", json!({"phase": "Failed"}));
    site.wait_for_event("doomed", "Warning Unhealthy: Liveness probe failed: command timed out");
    site.wait_for_event("doomed", "Normal Killing: Container unstarted failed startup probe");

    wait_for("two probes that cannot run", || site.count_events("broken", "Liveness probe errored") >= 2);
    site.wait_for_event("broken", "Readiness probe errored");
    site.expect_of("broken", "main", json!({"state": {"running": {}}, "restartCount": 0, "ready": false}));
    assert_eq!(site.count_events("slow", "Liveness"), 0);
}

fn http_https_tcp_and_grpc_probes_pass_and_fail(machine: &Machine) {
    let listen = |port| TcpListener::bind((NODE_IP, port)).unwrap();
    let _servers = (servers::https(listen(8443)), servers::grpc(listen(9000)), listen(9001));
    let site = Site::start(machine, &[]);
    let reply = r#"read -r method path rest; echo "$method $path" >>/t/requests
        while read -r line && [ ${#line} -gt 1 ]; do echo "$line" >>/t/requests; done
        case $path in /moved*) code=302;; *) code=$(cat /t/code);; esac
        printf 'HTTP/1.1 %s X\r\nLocation: /here\r\nContent-Length: 0\r\n\r\n' $code"#;
    fs::write(site.folder("web").join("reply"), reply).unwrap();
    let answer = |code: &str| machine.write(site.folder("web").join("code"), code);
    answer("204");
    let headers = json!([{"name": "Host", "value": "virtual.test"}]);
    site.run(
        "web",
        json!({"containers": [
            {"sh": "exec nc -ll -p 8080 -e sh /t/reply", "ports": [{"name": "web", "containerPort": 8080}],
             "readinessProbe": often(json!({"httpGet": {"port": "web", "path": "moved?deep=1", "httpHeaders": headers},
                                            "failureThreshold": 1}))},
            {"name": "tcp", "sh": format!("httpd -p 81; httpd -p 127.0.0.1:82; echo up >/t/up; {IDLE}"),
             "startupProbe": often(json!({"tcpSocket": {"port": 81}, "failureThreshold": 999})),
             "readinessProbe": often(json!({"tcpSocket": {"port": 82}}))},
        ]}),
    );
    let https = |path| json!({"scheme": "HTTPS", "port": 8443, "path": path});
    site.run(
        "host",
        json!({"hostNetwork": true, "containers": [
            {"name": "https", "startupProbe": often(json!({"httpGet": https("/ok")})),
             "lifecycle": {"postStart": {"httpGet": https("/any-answer-will-do")}},
             "livenessProbe": often(json!({"httpGet": {"port": 9001}, "timeoutSeconds": 1, "failureThreshold": 999})),
             "readinessProbe": often(json!({"httpGet": https("/absent")}))},
            {"name": "grpc", "startupProbe": often(json!({"grpc": {"port": 9000}})),
             "lifecycle": {"postStart": {"httpGet": {"scheme": "HTTPS", "port": 9000}}},
             "livenessProbe": often(json!({"grpc": {"port": 9001}, "timeoutSeconds": 1, "failureThreshold": 999})),
             "readinessProbe": often(json!({"grpc": {"port": 9000, "service": "down"}}))},
        ]}),
    );

    site.expect_of("web", "main", json!({"ready": true}));
    let requests = site.read("web", "requests");
    for part in ["GET /moved?deep=1", "GET /here", "Host: virtual.test", "User-Agent: kube-probe/1.34"] {
        assert!(requests.contains(part), "{part} is not in {requests}");
    }
    answer("503");
    site.expect_of("web", "main", json!({"ready": false}));
    site.wait_for_event("web", "Warning Unhealthy: Readiness probe failed: HTTP probe failed with statuscode: 503");
    answer("399");
    site.expect_of("web", "main", json!({"ready": true, "restartCount": 0}));
    site.wait_for_file("web", "up", "up");
    site.wait_for_event("web", ":82: connect: connection refused");
    site.expect(
        "web",
        json!({
            "containerStatuses": [{"name": "tcp", "started": true, "ready": false}],
            "conditions": [{"type": "Ready", "message": "containers with unready status: [tcp]"}],
        }),
    );

    site.wait_for_event("host", "Readiness probe failed: HTTP probe failed with statuscode: 404");
    site.wait_for_event("host", "Readiness probe failed: service unhealthy (responded with \"NOT_SERVING\")");
    site.wait_for_event(
        "host",
        &format!("Liveness probe failed: Get \"http://{NODE_IP}:9001/\": context deadline exceeded"),
    );
    site.wait_for_event("host", "Liveness probe failed: timeout: ");
    site.wait_for_event("host", "Warning LifecycleHTTPFallback: ");
    let probed = |name| json!({"name": name, "started": true, "ready": false, "restartCount": 0});
    site.expect("host", json!({"podIP": NODE_IP, "containerStatuses": [probed("https"), probed("grpc")]}));
}
