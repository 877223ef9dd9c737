//! Three agents behind a router that drops pods' addresses.

use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use mesolet_integration::{Cluster, Machine, NetworkNamespace, Runtime, Signal, pod, wait_for};
use serde_json::{Value, json};

use super::services;
use crate::conformance::python;

const AGENTS: [&str; 3] = ["agent-1", "agent-2", "agent-3"];
const PORT: u16 = 7000;
const HOST_PORT: u16 = 31070;
const PATIENCE: Duration = Duration::from_secs(20);

/// Rules of the host's own, which stand before and after Docker's, and a strict reverse path filter.
const HOSTS_RULES: &str = "iptables -I FORWARD -s 192.0.2.1 -j DROP; iptables -A FORWARD -s 192.0.2.2 -j DROP
    iptables -t nat -I POSTROUTING -s 192.0.2.3 -j MASQUERADE; iptables -A INPUT -s 192.0.2.4 -j DROP
    nft 'add table inet own; add chain inet own in { type filter hook input priority 0; }
         add rule inet own in ip saddr 192.0.2.5 drop'
    ip rule add from 192.0.2.6 lookup 77; echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter";
const LIST_HOSTS_RULES: &str = "{ iptables -S; iptables -t nat -S; nft list table inet own; ip rule; } |
    grep -v -e KUBE- -e CNI- -e mesolet -e 'proto 109'";

#[test]
#[ignore = "make test-long"]
fn each_agent_has_a_subnet_of_its_own_on_cri() {
    agents_reach_each_other(Runtime::Cri, 3, "iptables");
}

#[test]
#[ignore = "make test-long"]
fn two_of_three_agents_share_a_subnet_on_docker_with_kube_proxy_on_nftables() {
    agents_reach_each_other(Runtime::Docker, 2, "nftables");
}

#[test]
#[ignore = "make test-long"]
fn the_conformance_cases_pass_on_cri() {
    conformance_cases_pass(Runtime::Cri, "iptables");
}

#[test]
#[ignore = "make test-long"]
fn the_conformance_cases_pass_on_docker_with_kube_proxy_on_nftables() {
    conformance_cases_pass(Runtime::Docker, "nftables");
}

fn start<'m>(machine: &'m Machine, runtime: Runtime, subnets: u8, proxy_mode: &str) -> Cluster<'m> {
    let flags = [format!("--subnets={subnets}"), format!("--arg=scheduler=--proxy-mode={proxy_mode}")];
    machine.start_cluster(runtime, 3, &flags.each_ref().map(String::as_str))
}

/// Among them are a webhook and an aggregated API, which the API server calls from a fourth subnet.
fn conformance_cases_pass(runtime: Runtime, proxy_mode: &str) {
    let machine = Machine::without_runtime();
    let cluster = start(&machine, runtime, 3, proxy_mode);
    let folders = ["cases/network", "more/network", "official/services", "official/dns", "official/api-server"];
    for folder in folders.into_iter().chain(["official-serial/api-server"]) {
        machine.check(folder, || {
            let (suite, area) = folder.split_once('/').unwrap();
            let mut run = python(&machine, "kubelet-conformance");
            run.env("KUBECONFIG", cluster.kubeconfig()).args([
                "run.py",
                suite,
                "--jobs=6",
                "--only",
                &format!("{area}/*"),
            ]);
            assert!(run.status().unwrap().success(), "cases failed; see above");
        });
    }
}

/// A pod on each agent, with a Service of its own. The test holds its sockets.
struct Server {
    network: NetworkNamespace,
    address: IpAddr,
    node: IpAddr,
    cluster_ip: IpAddr,
    node_port: u16,
    tcp: TcpListener,
    udp: UdpSocket,
}

fn start_servers(cluster: &Cluster) -> [Server; 3] {
    for (node_port, name) in (30071..).zip(AGENTS) {
        let ports = |more: Value| {
            ["TCP", "UDP"].map(|protocol| {
                let mut port = more.clone();
                (port["name"], port["protocol"]) = (json!(protocol.to_lowercase()), json!(protocol));
                port
            })
        };
        let container = json!({"ports": ports(json!({"containerPort": PORT, "hostPort": HOST_PORT}))});
        let mut pod = pod(name, json!({"nodeName": name, "containers": [container]}));
        pod["metadata"]["labels"] = json!({"app": name});
        cluster.apply(pod);
        let ports = ports(json!({"port": PORT, "nodePort": node_port}));
        let spec = json!({"type": "NodePort", "selector": {"app": name}, "ports": ports});
        cluster.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}));
    }
    AGENTS.map(|name| {
        let pod = cluster.wait_for_condition(&format!("pod/{name}"), "Ready");
        let (network, service) = (NetworkNamespace::of_pod(&pod), cluster.get(&format!("service/{name}")));
        let ip = |value: &Value| value.as_str().unwrap().parse().unwrap();
        Server {
            address: ip(&pod["status"]["podIP"]),
            node: ip(&pod["status"]["hostIP"]),
            cluster_ip: ip(&service["spec"]["clusterIP"]),
            node_port: service["spec"]["ports"][0]["nodePort"].as_u64().unwrap() as u16,
            tcp: network.enter(|| TcpListener::bind(("0.0.0.0", PORT)).unwrap()),
            udp: udp_socket(&network, PORT),
            network,
        }
    })
}

