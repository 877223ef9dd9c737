//! Addresses, host ports and CNI.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

use mesolet_integration::{Machine, NODE_IP, http, on_both_runtimes, wait_for};
use mesolet_runtime::*;
use serde_json::json;

use super::node::{Node, Pod, changed, labels, options};

on_both_runtimes!(
    a_host_port_leads_to_one_pod_and_is_free_once_it_stops,
    a_bridge_on_the_pod_cidr_is_released_however_the_sandbox_ends,
    the_operators_network_wins_and_its_refusal_leaves_nothing,
);

fn publishing(node: &Node, name: &str, host_port: u16) -> SandboxSpec {
    let port = PortMapping { protocol: Protocol::Tcp, container_port: 80, host_port, host_ip: None };
    SandboxSpec { ports: vec![port], ..node.sandbox_spec(name) }
}

/// Serves the pod's name, and waits until that arrives through the host port.
fn serve(node: &Node, spec: SandboxSpec) -> (Pod, ContainerId) {
    let pod = node.run_pod(spec);
    let id = node.start(&pod, node.shell("web", "hostname >/tmp/index.html; exec httpd -f -h /tmp"));
    let address = format!("{NODE_IP}:{}", pod.spec.ports[0].host_port);
    assert_eq!(wait_for("the host port", || http::get(&address, "/")).text().trim(), pod.spec.hostname);
    (pod, id)
}

/// The directory that the machine's containerd reads, emptied, and options that name it.
fn without_cni_configuration(machine: &Machine) -> (PathBuf, Options) {
    let dir = machine.dir().join("daemon/cni");
    fs::create_dir_all(&dir).unwrap();
    fs::read_dir(&dir).unwrap().for_each(|file| fs::remove_file(file.unwrap().path()).unwrap());
    let network = NetworkOptions { cni_conf_dir: Some(dir.clone()), ..Default::default() };
    (dir, Options { network, ..options(machine) })
}

/// The addresses that the host-local plugin has given out.
fn leases(dir: &str) -> Vec<String> {
    let files = fs::read_dir(dir).unwrap().flat_map(|network| fs::read_dir(network.unwrap().path()).unwrap());
    files.map(|file| file.unwrap().file_name().display().to_string()).filter(|name| name.starts_with("10.")).collect()
}

fn a_host_port_leads_to_one_pod_and_is_free_once_it_stops(machine: &Machine) {
    let node = Node::new(machine);
    let (first, _) = serve(&node, publishing(&node, "first", 8080));
    assert_eq!(http::get(&format!("{}:80", first.ips[0]), "/").unwrap().text(), "first\n");

    let _other_program = TcpListener::bind((NODE_IP, 9090)).unwrap();
    for (port, holder) in [(8080, "the pod test/first"), (9090, "another program")] {
        let refusal = node.refusal(node.runtime.run_sandbox(&publishing(&node, "second", port)));
        assert!(refusal.contains(&format!("host port {port}/tcp is taken by {holder}")), "{refusal}");
    }
    assert_eq!(node.ok(node.runtime.list(&labels("second"))), Listing::default());

    node.ok(node.runtime.stop_sandbox(&first.id));
    serve(&node, publishing(&node, "second", 8080));
}

