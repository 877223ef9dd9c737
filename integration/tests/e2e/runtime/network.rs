//! Addresses, host ports and CNI.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

use mesolet_integration::{Machine, NODE_IP, http, on_both_runtimes, wait_for};
use mesolet_runtime::*;
use serde_json::{Value, json};

use super::driver::{Driver, Pod, changed, labels, options};

on_both_runtimes!(
    a_host_port_leads_to_one_pod_and_is_free_once_it_stops,
    the_built_in_bridge_assigns_and_releases_addresses,
    the_operators_cni_configuration_replaces_the_built_in_bridge,
);

fn publishing(driver: &Driver, name: &str, host_port: u16) -> SandboxSpec {
    let port = PortMapping { protocol: Protocol::Tcp, container_port: 80, host_port, host_ip: None };
    SandboxSpec { ports: vec![port], ..driver.sandbox_spec(name) }
}

/// Serves the pod's name, and waits until that arrives through the host port.
fn serve(driver: &Driver, spec: SandboxSpec) -> (Pod, ContainerId) {
    let pod = driver.run_pod(spec);
    let id = driver.start(&pod, driver.shell("web", "hostname >/tmp/index.html; exec httpd -f -h /tmp"));
    let address = format!("{NODE_IP}:{}", pod.spec.ports[0].host_port);
    assert_eq!(wait_for("the host port", || http::get(&address, "/")).text().trim(), pod.spec.hostname);
    (pod, id)
}

/// The directory that the machine's containerd reads, emptied, and options that name it.
fn without_cni_configuration(machine: &Machine) -> (PathBuf, RuntimeOptions) {
    let dir = machine.dir().join("daemon/cni");
    fs::create_dir_all(&dir).unwrap();
    fs::read_dir(&dir).unwrap().for_each(|file| fs::remove_file(file.unwrap().path()).unwrap());
    let network = NetworkOptions { cni_conf_dir: Some(dir.clone()), ..Default::default() };
    (dir, RuntimeOptions { network, ..options(machine) })
}

/// The addresses that the host-local plugin has given out.
fn leases(dir: &str) -> Vec<String> {
    let files = fs::read_dir(dir).unwrap().flat_map(|network| fs::read_dir(network.unwrap().path()).unwrap());
    files.map(|file| file.unwrap().file_name().display().to_string()).filter(|name| name.starts_with("10.")).collect()
}

fn a_host_port_leads_to_one_pod_and_is_free_once_it_stops(machine: &Machine) {
    let driver = Driver::new(machine);
    let (first, _) = serve(&driver, publishing(&driver, "first", 8080));
    machine.check("the pod answers on its own address", || {
        assert_eq!(http::get(&format!("{}:80", first.ips[0]), "/").unwrap().text(), "first\n");
    });

    machine.check("a taken port is refused, and its holder is named", || {
        let _other_program = TcpListener::bind((NODE_IP, 9090)).unwrap();
        for (port, holder) in [(8080, "the pod test/first"), (9090, "another program")] {
            let refusal = driver.error_message(driver.runtime.run_sandbox(&publishing(&driver, "second", port)));
            assert!(refusal.contains(&format!("host port {port}/tcp is taken by {holder}")), "{refusal}");
        }
        assert_eq!(driver.ok(driver.runtime.list(&labels("second"))), Listing::default());
    });

    machine.step("a stopped sandbox frees its port");
    driver.ok(driver.runtime.stop_sandbox(&first.id));
    serve(&driver, publishing(&driver, "second", 8080));
}

