//! What `make dist` made, in `MESOLET_DIST`, and the examples in `deploy/`, each as a user would run it.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use mesolet_integration::{ControlPlane, Machine, Mesos, NODE_IP, Output, Runtime, http, wait_for};
use serde_json::{Value, json};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn package(ending: &str) -> PathBuf {
    let directory = PathBuf::from(std::env::var_os("MESOLET_DIST").expect("run `make test-dist`"));
    let sums = fs::read_to_string(directory.join("SHA256SUMS")).unwrap();
    directory.join(sums.split_whitespace().find(|name| name.ends_with(ending)).unwrap())
}

/// Runs a bash script in the machine's directory, with `file` as `$0`.
#[track_caller]
fn shell(machine: &Machine, script: &str, file: &Path) -> Output {
    machine.output(machine.command("bash").args(["-euo", "pipefail", "-c", script]).arg(file)).success()
}

/// Mounts an overlay on the folder, so that the test's changes do not reach the host.
fn make_private(machine: &Machine, folder: &str) {
    let script = r#"
        mkdir -p "/run/upper$0" "/run/work$0"
        [[ $0 != /etc ]] || cp -L /etc/hosts /etc/resolv.conf /run/upper/etc
        mount -t overlay overlay -o "lowerdir=$0,upperdir=/run/upper$0,workdir=/run/work$0" "$0""#;
    shell(machine, script, Path::new(folder));
}

/// A cluster for the sample settings, which the caller has put in `/etc/mesolet`.
fn control_plane(machine: &Machine) -> ControlPlane<'_> {
    let plane = machine.start_control_plane();
    plane.apply(include_str!("../../../deploy/rbac.yaml"));
    shell(machine, r#"install -m 644 "$0" /etc/mesolet/kubeconfig"#, &plane.kubeconfig_for("mesolet-scheduler", None));
    plane
}

/// By default the local Mesos refuses a scheduler that runs as another user, or in a container.
fn start_trusting_mesos(machine: &Machine) -> Mesos<'_> {
    let trust = "--listen-trust=127.0.0.1";
    machine.start_mesos_with(&[trust], &[trust, "--hostname=agent"])
}

fn is_ready(port: u16) -> bool {
    http::get(&format!("127.0.0.1:{port}"), "/readyz").is_ok_and(|reply| reply.status == 200)
}

#[test]
#[ignore = "make test-dist"]
fn the_tarball_runs_a_pod_and_marathons_command() {
    let machine = &Machine::start(Runtime::Docker);
    machine.step("the tarball has a working binary, completions and manual pages");
    let script = r#"
        (cd "$(dirname "$0")" && sha256sum --check SHA256SUMS)
        tar -xf "$0" && cd mesolet-*/
        bin/mesolet run share/doc/mesolet/examples/hello.yaml
        source share/bash-completion/completions/mesolet
        COMP_WORDS=(mesolet doctor --prob) COMP_CWORD=2 && _mesolet mesolet --prob doctor && echo "${COMPREPLY[*]}"
        zcat share/man/man1/mesolet-local-up.1.gz"#;
    let output = shell(machine, script, &package(".tar.gz")).stdout;
    for expected in ["Hello from pod hello", "--probe --probe-timeout", r"\-\-agents"] {
        assert!(output.contains(expected), "{expected}: {output}");
    }
    machine.assert_clean();

    machine.step("the Marathon app's command starts a scheduler");
    make_private(machine, "/etc");
    shell(machine, "install -D -t /etc/mesolet mesolet-*/share/doc/mesolet/deploy/scheduler.yaml", Path::new("sh"));
    let (_plane, _mesos) = (control_plane(machine), machine.start_mesos(&[]));
    let app: Value = serde_json::from_str(include_str!("../../../deploy/marathon/scheduler.json")).unwrap();
    let mut command = machine.command("sh");
    command.args(["-c", app["cmd"].as_str().unwrap()]).envs([
        ("HOST", NODE_IP),
        ("PORT0", "31000"),
        ("PORT1", "31001"),
    ]);
    let scheduler = machine.spawn(command);
    scheduler.wait_until("readiness", || is_ready(31000));
    let health = app["healthChecks"][0]["path"].as_str().unwrap();
    assert_eq!(http::get(&format!("{NODE_IP}:31000"), health).unwrap().status, 200);
}