fn udp_socket(network: &NetworkNamespace, port: u16) -> UdpSocket {
    let socket = network.enter(|| UdpSocket::bind(("0.0.0.0", port)).unwrap());
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

impl Server {
    /// Returns both ends.
    fn connect(&self, client: &NetworkNamespace, to: SocketAddr) -> std::io::Result<[TcpStream; 2]> {
        let near = client.enter(|| TcpStream::connect_timeout(&to, Duration::from_secs(2)))?;
        Ok([near, self.tcp.accept()?.0])
    }

    /// Sends a mebibyte each way by TCP, and datagrams around each MTU, none of them twice. Returns the source that the
    /// server saw.
    #[track_caller]
    fn exchange(&self, client: &NetworkNamespace, to: impl Into<SocketAddr>) -> IpAddr {
        let to = to.into();
        let [near, far] = wait_for(&format!("a connection to {to}"), || self.connect(client, to));
        let sent = Vec::from_iter((0..1 << 20).map(|index: u32| (index % 251) as u8));
        for (mut writer, mut reader) in [(&near, &far), (&far, &near)] {
            let mut received = vec![0; sent.len()];
            reader.set_read_timeout(Some(PATIENCE)).unwrap();
            writer.set_write_timeout(Some(PATIENCE)).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| writer.write_all(&sent).unwrap());
                reader.read_exact(&mut received).unwrap_or_else(|error| panic!("TCP to {to}: {error}"));
            });
            assert!(received == sent, "TCP to {to}");
        }
        let socket = udp_socket(client, 0);
        for size in [1422, 1423, 1472, 1473, 60_000] {
            self.echo(&socket, to, &sent[..size]);
        }
        far.peer_addr().unwrap().ip()
    }

    #[track_caller]
    fn echo(&self, client: &UdpSocket, to: SocketAddr, sent: &[u8]) {
        let (mut buffer, what) = (vec![0; 65_536], format!("{} bytes of UDP to {to}", sent.len()));
        client.send_to(sent, to).unwrap();
        let (size, from) = self.udp.recv_from(&mut buffer).expect(&what);
        self.udp.send_to(&buffer[..size], from).unwrap();
        let size = client.recv(&mut buffer).expect(&what);
        assert!(buffer[..size] == *sent, "{what}");
    }
}