fn the_built_in_bridge_assigns_and_releases_addresses(machine: &Machine) {
    const LEASES: &str = "/run/cni/networks";
    let (_, mut options) = without_cni_configuration(machine);
    options.network.pod_cidr = "10.77.0.0/24".parse().ok();
    options.network.network_plugin_mtu = Some(1333);
    machine.output(machine.command("iptables").args(["-P", "FORWARD", "DROP"])).success();
    let driver = Driver::with(machine, &options);
    let (a, web) = serve(&driver, publishing(&driver, "a", 8080));
    let (b, _) = serve(&driver, publishing(&driver, "b", 8081));
    machine.check("a pod has an address in the pod CIDR, and the MTU", || {
        assert_eq!(a.ips, ["10.77.0.2".parse::<std::net::IpAddr>().unwrap()]);
        assert_eq!(driver.exec(&web, "cat /sys/class/net/eth0/mtu"), "1333\n");
    });
    machine.check("a pod reaches another pod, and itself through its host port", || {
        let fetch = |address: &str| driver.exec(&web, &format!("timeout 30 wget -qO- http://{address}/"));
        assert_eq!(fetch(&b.ips[0].to_string()), "b\n");
        assert_eq!(fetch(&format!("{NODE_IP}:8080")), "a\n", "a pod reaches itself through its host port");
    });
    machine.step("addresses and rules are released, whether a sandbox is killed or removed");
    drop(driver);

    let driver = Driver::with(machine, &options);
    assert_eq!(driver.ok(driver.runtime.sandbox(&a.id)).unwrap().ips, a.ips);
    let mut events = driver.events();
    machine.kill(machine.containers().iter().find(|it| it.id == a.id.0).unwrap());
    driver.expect(&mut events, changed(&a.id));
    driver.ok(driver.runtime.stop_sandbox(&a.id));
    assert_eq!(leases(LEASES), [b.ips[0].to_string()]);
    driver.ok(driver.runtime.remove_sandbox(&b.id));
    assert_eq!(leases(LEASES), [""; 0]);
    let rules = machine.output(machine.command("iptables").args(["-t", "nat", "-S"])).success().stdout;
    assert!(!rules.contains("10.77.0.2") && !rules.contains("10.77.0.3"), "{rules}");
    assert_eq!(rules.matches("-s 10.77.0.0/24 ! -o mesolet").count(), 1, "{rules}");
}

fn the_operators_cni_configuration_replaces_the_built_in_bridge(machine: &Machine) {
    let (dir, mut options) = without_cni_configuration(machine);
    let driver = Driver::with(machine, &options);
    machine.check("with no network, only a pod on the host's network runs", || {
        let refusal = driver.error_message(driver.runtime.run_sandbox(&driver.sandbox_spec("a")));
        assert!(refusal.contains("no CNI configuration") && refusal.contains("--pod-cidr"), "{refusal}");
        let on_host = driver.host_network_pod("on-host");
        driver.ok(driver.runtime.remove_sandbox(&on_host.id));
    });

    machine.step("the operator's network is used, and a failed setup leaves nothing");
    // This network has only one address.
    let range = json!({"subnet": "10.66.0.0/24", "rangeStart": "10.66.0.9", "rangeEnd": "10.66.0.9"});
    let ipam = json!({"type": "host-local", "ranges": [[range]]});
    machine.write(
        dir.join("10.conf"),
        json!({"cniVersion": "0.3.1", "name": "own", "type": "ptp", "ipam": ipam}).to_string(),
    );
    options.network.pod_cidr = "10.77.0.0/24".parse().ok();
    let driver = Driver::with(machine, &options);
    let a = wait_for("the network to be read", || driver.wait(driver.runtime.run_sandbox(&driver.sandbox_spec("a"))));
    assert_eq!(a.ips[0].to_string(), "10.66.0.9");
    assert!(
        driver
            .error_message(driver.runtime.run_sandbox(&driver.sandbox_spec("b")))
            .contains("no IP addresses available")
    );
    driver.ok(driver.runtime.remove_sandbox(&a.id));
    assert_eq!(leases("/var/lib/cni/networks"), [""; 0]);
    machine.assert_clean();
}

#[test]
fn an_address_is_released_when_someone_else_removes_the_sandbox_from_docker() {
    let machine = Machine::start(mesolet_integration::Runtime::Docker);
    let (_, mut options) = without_cni_configuration(&machine);
    options.network.pod_cidr = "10.77.0.0/30".parse().ok();
    let remove = |pod: &Pod| machine.output(machine.command("docker").args(["rm", "-f", &pod.id.0])).success();
    let driver = Driver::with(&machine, &options);
    remove(&driver.run_pod(driver.sandbox_spec("a")));

    // The range has room for one pod, and this process never saw the first sandbox.
    let driver = Driver::with(&machine, &options);
    let second = driver.run_pod(SandboxSpec { attempt: 1, ..driver.sandbox_spec("a") });
    remove(&second);
    assert_eq!(driver.ok(driver.runtime.sandbox(&second.id)), None);
    assert_eq!(leases("/run/cni/networks"), [""; 0]);
}

