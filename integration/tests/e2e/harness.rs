//! The harness itself, with no mesolet. Other tests rely on it to see containers and to detect leaks.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use mesolet_integration::{IMAGE, Machine, Registry, Runtime, http, on_both_runtimes, wait_for};

on_both_runtimes!(the_harness_sees_and_controls_a_container);

fn the_harness_sees_and_controls_a_container(machine: &Machine) {
    assert_eq!(machine.leaks(), [""; 0]);
    machine.step("a container runs from the registry");
    let registry = machine.start_registry();
    let image = registry.push("team/app:v1");
    assert_eq!(http::get(registry.address(), "/v2/team/app/manifests/v1").unwrap().status, 401);
    let labels = ["--label=io.kubernetes.pod.name=p", "--label=io.kubernetes.container.name=c"];
    match machine.runtime() {
        Runtime::Docker => {
            machine.write("home/.docker/config.json", registry.docker_config());
            machine.output(machine.command("docker").args(["image", "inspect", IMAGE])).success();
            machine
                .output(machine.command("docker").args(["run", "-d"]).args(labels).args([&image, "sleep", "999"]))
                .success();
        }
        Runtime::Cri => {
            assert!(machine.output(machine.ctr(&["images", "list", "--quiet"])).stdout.contains(IMAGE));
            let user = format!("--user={}:{}", Registry::USER, Registry::PASSWORD);
            machine.output(machine.ctr(&["images", "pull", "--plain-http", &user, &image])).success();
            let cgroup = format!("--cgroup={}/foreign/c", machine.cgroup_root());
            machine
                .output(
                    machine.ctr(&["run", "-d", "--null-io", &cgroup]).args(labels).args([&image, "c", "sleep", "999"]),
                )
                .success();
        }
    }
    let container = machine.wait_for_container("p", "c");
    machine.check("the container counts as a leak of each kind", || {
        for kind in ["container p/c", "process", "cgroup", "mount"] {
            assert!(machine.leaks().iter().any(|line| line.starts_with(kind)), "{kind}: {:#?}", machine.leaks());
        }
    });

    machine.step("the container outlives its daemon, runs a command, and is killed");
    machine.restart_daemon();
    assert_eq!(machine.wait_for_container("p", "c"), container);
    assert_eq!(machine.exec(&container, "cat /image; exit 3").expect_code(3).stdout, "team/app:v1");
    machine.kill(&container);
    wait_for("the container to exit", || !machine.containers()[0].running);
}

#[test]
fn a_failed_test_leaves_nothing_on_the_host() {
    let namespaces =
        || ["mnt", "net", "uts"].map(|kind| fs::read_link(format!("/proc/thread-self/ns/{kind}")).unwrap());
    let host = namespaces();
    let mut made = None;
    let test = AssertUnwindSafe(|| {
        let machine = Machine::without_runtime();
        assert!(host.iter().zip(namespaces()).all(|(outer, inner)| *outer != inner));
        assert!(!Path::new("/var/run/docker.sock").exists());
        let top = if Path::new("/sys/fs/cgroup/pids").exists() { "/sys/fs/cgroup/pids" } else { "/sys/fs/cgroup" };
        let cgroup = format!("{top}{}", machine.cgroup_root());
        fs::create_dir_all(format!("{cgroup}/left")).unwrap();
        let script = "touch $TMPDIR/left; mount -t tmpfs tmpfs home; env -i setsid sleep 999 & echo $!";
        let orphan = machine.output(machine.command("sh").args(["-c", script])).success().stdout.trim().to_owned();
        let kinds = || Vec::from_iter(machine.leaks().iter().map(|line| line.split(' ').next().unwrap().to_owned()));
        wait_for("one leak of each kind", || kinds() == ["process", "cgroup", "mount", "file"]);
        made = Some((machine.dir().to_owned(), cgroup, orphan));
        panic!("on purpose");
    });
    assert!(catch_unwind(test).is_err());

    let (directory, cgroup, orphan) = made.unwrap();
    assert_eq!(namespaces(), host);
    assert!(!directory.exists() && !Path::new(&cgroup).exists());
    assert!(fs::read_link(format!("/proc/{orphan}/exe")).is_err());
}

#[test]
fn the_control_plane_works() {
    let machine = Machine::without_runtime();
    let plane = machine.start_control_plane();
    plane.start_controllers(&["--controllers=root-ca-certificate-publisher-controller"]);
    machine.check("the controllers run", || {
        plane.wait_for_field("configmap/kube-root-ca.crt", "/kind", "ConfigMap");
    });
    machine.check("a user with no role is refused", || {
        let outsider = format!("--kubeconfig={}", plane.kubeconfig_for("outsider", None).display());
        assert!(plane.try_kubectl(&["get", "pods", &outsider]).stderr.contains("Forbidden"));
    });
    machine.check("objects outlast a restart of the API server", || {
        plane.kill_api_server();
        plane.start_api_server();
        assert_eq!(plane.list("serviceaccounts").len(), 1);
    });
}