#[test]
#[ignore = "make test-dist"]
fn the_debian_package_works_from_installation_to_purge() {
    let machine = &Machine::start(Runtime::Docker);
    make_private(machine, "/usr");
    make_private(machine, "/etc");
    machine.step("the package installs, and its binary runs a pod");
    // The machine's dpkg starts with an empty database, which lacks `passwd`.
    let script = r#"
        mkdir -p /var/lib/dpkg && dpkg --force-depends --install "$0" && dpkg --verify mesolet
        /usr/bin/mesolet run /usr/share/doc/mesolet/examples/hello.yaml
        if command -v systemd-analyze; then systemd-analyze verify --man=no mesolet-scheduler.service; fi"#;
    let output = shell(machine, script, &package(".deb"));
    assert!(output.stdout.contains("Hello from pod hello") && !output.stderr.contains("mesolet-scheduler"), "{output}");

    machine.step("the service's command runs a scheduler");
    let (plane, _mesos) = (control_plane(machine), start_trusting_mesos(machine));
    let unit = fs::read_to_string("/usr/lib/systemd/system/mesolet-scheduler.service").unwrap();
    let setting = |name: &str| unit.lines().find_map(|line| line.strip_prefix(name)).unwrap();
    let id = |flag| {
        shell(machine, &format!(r#"id {flag} "$0""#), Path::new(setting("User="))).stdout.trim().parse().unwrap()
    };
    let scheduler =
        machine.spawn(machine.command("env").args(setting("ExecStart=").split(' ')).uid(id("-u")).gid(id("-g")));
    scheduler.wait_until("readiness", || is_ready(10251));
    plane.wait_for_condition("node/agent", "Ready");

    machine.step("a reinstallation keeps the settings, and a purge removes them");
    let script = r#"
        echo "role: mine" >>/etc/mesolet/scheduler.yaml
        dpkg --force-depends --install "$0" && grep mine /etc/mesolet/scheduler.yaml
        dpkg --purge mesolet && [[ ! -e /usr/bin/mesolet && ! -e /etc/mesolet/scheduler.yaml ]]"#;
    shell(machine, script, &package(".deb"));
}

/// A standalone kubelet stands in for the control plane's node, and the test binds the pod in kube-scheduler's place.
#[test]
#[ignore = "make test-dist"]
fn the_image_runs_the_scheduler_inside_kubernetes() {
    let (image, name) = (package(".image.tar"), format!("localhost/mesolet:{VERSION}"));
    {
        let machine = &Machine::start(Runtime::Docker);
        let output = shell(machine, &format!(r#"docker load -qi "$0" && docker run --rm {name} --version"#), &image);
        assert!(output.stdout.ends_with(&format!("mesolet {VERSION}\n")), "{output}");
    }
    let machine = &Machine::start(Runtime::Cri);
    machine.output(machine.ctr(&["images", "import"]).arg(&image)).success();
    let (plane, mesos) = (machine.start_control_plane(), start_trusting_mesos(machine));
    plane.start_controllers(&["--controllers=deployment,replicaset,root-ca-cert-publisher,nodelifecycle"]);
    let identity = plane.kubeconfig_for("system:node:control", Some("system:nodes"));
    let _kubelet =
        machine.spawn(machine.mesolet(&["kubelet", "--hostname-override=control", "--kubeconfig"]).arg(identity));
    plane.wait_for_condition("node/control", "Ready");
    plane.kubectl(&["label", "node/control", "node-role.kubernetes.io/control-plane="]);

    plane.apply(include_str!("../../../deploy/rbac.yaml"));
    let example = include_str!("../../../deploy/kubernetes/scheduler.yaml")
        .replace("mesos.example:5050", mesos.master())
        .replace("https://api.example:6443", &plane.url())
        .replace("{path: /opt/cni/bin}", &json!({"path": machine.dir().join("home")}).to_string());
    assert!(example.contains(&name), "the example names another version");
    plane.kubectl(&["apply", "--validate=strict", "-f", machine.write("example.yaml", example).to_str().unwrap()]);
    let pod = wait_for("the Deployment's pod", || plane.list("pods -n kube-system").pop());
    let metadata = json!({"name": pod["metadata"]["name"], "namespace": "kube-system"});
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata, "target": {"name": "control"}});
    plane.kubectl(&[
        "create",
        "--validate=false",
        "-f",
        machine.write("binding.json", binding.to_string()).to_str().unwrap(),
    ]);
    wait_for("the scheduler", || {
        is_ready(10251).then_some(()).ok_or_else(|| plane.get("pods -n kube-system").to_string())
    });
    plane.wait_for_condition("node/agent", "Ready");
}
