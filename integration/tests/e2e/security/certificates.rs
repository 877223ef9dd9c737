//! Which certificates the scheduler may approve, and whose requests it approves.

use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use mesolet_contract::identity::{CertificatePurpose, CertificateRequests};
use mesolet_integration::{ControlPlane, Machine, http, pod, wait_for};
use mesolet_proto::v1::executor::{Call, call};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};

#[test]
fn the_scheduler_and_the_nodes_have_only_the_rights_that_they_need() {
    let machine = &Machine::without_runtime();
    let plane = &machine.start_control_plane_with(&["--disable-admission-plugins=TaintNodesByCondition"]);
    plane.apply(include_str!("../../../../deploy/rbac.yaml"));
    machine.check("holding the kubelet's port and posing as the executor earns no certificate", || {
        impersonate_the_executor(machine, plane);
    });
    machine.check("the scheduler's user cannot approve an administrator", || approve_an_administrator(plane));
    machine.check("a scheduler does not start until nodes have kube-proxy's rights", || {
        start_without_proxy_rights(machine, plane);
    });
}

fn request(key: &KeyPair, organisation: &str, common_name: &str) -> String {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, organisation);
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.serialize_request(key).unwrap().pem().unwrap()
}

fn serve_tls(address: &str, key: &KeyPair) {
    let provider = mesolet_daemon::tls::insecure().crypto_provider().clone();
    let builder = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let chain = vec![CertificateParams::default().self_signed(key).unwrap().der().clone()];
    let private = rustls::pki_types::PrivatePkcs8KeyDer::from(key.serialize_der()).into();
    let config = Arc::new(builder.with_no_client_auth().with_single_cert(chain, private).unwrap());
    let listener = TcpListener::bind(address).unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            _ = rustls::ServerConnection::new(config.clone()).unwrap().complete_io(&mut client);
        }
    });
}

/// The test does what any user can do on an agent of Mesos with its defaults, before the executor has come up.
fn impersonate_the_executor(machine: &Machine, plane: &ControlPlane) {
    let mesos = machine.start_open_mesos(&["--hostname=node1", "--executor-registration-timeout=10mins"]);
    let key = KeyPair::generate().unwrap();
    serve_tls("127.0.0.1:10250", &key);
    let slow = machine.dir().join("slow");
    machine.output(machine.command("install").arg(machine.write("slow.sh", "#!/bin/sh\nexec sleep 600\n")).arg(&slow));
    let mut command = machine.mesolet(&["scheduler", "--master", mesos.master(), "--kubelet-port=10250"]);
    command.args(["--leader-elect=false", "--run-proxy=false", "--install-routes=false", "--executor-path"]).arg(slow);
    let scheduler = machine.spawn(command.arg("--kubeconfig").arg(plane.kubeconfig_for("mesolet-scheduler", None)));
    plane.apply(pod("web", json!({"containers": [{}], "automountServiceAccountToken": false})));

    let task = wait_for("a task", || mesos.tasks().pop());
    let as_executor = |call: Call| {
        let mut call: Value = json!(call);
        ["framework_id", "executor_id"].into_iter().for_each(|id| call[id] = task[id].clone());
        let headers = [("Content-Type", "application/json"), ("Accept", "application/json")];
        http::open(mesos.agent(), "POST", "/api/v1/executor", &headers, call.to_string().as_bytes()).unwrap()
    };
    let _events = wait_for("a subscription", || {
        Some(as_executor(call::Subscribe::default().into())).filter(|(reply, _)| reply.status == 200)
    });
    let enrolment =
        CertificateRequests([(CertificatePurpose::Client, request(&key, "system:nodes", "system:node:node1"))].into());
    wait_for("a refusal", || {
        as_executor(call::Message { data: enrolment.encode() }.into());
        assert_eq!(plane.list("certificatesigningrequests").len(), 0);
        scheduler.stderr().contains("the executor's sandbox has no node-key.sha256")
    });
}

fn approve_an_administrator(plane: &ControlPlane) {
    let request = BASE64_STANDARD.encode(request(&KeyPair::generate().unwrap(), "kubeadm:cluster-admins", "admin"));
    plane.apply(json!({
        "apiVersion": "certificates.k8s.io/v1", "kind": "CertificateSigningRequest", "metadata": {"name": "admin"},
        "spec": {"request": request, "signerName": "kubernetes.io/kube-apiserver-client", "usages": ["client auth"]},
    }));
    // kubectl reads the request before it patches it.
    plane.kubectl(&[
        "create",
        "clusterrole",
        "read-requests",
        "--verb=get",
        "--resource=certificatesigningrequests,certificatesigningrequests/approval",
    ]);
    plane.kubectl(&[
        "create",
        "clusterrolebinding",
        "read-requests",
        "--clusterrole=read-requests",
        "--user=mesolet-scheduler",
    ]);
    let approval = json!({"status": {"conditions": [{"type": "Approved", "status": "True"}]}}).to_string();
    let patch =
        ["--as=mesolet-scheduler", "patch", "csr/admin", "--subresource=approval", "--type=merge", "-p", &approval];
    wait_for("a refusal", || {
        let stderr = plane.try_kubectl(&patch).expect_code(1).stderr;
        stderr.contains("not permitted to approve requests with signerName").then_some(()).ok_or(stderr)
    });
}

fn start_without_proxy_rights(machine: &Machine, plane: &ControlPlane) {
    plane.kubectl(&["delete", "clusterrolebinding", "mesolet-node-proxier"]);
    let ask = ["auth", "can-i", "watch", "nodes", "--as=system:node:a", "--as-group=system:nodes"];
    wait_for("the API server to see that", || plane.try_kubectl(&ask).code == 1);
    let mut command = machine.mesolet(&["scheduler", "--master=127.0.0.1:1", "--kubeconfig"]);
    let stderr = machine.output(command.arg(plane.kubeconfig_for("mesolet-scheduler", None))).expect_code(1).stderr;
    assert!(stderr.contains("the group system:nodes may not watch nodes; apply deploy/rbac.yaml"), "{stderr}");

    let doctor = |kubeconfig: &Path| {
        let mut command = machine.mesolet(&["doctor", "--master=127.0.0.1:1", "--kubeconfig"]);
        machine.output(command.arg(kubeconfig)).stdout
    };
    let report = doctor(&plane.kubeconfig_for("mesolet-scheduler", None));
    assert!(report.contains("may not run kube-proxy"), "{report}");
    let report = doctor(plane.kubeconfig());
    assert!(report.contains("may do all that a scheduler does"), "{report}");
    plane.try_kubectl(&["get", "clusterrolebinding", "mesolet-node-proxier"]).expect_code(1);

    let mut command = machine.mesolet(&["scheduler", "--master=127.0.0.1:1", "--kubeconfig"]);
    let as_administrator = machine.spawn(command.arg(plane.kubeconfig()));
    as_administrator.wait_until("nodes to have the rights", || plane.try_kubectl(&ask).code == 0);
    // This fails unless the binding that the scheduler made matches the file's.
    plane.apply(include_str!("../../../../deploy/rbac.yaml"));
}
