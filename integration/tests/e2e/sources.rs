//! `mesolet kubelet`: its sources of pods, its health port, and `--runonce`.

use std::fs;
use std::process::Command;

use mesolet_integration::*;
use serde_json::Value;

const HEALTH: &str = "127.0.0.1:10248";
const PUSH: &str = "127.0.0.1:10300";
const TOKEN: &str = "a-token-for-this-test";

on_both_runtimes!(
    a_directory_is_followed_through_a_restart,
    pods_come_from_every_source_at_once,
    runonce_reports_on_each_pod
);

fn pod(name: &str, script: &str) -> String {
    format!(
        "apiVersion: v1
kind: Pod
metadata: {{name: {name}, labels: {{edit: first}}}}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers: [{{name: c, image: {IMAGE}, command: [sh, -c, '{script}'], env: [{{name: KEY, value: hidden}}]}}]
"
    )
}

fn long_running(name: &str) -> String {
    pod(name, "trap exit TERM; sleep 600 & wait")
}

fn kubelet(machine: &Machine, flags: &str) -> Command {
    let mut command = machine.mesolet(&["kubelet"]);
    command.args(flags.split_whitespace()).current_dir(machine.dir());
    command
}

fn pods() -> std::io::Result<Vec<Value>> {
    Ok(http::get(HEALTH, "/pods")?.ok()?.json()["items"].as_array().unwrap().clone())
}

/// Waits until the kubelet has just these pods, each written `name=phase`.
#[track_caller]
fn wait_for_pods(expected: &str) {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let word = |pod: &Value| format!("{}={}", text(&pod["metadata"]["name"]), text(&pod["status"]["phase"]));
    wait_for(expected, || {
        let found = pods().map_err(|error| error.to_string())?.iter().map(word).collect::<Vec<_>>().join(" ");
        if found == expected { Ok(()) } else { Err(found) }
    });
}

fn stop(kubelet: Process) {
    kubelet.signal(Signal::SIGTERM);
    kubelet.wait().success();
}

fn a_directory_is_followed_through_a_restart(machine: &Machine) {
    let file = machine.write("pods/web.yaml", long_running("web"));
    let first_run = machine.spawn(kubelet(machine, "--config pods"));
    wait_for_pods("web-node1=Running");
    let container = machine.wait_for_container("web-node1", "c").id;
    machine.check("the health port shows pods without their variables' values, and events", || {
        assert_eq!(http::get(HEALTH, "/healthz").unwrap().text(), "ok");
        assert_eq!(pods().unwrap()[0]["spec"]["containers"][0]["env"], serde_json::json!([{"name": "KEY"}]));
        wait_for("the Started event", || {
            http::get(HEALTH, "/events").unwrap().text().contains(r#""reason":"Started""#)
        });
    });
    machine.check("a second kubelet is refused the root directory", || {
        let second = machine.output(kubelet(machine, "--config pods --healthz-port 0")).expect_code(1);
        assert!(second.stderr.contains("/var/lib/kubelet"), "{second}");
    });

    machine.step("an edit applies in place, and a broken manifest is reported");
    machine.write("pods/web.yaml", long_running("web").replace("edit: first", "edit: second"));
    wait_for("the new label", || pods().unwrap()[0]["metadata"]["labels"]["edit"] == "second");
    machine.write("pods/web.yaml", long_running("web").replace("command", "comand"));
    first_run.wait_for_stderr("web.yaml:7: spec.containers[0].comand: unknown field");
    stop(first_run);

    machine.step("a restarted kubelet keeps the broken manifest's pod, and refuses pods that it cannot run");
    machine.write("pods/disk.yaml", &(long_running("disk") + "  volumes: [{name: v, cinder: {volumeID: x}}]"));
    machine.write("pods/gpu.yaml", &(long_running("gpu") + "  nodeSelector: {gpu: large}"));
    let _second_run = machine.spawn(kubelet(machine, "--config pods"));
    wait_for_pods("disk-node1=Failed gpu-node1=Failed web-node1=Running");
    assert!(pods().unwrap()[0]["status"]["message"].as_str().unwrap().contains("spec.volumes[0].cinder"));
    assert_eq!(machine.wait_for_container("web-node1", "c").id, container);

    assert_eq!(pods().unwrap()[1]["status"]["reason"], "NodeAffinity");
    machine.step("pods are replaced and removed with their manifests");
    fs::remove_file(machine.dir().join("pods/gpu.yaml")).unwrap();
    fs::remove_file(machine.dir().join("pods/disk.yaml")).unwrap();
    machine.write("pods/web.yaml", pod("web", "true"));
    wait_for_pods("web-node1=Succeeded");
    fs::remove_file(file).unwrap();
    wait_for_pods("");
    wait_for("no container", || machine.containers().is_empty());
}

/// Serves `www/` on port 8000 to requests that have the header `Authorization: Basic dTpw`.
fn start_web_server(machine: &Machine) -> Process {
    let config = machine.write("httpd.conf", "/:u:p\n");
    let mut httpd = machine.command("busybox");
    httpd.args(["httpd", "-f", "-p", "127.0.0.1:8000", "-c"]).arg(config).arg("-h").arg(machine.dir().join("www"));
    let server = machine.spawn(httpd);
    wait_for("the web server", || http::get("127.0.0.1:8000", "/"));
    server
}

/// One certificate serves etcd and its clients alike.
fn make_certificates(machine: &Machine) {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut authority = rcgen::CertificateParams::default();
    authority.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let authority = rcgen::CertifiedIssuer::self_signed(authority, rcgen::KeyPair::generate().unwrap()).unwrap();
    let certificate = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority);
    machine.write("ca.pem", authority.pem());
    machine.write("cert.pem", certificate.unwrap().pem());
    machine.write("key.pem", key.serialize_pem());
}

