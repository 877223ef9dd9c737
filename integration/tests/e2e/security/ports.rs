//! Which users may call the ports of the local Mesos, a local cluster and a standalone kubelet.

use std::os::unix::fs::PermissionsExt;

use mesolet_integration::{Machine, Runtime, http, pod, wait_for};
use serde_json::json;

const NOBODY: u32 = 65534;
const OWNER: u32 = 1000;

fn status(uid: u32, address: &str, path: &str) -> u16 {
    http::as_user(uid, || http::get(address, path)).unwrap().status
}

/// Sends a request as a pod with `hostNetwork` does: as root, from a PID namespace of its own.
fn is_refused_in_a_container(machine: &Machine, address: &str, path: &str) -> bool {
    let mut command = machine.command("unshare");
    command.args(["--pid", "--fork", "busybox", "wget", "-Yoff", "-qO-", &format!("http://{address}{path}")]);
    machine.output(&mut command).stderr.contains("403 Forbidden")
}

#[test]
fn a_local_master_and_agent_answer_no_other_user_unless_told_to() {
    let machine = Machine::without_runtime();
    let start = |part: &str, address: &str, flags: &[&str]| {
        let process = machine.spawn(machine.mesolet(&["local", part, "--dir", part, "--listen", address]).args(flags));
        process.wait_for_stdout("listening on");
        process
    };
    let (master, agent) = ("127.0.0.1:5050", "127.0.0.1:5051");
    let both = (start("master", master, &[]), start("agent", agent, &["--master", master]));
    machine.step("by default, other users, web pages and containers are refused");
    for address in [master, agent] {
        assert_eq!([0, NOBODY].map(|uid| status(uid, address, "/faults")), [200, 403], "{address}");
        let call = http::as_user(NOBODY, || http::post_json(address, "/api/v1", &json!({"type": "GET_STATE"})));
        assert!(call.unwrap().text().contains("answers only root and its own user"));
        let from_page = http::request(address, "DELETE", "/faults", &[("Origin", "http://page.example")], b"");
        assert_eq!(from_page.unwrap().status, 403);
        assert!(is_refused_in_a_container(&machine, address, "/faults"), "{address}");
    }
    drop(both);

    machine.step("flags admit a user or an address");
    let _master = start("master", master, &["--listen-users=1000"]);
    let _agent = start("agent", agent, &["--master", master, "--listen-trust=127.0.0.1"]);
    assert_eq!([OWNER, NOBODY].map(|uid| status(uid, master, "/faults")), [200, 403]);
    assert_eq!(status(NOBODY, agent, "/faults"), 200);
}

#[test]
fn a_kubelet_shows_its_pods_only_to_root() {
    let machine = Machine::start(Runtime::Cri);
    let _kubelet = machine.start_kubelet(&[]);
    let statuses = |uid| ["/healthz", "/pods", "/events"].map(|path| status(uid, "127.0.0.1:10248", path));
    assert_eq!([0, NOBODY].map(statuses), [[200; 3], [200, 403, 403]]);
    assert!(is_refused_in_a_container(&machine, "127.0.0.1:10248", "/pods"));
}

#[test]
fn a_local_cluster_answers_its_owner_and_neither_other_users_nor_pods() {
    const PORTS: [(&str, &str); 3] =
        [("10.201.0.1:5050", "/faults"), ("10.201.0.2:5051", "/faults"), ("10.201.0.1:10251", "/configz")];
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(Runtime::Cri, 1, &[]);
    let statuses = |uid| PORTS.map(|(address, path)| status(uid, address, path));
    machine.check("other users are refused", || {
        assert_eq!([0, OWNER, NOBODY].map(statuses), [[200; 3], [403; 3], [403; 3]]);
    });

    machine.check("pods are refused", || {
        // Otherwise the node's firewall would refuse the bridged pod first.
        cluster.kubectl(&["label", "namespace/default", "k8s.mesosphere.io/mesos-access=true"]);
        // Both pods run as root, and the master sees the bridged one at its agent's address.
        let urls = PORTS.map(|(address, path)| format!("http://{address}{path}")).join(" ");
        let script = format!("for url in {urls}; do timeout 60 wget -qO- $url 2>&1; done; true");
        for (name, host_network) in [("bridged", false), ("on-host", true)] {
            let spec = json!({"hostNetwork": host_network, "restartPolicy": "Never", "containers": [{"sh": script}]});
            cluster.apply(pod(name, spec));
        }
        for name in ["bridged", "on-host"] {
            cluster.wait_for_field(&format!("pod/{name}"), "/status/phase", "Succeeded");
            let answers = cluster.kubectl(&["logs", name]);
            assert_eq!(answers.matches("403 Forbidden").count(), PORTS.len(), "{name}: {answers}");
        }
    });

    machine.check("the join secret lets an agent join, and opens nothing else", || {
        let secret = std::fs::read_to_string(cluster.dir().join("pki/join-secret")).unwrap();
        let ask = |path: &str, secret: &str| {
            let bearer = format!("Bearer {secret}");
            http::as_user(NOBODY, || http::request(cluster.master(), "GET", path, &[("Authorization", &bearer)], b""))
        };
        let answers = [ask("/link", &secret), ask("/link", "another"), ask("/faults", &secret)];
        assert_eq!(answers.map(|reply| reply.unwrap().status), [400, 403, 403]);
    });

    machine.check("etcd needs a client certificate", || {
        let read_etcd = |keys: &str| {
            let get =
                "etcdctl --endpoints=https://127.0.0.1:2379 --cacert=etcd-ca.crt get /registry/namespaces/default";
            cluster
                .on("control", &["sh", "-c", &format!("cd {}/pki; {get} --keys-only {keys}", cluster.dir().display())])
        };
        assert!(read_etcd("--cert=etcd.crt --key=etcd.key").success().stdout.contains("default"));
        assert_eq!(read_etcd("").expect_code(1).stdout, "");
    });

    machine.check("the cluster's files are private", || {
        for entry in ["etcd", "hosts", "images", "kubeconfig", "pki", "state"] {
            assert_eq!(cluster.dir().join(entry).metadata().unwrap().permissions().mode() & 0o077, 0, "{entry}");
        }
    });

    machine.check("the user who ran sudo is admitted", || {
        machine.output(cluster.local_command("up", &[]).env("SUDO_UID", OWNER.to_string())).success();
        wait_for("the agent to answer", || http::get(PORTS[1].0, "/health").is_ok());
        assert_eq!([OWNER, NOBODY].map(statuses), [[200; 3], [403; 3]]);
    });
}