/// The packaged plugins end at CNI 1.0, so a script takes the calls of 1.1, and records them.
#[test]
fn docker_reads_a_network_of_cni_1_1_and_makes_its_calls() {
    let machine = Machine::start(mesolet_integration::Runtime::Docker);
    let (dir, mut options) = without_cni_configuration(&machine);
    let script = r#"#!/bin/sh
        cd "$(dirname "$0")"; cat >"$CNI_COMMAND.json"
        case $CNI_COMMAND in
          VERSION) echo '{"supportedVersions": ["1.0.0", "1.1.0"]}' ;;
          ADD) echo '{"ips": [{"address": "10.55.0.2/24"}]}' ;;
          STATUS) [ -e up ] || { echo '{"code": 50, "msg": "the daemon is down"}'; exit 1; } ;;
        esac"#;
    let plugins = machine.write("plugins/recorder", script).parent().unwrap().to_owned();
    machine.output(machine.command("chmod").arg("+x").arg(plugins.join("recorder"))).success();
    options.network.cni_bin_dir = [vec![plugins.clone()], options.network.bin_dirs()].concat();
    options.network.pod_network = Some(PodNetworkMode::Cni);
    let input = |call: &str| {
        fs::read(plugins.join(format!("{call}.json"))).ok().map(|it| serde_json::from_slice::<Value>(&it).unwrap())
    };
    let install = |name: &str, disable_gc: bool| {
        let list = json!({"name": name, "cniVersions": ["1.0.0", "1.1.0", "2.0.0"], "disableGC": disable_gc});
        machine.write(dir.join("10.conflist"), list.to_string());
        let driver = Driver::with(&machine, &options);
        driver.wait(driver.runtime.collect_network_garbage(NodeState::Running)).unwrap();
        driver
    };

    machine.step("real plugins in files of their own run in order, at a version that they have");
    let ipam =
        json!({"type": "host-local", "ranges": [[{"subnet": "10.66.0.0/24"}]], "routes": [{"dst": "0.0.0.0/0"}]});
    machine.write(dir.join("real/1.conf"), json!({"type": "ptp", "ipam": ipam}).to_string());
    machine
        .write(dir.join("real/2.conf"), json!({"type": "portmap", "capabilities": {"portMappings": true}}).to_string());
    let driver = install("real", false);
    assert_eq!(driver.wait(driver.runtime.network_problem()).unwrap(), None);
    let (first, _) = serve(&driver, publishing(&driver, "first", 8080));

    machine.step("STATUS says whether the network is ready");
    machine.write(dir.join("new/1.conf"), r#"{"type": "recorder"}"#);
    let driver = install("new", true);
    let problem = || driver.wait(driver.runtime.network_problem()).unwrap();
    let message = "the CNI plugin recorder failed its STATUS call: the daemon is down";
    assert_eq!(problem(), Some(NetworkProblem::NotReady(message.into())));
    machine.write("plugins/up", "");
    assert_eq!(problem(), None);
    assert_eq!(input("STATUS").unwrap(), json!({"name": "new", "cniVersion": "1.1.0", "type": "recorder"}));

    machine.step("GC keeps the sandboxes of every node, and needs --pod-network cni and no disableGC");
    let second = driver.run_pod(driver.sandbox_spec("second"));
    machine.write(dir.join("10.conflist"), r#"{"name": "new", "cniVersion": "1.1.0"}"#);
    let mut no_flag = options.clone();
    no_flag.network.pod_network = None;
    let other = Driver::with(&machine, &no_flag);
    other.wait(other.runtime.collect_network_garbage(NodeState::Running)).unwrap();
    assert_eq!(input("GC"), None);
    install("new", false);
    let valid = input("GC").unwrap()["cni.dev/valid-attachments"].take();
    for sandbox in [first.id, second.id] {
        assert!(valid.as_array().unwrap().contains(&json!({"containerID": sandbox.0, "ifname": "eth0"})), "{valid}");
    }
}

#[test]
fn a_bridge_goes_with_the_last_node_that_uses_it() {
    let machine = Machine::start(mesolet_integration::Runtime::Cri);
    let (dir, mut options) = without_cni_configuration(&machine);
    options.network.pod_cidr = "10.77.0.0/24".parse().ok();
    let end_a_node = || {
        let warden = Driver::with(&machine, &options);
        warden.wait(warden.runtime.collect_network_garbage(NodeState::Ended)).unwrap();
        let mut list = machine.command("sh");
        machine.output(list.args(["-c", r#"ip link; iptables-save; ls "$0" /run/cni/networks"#]).arg(&dir)).stdout
    };
    let other = Driver::with(&machine, &options);
    let pod = other.run_pod(publishing(&other, "a", 8080));
    other.ok(other.runtime.remove_sandbox(&pod.id));
    let left = end_a_node();
    assert!(["zz-mesolet", ": mesolet", "-j MASQUERADE"].iter().all(|it| left.contains(it)), "{left}");
    drop(other);
    let left = end_a_node().replace(&*dir.to_string_lossy(), "");
    assert!(!left.contains("mesolet") && !left.contains("CNI-"), "{left}");
}