fn a_bridge_on_the_pod_cidr_is_released_however_the_sandbox_ends(machine: &Machine) {
    const LEASES: &str = "/run/cni/networks";
    let (_, mut options) = without_cni_configuration(machine);
    options.network.pod_cidr = "10.77.0.0/24".parse().ok();
    options.network.network_plugin_mtu = Some(1333);
    machine.output(machine.command("iptables").args(["-P", "FORWARD", "DROP"])).success();
    let node = Node::with(machine, &options);
    let (a, web) = serve(&node, publishing(&node, "a", 8080));
    let (b, _) = serve(&node, publishing(&node, "b", 8081));
    assert_eq!(a.ips, ["10.77.0.2".parse::<std::net::IpAddr>().unwrap()]);
    assert_eq!(node.exec(&web, "cat /sys/class/net/eth0/mtu"), "1333\n");
    let fetch = |address: &str| node.exec(&web, &format!("timeout 30 wget -qO- http://{address}/"));
    assert_eq!(fetch(&b.ips[0].to_string()), "b\n");
    assert_eq!(fetch(&format!("{NODE_IP}:8080")), "a\n", "a pod reaches itself through its host port");
    drop(node);

    let node = Node::with(machine, &options);
    assert_eq!(node.ok(node.runtime.sandbox(&a.id)).unwrap().ips, a.ips);
    let mut events = node.events();
    machine.kill(machine.containers().iter().find(|it| it.id == a.id.0).unwrap());
    node.expect(&mut events, changed(&a.id));
    node.ok(node.runtime.stop_sandbox(&a.id));
    assert_eq!(leases(LEASES), [b.ips[0].to_string()]);
    node.ok(node.runtime.remove_sandbox(&b.id));
    assert_eq!(leases(LEASES), [""; 0]);
    let rules = machine.output(machine.command("iptables").args(["-t", "nat", "-S"])).success().stdout;
    assert!(!rules.contains("10.77.0.2") && !rules.contains("10.77.0.3"), "{rules}");
    assert_eq!(rules.matches("-s 10.77.0.0/24 ! -o mesolet").count(), 1, "{rules}");
}

fn the_operators_network_wins_and_its_refusal_leaves_nothing(machine: &Machine) {
    let (dir, mut options) = without_cni_configuration(machine);
    let node = Node::with(machine, &options);
    let refusal = node.refusal(node.runtime.run_sandbox(&node.sandbox_spec("a")));
    assert!(refusal.contains("no CNI configuration") && refusal.contains("--pod-cidr"), "{refusal}");
    let on_host = node.plain_pod("on-host");
    node.ok(node.runtime.remove_sandbox(&on_host.id));

    // It has one address.
    let range = json!({"subnet": "10.66.0.0/24", "rangeStart": "10.66.0.9", "rangeEnd": "10.66.0.9"});
    let ipam = json!({"type": "host-local", "ranges": [[range]]});
    machine.write(
        dir.join("10.conf"),
        json!({"cniVersion": "0.3.1", "name": "own", "type": "ptp", "ipam": ipam}).to_string(),
    );
    options.network.pod_cidr = "10.77.0.0/24".parse().ok();
    let node = Node::with(machine, &options);
    let a = wait_for("the network to be read", || node.wait(node.runtime.run_sandbox(&node.sandbox_spec("a"))));
    assert_eq!(a.ips[0].to_string(), "10.66.0.9");
    assert!(node.refusal(node.runtime.run_sandbox(&node.sandbox_spec("b"))).contains("no IP addresses available"));
    node.ok(node.runtime.remove_sandbox(&a.id));
    assert_eq!(leases("/var/lib/cni/networks"), [""; 0]);
    machine.assert_clean();
}

#[test]
fn an_address_is_released_when_someone_else_removes_the_sandbox_from_docker() {
    let machine = Machine::start(mesolet_integration::Runtime::Docker);
    let (_, mut options) = without_cni_configuration(&machine);
    options.network.pod_cidr = "10.77.0.0/30".parse().ok();
    let remove = |pod: &Pod| machine.output(machine.command("docker").args(["rm", "-f", &pod.id.0])).success();
    let node = Node::with(&machine, &options);
    remove(&node.run_pod(node.sandbox_spec("a")));

    // The range has room for one pod, and this process never saw the first sandbox.
    let node = Node::with(&machine, &options);
    let second = node.run_pod(SandboxSpec { attempt: 1, ..node.sandbox_spec("a") });
    remove(&second);
    assert_eq!(node.ok(node.runtime.sandbox(&second.id)), None);
    assert_eq!(leases("/run/cni/networks"), [""; 0]);
}