fn agents_reach_each_other(runtime: Runtime, subnets: u8, proxy_mode: &str) {
    let machine = &Machine::without_runtime();
    let cluster = &start(machine, runtime, subnets, proxy_mode);
    let sh = |host: &str, script: &str| cluster.on(host, &["sh", "-ec", script]).success().stdout;
    let hosts_rules = || AGENTS.map(|agent| sh(agent, LIST_HOSTS_RULES));
    AGENTS.into_iter().for_each(|agent| _ = sh(agent, HOSTS_RULES));
    let rules_before = hosts_rules();
    machine.step("a new executor starts among the host's rules");
    let mut restart = machine.mesolet(&["node", "restart", "agent-2", "--force"]);
    machine.output(restart.env("KUBECONFIG", cluster.kubeconfig())).success();
    services::check_across_agents(machine, cluster);
    let servers = &start_servers(cluster);
    let [first, second, third] = servers;

    machine.check("only agents on one link have a direct route", || {
        let is_tunnel = |to: &Server| sh("agent-1", &format!("ip route get {}", to.address)).contains("mesolet-vx");
        assert_eq!([second, third].map(is_tunnel), [true, subnets == 3]);
        assert_eq!(cluster.kubectl(&["exec", "agent-1", "--", "cat", "/sys/class/net/eth0/mtu"]), "1450\n");
    });
    machine.check("large packets pass between pods by every way, under the client's address", || {
        for (client, server) in [(first, second), (first, third), (second, third), (third, first)] {
            let ports = [(server.node, HOST_PORT), (server.node, server.node_port), (client.node, server.node_port)];
            for to in [(server.address, PORT), (server.cluster_ip, PORT)].into_iter().chain(ports) {
                assert_eq!(server.exchange(&client.network, to), client.address, "{to:?}");
            }
        }
    });
    machine.check("a NodePort leads on to a third agent", || {
        assert_eq!(third.exchange(&first.network, (second.node, third.node_port)), second.node);
    });
    machine.check("hosts reach pods under their own address", || {
        for (name, to) in [("agent-1", second.address), ("agent-1", second.cluster_ip), ("control", second.address)] {
            let (host, to) = (cluster.host(name), SocketAddr::new(to, PORT));
            let [_, far] = wait_for("a connection", || second.connect(&host.network(), to));
            assert_eq!(far.peer_addr().unwrap().ip().to_string(), host.address);
        }
    });
    machine.check("a pod cannot send VXLAN", || forged_vxlan_is_dropped(cluster, servers));
    machine.check("no packet is lost while the child restarts", || {
        let (host, is_done, socket) = (cluster.host("agent-1"), AtomicBool::new(false), udp_socket(&first.network, 0));
        thread::scope(|scope| {
            scope.spawn(|| {
                // At most two minutes, in case the check fails.
                for _ in (0..60_000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                    second.echo(&socket, (second.address, PORT).into(), b"ping");
                    thread::sleep(Duration::from_millis(2));
                }
            });
            // Its return shows that the new child has gone over everything.
            sh("agent-1", "ip rule del priority 109");
            host.child().signal(Signal::SIGKILL);
            wait_for("the routing rule", || sh("agent-1", "ip rule").contains("proto 109"));
            is_done.store(true, Ordering::Relaxed);
        });
    });
    machine.check("a policy tells pods apart across subnets, also through Services and host ports", || {
        let from = json!([{"podSelector": {"matchLabels": {"app": "agent-1"}}}]);
        let spec = json!({"podSelector": {"matchLabels": {"app": "agent-2"}}, "ingress": [{"from": from}]});
        let metadata = json!({"name": "first-only"});
        cluster.apply(
            json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}),
        );
        wait_for("the policy", || second.connect(&third.network, (second.address, PORT).into()).is_err());
        let on_node = [HOST_PORT, second.node_port].map(|port| (second.node, port));
        for to in [(second.address, PORT), (second.cluster_ip, PORT)].into_iter().chain(on_node) {
            assert_eq!(second.exchange(&first.network, to), first.address);
            assert!(second.connect(&third.network, to.into()).is_err(), "{to:?}");
        }
    });
    machine
        .check("the hosts' and Docker's rules keep their text and order", || assert_eq!(hosts_rules(), rules_before));

    machine.step("teardown removes the devices, routes and rules");
    let mut teardown = machine.mesolet(&["teardown", "--yes", "--master", cluster.master_url()]);
    machine.output(teardown.arg("--kubeconfig").arg(cluster.kubeconfig())).success();
    for agent in AGENTS {
        wait_for("nothing to be left", || {
            let all = sh(agent, "ip -o link; ip rule; ip route show table all; iptables-save; nft list tables");
            let is_left =
                |line: &&str| ["mesolet", "proto 109", "KUBE-", "kube-proxy"].iter().any(|it| line.contains(it));
            all.lines().find(is_left).map_or(Ok(()), |line| Err(line.to_owned()))
        });
    }
    assert_eq!(hosts_rules(), rules_before);
    assert!(cluster.list("configmaps -n mesolet-network").iter().all(|it| it["metadata"]["name"] != "control-plane"));
}

/// Each packet holds a datagram of one byte for the second pod, in the first pod's name.
fn forged_vxlan_is_dropped(cluster: &Cluster, [first, second, third]: &[Server; 3]) {
    let links = cluster.on("agent-2", &["ip", "-json", "-details", "link", "show", "type", "vxlan"]).success().stdout;
    let link = &serde_json::from_str::<Value>(&links).unwrap()[0];
    let [vni, port] = ["id", "port"].map(|field| link["linkinfo"]["info_data"][field].as_u64().unwrap() as u32);
    let mac = link["address"].as_str().unwrap().split(':').map(|byte| u8::from_str_radix(byte, 16).unwrap());
    let [IpAddr::V4(source), IpAddr::V4(target)] = [first.address, second.address] else { panic!("not IPv4") };
    let mut ip = [&[0x45, 0, 0, 29, 0, 0, 0, 0, 64, 17, 0, 0][..], &source.octets(), &target.octets()].concat();
    let sum: u32 = ip.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    ip[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    let ethernet = Vec::from_iter(mac.chain([2, 0, 0, 0, 0, 1, 8, 0]));
    let headers =
        [&[8, 0, 0, 0][..], &(vni << 8).to_be_bytes(), &ethernet, &ip, &[0, 9], &PORT.to_be_bytes(), &[0, 9, 0, 0]];
    let send = |from: &NetworkNamespace, to: IpAddr, byte: u8| {
        udp_socket(from, 0).send_to(&[headers.concat(), vec![byte]].concat(), (to, port as u16)).unwrap();
    };
    let gateway = IpAddr::V4((target.to_bits() & !0xff | 1).into());
    for pod in [first, second, third] {
        [second.node, gateway].into_iter().for_each(|to| send(&pod.network, to, 1));
    }
    // The same packet from a Node arrives, and shows that those before it had their chance.
    send(&cluster.host("agent-1").network(), second.node, 0);
    let mut byte = [9];
    assert_eq!((second.udp.recv(&mut byte).unwrap(), byte), (1, [0]));
}