fn start_etcd(machine: &Machine) -> Process {
    let mut etcd = machine.command("etcd");
    let flags = "--data-dir /run/etcd --client-cert-auth --trusted-ca-file ca.pem --cert-file cert.pem --key-file key.pem \
                 --listen-client-urls https://127.0.0.1:2379 --advertise-client-urls https://127.0.0.1:2379";
    etcd.args(flags.split_whitespace()).current_dir(machine.dir());
    let etcd = machine.spawn(etcd);
    wait_for("etcd", || etcdctl(machine, &["endpoint", "health"]).stderr.contains("is healthy"));
    etcd
}

fn etcdctl(machine: &Machine, words: &[&str]) -> Output {
    let mut etcdctl = machine.command("etcdctl");
    etcdctl.args("--endpoints https://127.0.0.1:2379 --cacert ca.pem --cert cert.pem --key key.pem".split(' '));
    etcdctl.args(words).current_dir(machine.dir());
    machine.output(etcdctl)
}

fn push(method: &str, name: &str, manifest: &str) {
    let headers = [("Authorization", &*format!("Bearer {TOKEN}"))];
    http::request(PUSH, method, &format!("/manifests/{name}"), &headers, manifest.as_bytes()).unwrap().ok().unwrap();
}

fn pods_come_from_every_source_at_once(machine: &Machine) {
    make_certificates(machine);
    machine.write("token", TOKEN);
    let file = machine.write("file.yaml", long_running("file"));
    machine.write("www/pods", long_running("url"));
    let (web, etcd) = (start_web_server(machine), start_etcd(machine));
    etcdctl(machine, &["put", "/mesolet/nodes/node1/a", &long_running("etcd")]).success();
    etcdctl(machine, &["put", "/mesolet/nodes/node10/a", &long_running("elsewhere")]).success();
    let start = || {
        // Nothing listens on port 1: the first member is down.
        let flags = format!(
            "--config file.yaml --manifest-url http://127.0.0.1:8000/pods --http-check-frequency 200ms
             --etcd-servers https://127.0.0.1:1,https://127.0.0.1:2379 --etcd-cafile ca.pem --etcd-certfile cert.pem
             --etcd-keyfile key.pem --push-listen {PUSH} --push-token-file token"
        );
        let mut command = kubelet(machine, &flags);
        command.env("MESOLET_MANIFEST_URL_HEADER", "Authorization: Basic dTpw");
        machine.spawn(command)
    };
    machine.step("each source gives a pod, and a duplicate name is reported");
    let first_run = start();
    wait_for_pods("etcd-node1=Running file-node1=Running url-node1=Running");
    push("PUT", "a", &long_running("push"));
    etcdctl(machine, &["put", "/mesolet/nodes/node1/b", &long_running("file")]).success();
    first_run.wait_for_stderr("pod default/file-node1 comes from both the file source and the etcd source");
    etcdctl(machine, &["del", "/mesolet/nodes/node1/b"]).success();
    let all = "etcd-node1=Running file-node1=Running push-node1=Running url-node1=Running";
    wait_for_pods(all);
    let containers =
        || ["etcd", "file", "push", "url"].map(|pod| machine.wait_for_container(&format!("{pod}-node1"), "c").id);
    let before = containers();

    machine.step("pods outlive their sources and a restart");
    for server in [web, etcd] {
        server.signal(Signal::SIGKILL);
        server.wait();
    }
    first_run.wait_for_stderr("http://127.0.0.1:8000/pods: cannot be fetched");
    first_run.wait_for_stderr("etcd at 127.0.0.1:2379");
    stop(first_run);
    let _second_run = start();
    wait_for_pods(all);
    assert_eq!(containers(), before);

    machine.step("each source removes its pod");
    machine.write("www/pods", "{apiVersion: v1, kind: List, items: []}");
    let _servers = (start_web_server(machine), start_etcd(machine));
    etcdctl(machine, &["del", "--prefix", "/mesolet/nodes/node1/"]).success();
    push("DELETE", "a", "");
    fs::remove_file(file).unwrap();
    wait_for_pods("");
}

