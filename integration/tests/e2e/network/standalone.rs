//! One real node with no Mesos, and a network namespace that stands in for a second node.

use std::fs::File;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use mesolet_integration::{Machine, NODE_IP, Runtime, Signal, http, pod, wait_for};
use nix::sched::{CloneFlags, setns};
use serde_json::json;

use super::{echo_server, sh};

#[test]
fn a_standalone_node_joins_the_cluster_network() {
    let machine = &Machine::start(Runtime::Docker);
    let api = machine.start_control_plane();
    api.apply(include_str!("../../../../deploy/rbac.yaml"));
    sh(
        machine,
        "iptables -P FORWARD DROP
         ip netns add peer; ip link add peer0 up master eth0 type veth peer name eth0 netns peer
         printf '%s\n' 'link set lo up' 'link set eth0 up' 'addr add 10.200.0.2/24 dev eth0' \
           'addr add 10.244.9.5/32 dev lo' 'route add default via 10.200.0.1' | ip -n peer -batch -",
    );
    let status = json!({"addresses": [{"type": "InternalIP", "address": "10.200.0.2"}]});
    let ports = json!([{"port": 80, "targetPort": 8080, "nodePort": 30080}]);
    let mut server = pod("server", json!({"containers": [{"sh": echo_server("server")}]}));
    (server["spec"]["nodeName"], server["spec"]["automountServiceAccountToken"]) = (json!("node1"), json!(false));
    api.apply(json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node1"}, "spec": {"podCIDR": "10.244.1.0/24"}},
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "peer"}, "spec": {"podCIDR": "10.244.9.0/24"}, "status": status},
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}, "spec": {"type": "NodePort", "ports": ports}},
        server,
    ]}));
    let mut kubelet = machine.mesolet(&["kubelet", "--await-pod-cidr", "--enable-server=false"]);
    kubelet.arg("--kubeconfig").arg(api.kubeconfig_for("system:node:node1", Some("system:nodes")));
    let kubelet = machine.spawn(kubelet.arg("--proxy-kubeconfig").arg(api.kubeconfig_for("system:kube-proxy", None)));

    let ip = api.wait_for_condition("pod/server", "Ready")["status"]["podIP"].as_str().unwrap().to_owned();
    machine.check("a pod's address is in the Node's pod CIDR", || {
        assert!(ip.starts_with("10.244.1."), "{ip}");
    });
    let server = machine.wait_for_container("server", "main");
    let fetch = |address: &str| {
        wait_for(address, || {
            let output = machine.exec(&server, &format!("timeout 3 wget -qO- http://{address}/"));
            if output.code == 0 { Ok(output.stdout.trim().to_owned()) } else { Err(output) }
        })
    };
    wait_for("a route to the peer", || sh(machine, "ip route").contains("10.244.9.0/24 via 10.200.0.2"));
    machine.check("a pod reaches the peer's pods with no NAT", || {
        let peer = in_peer(|| TcpListener::bind("10.244.9.5:8080").unwrap());
        let seen = thread::spawn(move || {
            let (mut stream, client) = peer.accept().unwrap();
            stream.write_all(b"HTTP/1.0 200 OK\r\nContent-Length: 4\r\n\r\npeer").unwrap();
            std::io::copy(&mut stream, &mut std::io::sink()).unwrap();
            client.ip().to_string()
        });
        assert_eq!(fetch("10.244.9.5:8080"), "peer");
        assert_eq!(seen.join().unwrap(), ip, "a pod on another node sees the pod's own address");
    });

    machine.step("a killed kube-proxy is restarted, and serves a new endpoint");
    // The Service gets its endpoint only after kube-proxy has crashed.
    let proxy = || {
        machine
            .processes()
            .into_iter()
            .find(|process| process.args.first().is_some_and(|it| it.ends_with("/kube-proxy")))
    };
    wait_for("kube-proxy", proxy).signal(Signal::SIGKILL);
    api.apply(json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4",
        "metadata": {"name": "s", "labels": {"kubernetes.io/service-name": "s"}},
        "ports": [{"name": "", "port": 8080}], "endpoints": [{"addresses": [ip]}],
    }));
    assert!(fetch(api.get("service/s")["spec"]["clusterIP"].as_str().unwrap()).starts_with("server"));
    let from_outside = || in_peer(|| http::get(&format!("{NODE_IP}:30080"), "/").unwrap().text());
    assert!(from_outside().starts_with("server"));
    assert!(kubelet.stderr().contains("kube-proxy ended with signal: 9"), "{}", kubelet.stderr());
    assert!(!std::fs::read("/var/lib/kubelet/network/kube-proxy.log").unwrap().is_empty());

    machine.check("a NetworkPolicy is enforced", || {
        let metadata = json!({"name": "closed"});
        api.apply(
            json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": {}}),
        );
        let address = format!("{ip}:8080").parse().unwrap();
        let connects = || in_peer(|| TcpStream::connect_timeout(&address, Duration::from_millis(500)).is_ok());
        wait_for("the pod to be closed", || !connects());
        api.kubectl(&["delete", "networkpolicy", "closed"]);
        wait_for("the pod to be open", connects);
    });

    machine.step("the route to a deleted Node goes");
    api.kubectl(&["delete", "node", "peer"]);
    let status = json!({"addresses": [{"type": "InternalIP", "address": "10.200.0.3"}]});
    let spec = json!({"podCIDR": "10.244.9.0/25"});
    api.apply(
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "next"}, "spec": spec, "status": status}),
    );
    wait_for("the route to go", || !sh(machine, "ip route").contains("10.244.9.0/24"));
    machine.step("kube-proxy dies with the kubelet, and its rules keep working");
    kubelet.signal(Signal::SIGKILL);
    wait_for("kube-proxy to die with the kubelet", || proxy().is_none());
    assert!(from_outside().starts_with("server"), "Services outlive the process");
}

fn in_peer<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let inside = || {
        setns(File::open("/run/netns/peer").unwrap(), CloneFlags::CLONE_NEWNET).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(inside).join()).unwrap()
}
