//! The kubelet's HTTPS server, on a standalone kubelet beside a real API server.

mod access;
mod autoscaler;
mod client;
mod logs;
mod stats;
mod streams;

use std::path::Path;

use mesolet_integration::{ControlPlane, Kubelet, Machine, NODE_IP, NODE_NAME, Runtime, pod, wait_for};
use serde_json::{Value, json};

use self::client::Client;

/// One control plane serves all the checks, because it takes longer to start than they take to run.
fn serves(machine: &Machine) {
    let plane = machine.start_control_plane();
    let kubelet =
        start_node(machine, &plane, &["--cadvisor-port=4194", "--authorization-webhook-cache-unauthorized-ttl=0s"]);
    let admin = Client::with_certificate(&plane, &plane.certificate_for("admin", Some("system:masters"), &[]));
    // The order matters: each group of checks also looks at the pods that the earlier groups created.
    logs::check(machine, &plane);
    stats::check(machine, &plane, &admin);
    check_views(machine, &admin);
    streams::check_kubectl(machine, &plane);
    access::check(machine, &plane, &admin);
    drop(kubelet);
}

#[test]
fn the_server_works_on_docker() {
    serves(&Machine::start(Runtime::Docker));
}

#[test]
#[ignore = "make test-long"]
fn the_server_works_on_cri() {
    serves(&Machine::start(Runtime::Cri));
}

fn start_node<'m>(machine: &'m Machine, plane: &ControlPlane, flags: &[&str]) -> Kubelet<'m> {
    let (certificate, key) = plane.certificate_for("serving", None, &[NODE_NAME, NODE_IP]);
    let kubeconfig = plane.kubeconfig_for("system:node:node1", Some("system:nodes"));
    let kubelet = machine.start_kubelet_with(|command| {
        command.arg("--kubeconfig").arg(kubeconfig).arg("--client-ca-file").arg(plane.ca_file());
        command.arg("--tls-cert-file").arg(certificate).arg("--tls-private-key-file").arg(key).args(flags);
    });
    plane.wait_for_condition("node/node1", "Ready");
    kubelet
}

/// With no scheduler and no controllers, a pod needs its node and can have no token.
fn add(plane: &ControlPlane, name: &str, mut spec: Value) {
    (spec["nodeName"], spec["automountServiceAccountToken"]) = (json!(NODE_NAME), json!(false));
    plane.apply(pod(name, spec));
}

fn check_views(machine: &Machine, admin: &Client) {
    let named = |path: &str, name: &str| {
        admin.json(path)["items"].as_array().unwrap().iter().find(|pod| pod["metadata"]["name"] == name).cloned()
    };
    machine.check("/pods and /runningpods list the pods", || {
        assert_eq!(named("/pods", "talker").unwrap()["status"]["phase"], "Succeeded");
        assert_eq!(named("/runningpods/", "busy").unwrap()["spec"]["containers"][0]["name"], "main");
        wait_for("the finished pod's sandbox to stop", || named("/runningpods/", "talker").is_none());
    });
    machine.check("/spec has the machine's capacity", || {
        assert!(admin.json("/spec")["memory_capacity"].as_u64().unwrap() > 1 << 28);
    });
    machine.check("/configz has the settings", || {
        let config = &admin.json("/configz")["kubeletconfig"];
        let some = ["maxPods", "cadvisorPort", "cpuCFSQuota", "syncFrequency"].map(|field| config[field].clone());
        assert_eq!(some, [json!(250), json!(4194), json!(true), json!("1m")]);
    });

    machine.check("/logs serves the node's logs, and nothing outside them", || {
        std::fs::write(Path::new("/var/log").join("a b.log"), "on the node").unwrap();
        assert!(admin.text("/logs/").contains("<a href=\"a%20b.log\">a b.log</a>"));
        assert_eq!(admin.text("/logs/a%20b.log"), "on the node");
        assert_eq!(admin.get("/logs/..%2F..%2Fetc%2Fhosts").0, 404);
    });
}

#[test]
fn with_no_api_server_a_client_certificate_is_enough() {
    let machine = Machine::start(Runtime::Docker);
    let [first, second] = ["first", "second"].map(|name| client::self_signed(&machine, name));
    let trusted = machine.write("ca.pem", std::fs::read(&first.0).unwrap());
    let flags = ["--client-ca-file", trusted.to_str().unwrap(), "--enable-debugging-handlers=false"];
    let _kubelet = machine
        .start_kubelet(&[&flags[..], &["--tls-cert-file=first.crt", "--tls-private-key-file=first.key"]].concat());
    let [known, unknown] = [&first, &second].map(|identity| Client::new(&first.0, Some(identity), None));
    machine.check("--enable-debugging-handlers=false closes the debugging routes", || {
        for (method, path) in access::ROUTES {
            let open = ["/healthz", "/pods", "/spec", "/stats", "/metrics"].iter().any(|open| path.starts_with(open));
            assert_eq!(known.send(method, path).0, if open { 200 } else { 405 }, "{path}");
        }
    });
    machine.check("other certificates and tokens are refused", || {
        assert_eq!(unknown.get("/healthz").0, 401);
        assert_eq!(Client::new(&first.0, None, Some("token")).get("/healthz").0, 401);
    });

    machine.check("a changed authority is reloaded", || {
        machine.write("ca.pem", std::fs::read(&second.0).unwrap());
        wait_for("the new authority to count", || unknown.get("/healthz").0 == 200);
        assert_eq!(known.get("/healthz").0, 401);
    });
}