fn runonce_reports_on_each_pod(machine: &Machine) {
    machine.write("pods/web.yaml", long_running("web"));
    machine.write("www/pods", long_running("url"));
    let _web = start_web_server(machine);
    let run =
        || machine.output(kubelet(machine, "--runonce --config pods --manifest-url http://u:p@127.0.0.1:8000/pods"));
    let lines = |output: &Output| output.stdout.lines().map(str::to_owned).collect::<std::collections::BTreeSet<_>>();
    machine.step("pods that start are reported as Running");
    let first = run().success();
    assert_eq!(lines(&first), ["default/url-node1: Running", "default/web-node1: Running"].map(String::from).into());
    let container = machine.wait_for_container("web-node1", "c").id;

    machine.step("pods that cannot start are reported, and the others keep running");
    machine.write("pods/absent.yaml", long_running("absent").replace(IMAGE, "localhost:1/absent"));
    machine.write(
        "pods/init.yaml",
        &(long_running("init") + &format!("  initContainers: [{{name: i, image: {IMAGE}, command: ['false']}}]")),
    );
    machine.write("pods/broken.yaml", "kind: [");
    let second = run().expect_code(1);
    assert!(lines(&second).is_superset(&lines(&first)), "{second}");
    assert!(
        second.stdout.contains("default/absent-node1: Pending: container c: ") && second.stdout.contains("Pull"),
        "{second}"
    );
    assert!(second.stdout.contains("container i exited with 1"), "{second}");
    assert!(second.stderr.contains("broken.yaml:"), "{second}");
    assert_eq!(machine.wait_for_container("web-node1", "c").id, container);

    machine.step("a pod whose manifest is gone is removed");
    std::fs::remove_file(machine.dir().join("pods/web.yaml")).unwrap();
    run().expect_code(1);
    assert!(machine.containers().iter().all(|container| container.pod != "web-node1"));
}

#[test]
fn flags_that_cannot_work_are_refused_before_a_runtime_is_needed() {
    let machine = Machine::without_runtime();
    for (flags, cause) in [
        ("", "no source of pods"),
        ("--runonce --config pods --etcd-servers http://127.0.0.1:1", "--runonce"),
        ("--runonce --push-listen 127.0.0.1:1 --push-token-file token", "--runonce"),
        ("--push-listen 127.0.0.1:1", "--push-token-file"),
        ("--manifest-url file:///pods", "http:// or https://"),
        ("--config pods --file-check-frequency 0s", "more than zero"),
    ] {
        let output = machine.output(kubelet(&machine, flags));
        assert!(output.code != 0 && output.stderr.contains(cause), "{flags}: {output}");
    }
}
