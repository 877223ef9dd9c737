//! Real packets between network namespaces. Nodes 1 and 2 share a link, node 3 and the control plane's machine 4 have
//! one each, and the router between them drops pods' addresses.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;

use ipnet::IpNet;
use mesolet_config::{ClusterNetworkOptions, VxlanMode};
use nix::sched::{CloneFlags, setns, unshare};

use super::control_plane::AnnouncedMachine;
use super::machine::{LocalMachine, remove};
use super::paths::Endpoint;
use crate::peers::{Peer, Peers};

const PATIENCE: Duration = Duration::from_secs(20);
const CONTROL: u16 = 4;

struct Lab {
    is_v6: bool,
    namespaces: BTreeMap<String, File>,
    nodes: Peers,
    control_plane: Vec<AnnouncedMachine>,
}

/// Runs on a thread of its own, which moves between the namespaces.
fn with_lab(is_v6: bool, test: impl AsyncFnOnce(&mut Lab) + Send) {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(test(&mut Lab::new(is_v6)));
    };
    std::thread::scope(|scope| scope.spawn(run).join()).unwrap();
}

impl Lab {
    fn new(is_v6: bool) -> Self {
        let mut lab = Self { is_v6, namespaces: BTreeMap::new(), nodes: Peers::new(), control_plane: Vec::new() };
        for name in ["router", "node1", "node2", "node3", "node4", "pod1", "pod2", "pod3"] {
            unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace needs root");
            lab.namespaces.insert(name.into(), File::open("/proc/thread-self/ns/net").unwrap());
            let settings =
                "cd /proc/sys/net; echo 1 | tee ipv4/ip_forward ipv4/conf/all/rp_filter ipv6/conf/all/forwarding";
            lab.sh(name, &format!("ip link set lo up; {settings}; echo 0 >ipv6/conf/default/accept_dad"));
        }
        let (ip, iptables, bits) = if is_v6 { ("ip -6", "ip6tables", 64) } else { ("ip", "iptables", 24) };
        for n in 1..=CONTROL {
            let (node, address, link) = (format!("node{n}"), lab.node(n), n.max(2));
            let bridge = |name: &str, address| {
                format!("ip link add {name} up type bridge; ip addr add {address}/{bits} dev {name}")
            };
            let connect = |from: &str, bridge: &str, to: &str, address, gateway| {
                let to_file = format!("/proc/{}/fd/{}", std::process::id(), lab.namespaces[to].as_raw_fd());
                lab.sh(from, &format!("ip link add {to} up master {bridge} type veth peer name eth0 netns {to_file}"));
                let up = format!("ip link set eth0 up; ip addr add {address}/{bits} dev eth0");
                lab.sh(to, &format!("{up}; {ip} route add default via {gateway}"));
            };
            let gateway = lab.address(0, link, 99);
            if n != 2 {
                lab.sh("router", &bridge(&format!("link{link}"), gateway));
            }
            connect("router", &format!("link{link}"), &node, address, gateway);
            if n != CONTROL {
                let (gateway, pods) = (lab.address(1, n, 1), IpNet::new(lab.pod(n), bits).unwrap().trunc());
                lab.sh("router", &format!("{ip} rule add from {pods} blackhole; {ip} rule add to {pods} blackhole"));
                lab.sh(&node, &bridge("mesolet0", gateway));
                lab.sh(&node, &format!("{iptables} -t nat -A POSTROUTING -s {pods} ! -o mesolet0 -j MASQUERADE"));
                connect(&node, "mesolet0", &format!("pod{n}"), lab.pod(n), gateway);
                lab.nodes.insert(node, Peer { pods, address, announcement: None });
            }
        }
        lab
    }

    fn address(&self, kind: u16, subnet: u16, host: u16) -> IpAddr {
        let text =
            if self.is_v6 { format!("fd00:{kind}:{subnet}::{host}") } else { format!("10.{kind}.{subnet}.{host}") };
        text.parse().unwrap()
    }

    fn node(&self, n: u16) -> IpAddr {
        self.address(0, n.max(2), n)
    }

    fn pod(&self, n: u16) -> IpAddr {
        self.address(1, n, 2)
    }

    fn enter(&self, name: &str) {
        setns(&self.namespaces[name], CloneFlags::CLONE_NEWNET).unwrap();
    }

    #[track_caller]
    fn sh(&self, name: &str, script: &str) -> String {
        self.enter(name);
        let output =
            Command::new("sh").env("PATH", crate::programs::search_path()).args(["-ec", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn machine<'a>(&self, n: u16, options: &'a ClusterNetworkOptions) -> LocalMachine<'a> {
        LocalMachine::new(n, options, self.nodes.get(&format!("node{n}")).map(|node| node.pods))
    }

    /// Syncs a machine, and passes its announcement on.
    async fn sync(&mut self, n: u16, machine: &mut LocalMachine<'_>) {
        self.enter(&format!("node{n}"));
        machine.sync(self.node(n), &self.nodes, &self.control_plane).await.unwrap();
        let announced = machine.announced.clone().unwrap();
        match self.nodes.get_mut(&format!("node{n}")) {
            Some(node) => node.announcement = Some(announced.announcement),
            None => self.control_plane = vec![announced],
        }
    }

    /// Each round has new processes.
    async fn converge(&mut self, options: &ClusterNetworkOptions) {
        for n in (1..=CONTROL).chain(1..=CONTROL) {
            self.sync(n, &mut self.machine(n, options)).await;
        }
    }

    fn udp(&self, name: &str, port: u16) -> UdpSocket {
        self.enter(name);
        let socket = UdpSocket::bind((if self.is_v6 { "::" } else { "0.0.0.0" }, port)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket
    }

    /// Sends a full segment's worth several times each way, and returns the client's address as the server sees it.
    #[track_caller]
    fn dial(&self, client: &str, address: IpAddr, server: &str) -> IpAddr {
        self.enter(server);
        let listener = TcpListener::bind((if self.is_v6 { "::" } else { "0.0.0.0" }, 0)).unwrap();
        self.enter(client);
        let to = SocketAddr::new(address, listener.local_addr().unwrap().port());
        let near =
            TcpStream::connect_timeout(&to, PATIENCE).unwrap_or_else(|error| panic!("{client} to {to}: {error}"));
        let (far, source) = listener.accept().unwrap();
        for (mut from, mut to) in [(&near, &far), (&far, &near)] {
            from.write_all(&[7; 9000]).unwrap();
            to.set_read_timeout(Some(PATIENCE)).unwrap();
            to.read_exact(&mut [0; 9000]).unwrap();
        }
        source.ip()
    }

    fn state(&self, name: &str) -> String {
        let routes = "for v in -4 -6; do ip $v route show table all proto 109; ip $v rule; done";
        let entries = "ip neigh show nud permanent; bridge fdb | grep dst || true";
        self.sh(name, &format!("ip -o link | cut -d: -f1,2; {routes}; {entries}; iptables -t nat -S; iptables -S"))
    }
}

async fn everyone_reaches_pods_under_their_own_address(lab: &mut Lab) {
    lab.sh("node3", "ip link set eth0 mtu 1400");
    lab.converge(&ClusterNetworkOptions::default()).await;
    // TCP needs no word that a packet was too big.
    let deaf = "add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c";
    lab.sh(
        "pod1",
        &format!("nft '{deaf} icmp type destination-unreachable drop; {deaf} icmpv6 type packet-too-big drop'"),
    );
    let route = |to| lab.sh("node1", &format!("ip route get {to}"));
    assert!(route(lab.pod(2)).contains("dev eth0"), "{}", route(lab.pod(2)));
    let mtu = if lab.is_v6 { "mtu 1330" } else { "mtu 1350" };
    assert!(["dev mesolet-vx0001", mtu].iter().all(|it| route(lab.pod(3)).contains(it)), "{}", route(lab.pod(3)));
    for (from, to) in [(1, 2), (1, 3), (3, 2)] {
        let (pod, node) = (format!("pod{from}"), format!("node{from}"));
        assert_eq!(lab.dial(&pod, lab.pod(to), &format!("pod{to}")), lab.pod(from));
        assert_eq!(lab.dial(&pod, lab.node(to), &format!("node{to}")), lab.pod(from));
        assert_eq!(lab.dial(&node, lab.pod(to), &format!("pod{to}")), lab.node(from));
        assert_eq!(lab.dial("node4", lab.pod(to), &format!("pod{to}")), lab.node(CONTROL));
        assert_eq!(lab.dial(&pod, lab.node(CONTROL), "node4"), lab.node(from));
    }
}

#[test]
fn as_root_pods_are_reached_directly_and_by_vxlan_under_their_own_address() {
    with_lab(false, everyone_reaches_pods_under_their_own_address);
}

#[test]
fn as_root_ipv6_pods_are_reached_too() {
    with_lab(true, everyone_reaches_pods_under_their_own_address);
}

#[test]
fn as_root_a_pod_whose_mtu_is_too_large_for_the_tunnel_learns_it() {
    with_lab(false, async |lab| {
        lab.converge(&ClusterNetworkOptions::default()).await;
        let (client, server) = (lab.udp("pod1", 0), lab.udp("pod3", 9));
        let send = |size| client.send_to(&vec![7; size], (lab.pod(3), 9)).unwrap();
        let receive = || server.recv(&mut vec![0; 65_536]).unwrap();
        assert_eq!(send(60_000), receive());
        send(1472);
        lab.sh("pod1", "timeout 20 sh -c 'until ip route get 10.1.3.2 | grep -q mtu.1450; do :; done'");
        assert_eq!(send(1472), receive());
    });
}

#[test]
fn as_root_a_translated_connection_keeps_its_source_unless_it_needs_the_nodes() {
    with_lab(false, async |lab| {
        // As kube-proxy does for a NodePort, these masquerade all that they translate.
        let services = [("10.96.0.1", lab.pod(1)), ("10.96.0.2", lab.pod(3)), ("10.96.0.3", lab.node(3))];
        let ports = [("node1", services.to_vec()), ("node3", vec![("10.0.3.3 -s 10.1.2.0/24", lab.pod(3))])];
        for (node, translations) in ports {
            lab.sh(node, "iptables -t nat -I POSTROUTING -m conntrack --ctstate DNAT -j MASQUERADE");
            for (from, to) in translations {
                lab.sh(node, &format!("iptables -t nat -A PREROUTING -d {from} -j DNAT --to-destination {to}"));
            }
        }
        lab.sh("node1", "echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables; bridge link set dev pod1 hairpin on");
        lab.sh("router", "ip route add 10.96.0.0/24 via 10.0.2.1");
        lab.converge(&ClusterNetworkOptions::default()).await;
        let service = |n| IpAddr::from([10, 96, 0, n]);
        assert_eq!(lab.dial("pod1", service(1), "pod1"), lab.address(1, 1, 1));
        assert_eq!(lab.dial("pod1", service(2), "pod3"), lab.pod(1));
        assert_eq!(lab.dial("pod1", service(3), "node3"), lab.node(1));
        assert_eq!(lab.dial("pod2", lab.node(3), "pod3"), lab.pod(2));
        assert_eq!(lab.dial("router", service(2), "pod3"), lab.node(1));
    });
}

/// VXLAN that holds a datagram of one byte, from `source` to port 9 of `target`.
fn encapsulated(to: Endpoint, source: [u8; 4], target: [u8; 4], byte: u8) -> Vec<u8> {
    let mut ip = [&[0x45, 0, 0, 29, 0, 0, 0, 0, 64, 17, 0, 0][..], &source, &target].concat();
    let sum: u32 = ip.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    ip[10..12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    let (vni, udp) = ((to.listener.vni << 8).to_be_bytes(), [0, 9, 0, 9, 0, 9, 0, 0, byte]);
    [&[8, 0, 0, 0][..], &vni, &to.mac(), &[2, 0, 0, 0, 0, 1, 8, 0], &ip, &udp].concat()
}

#[test]
fn as_root_vxlan_is_accepted_only_from_nodes_and_only_with_their_addresses_inside() {
    with_lab(false, async |lab| {
        lab.converge(&ClusterNetworkOptions::default()).await;
        let to = Endpoint {
            address: lab.node(3),
            listener: lab.nodes["node3"].announcement.clone().unwrap().vxlan.unwrap(),
        };
        let (port, server) = (to.listener.port, lab.udp("pod3", 9));
        let translate = |node, matching: &str, to: &str| {
            lab.sh(node, &format!("iptables -t nat -A PREROUTING -p udp {matching} -j DNAT --to-destination {to}"));
        };
        translate("node1", "--dport 1", &format!("10.0.3.3:{port}"));
        translate("node3", "--dport 2", &format!("10.0.3.3:{port}"));
        // A host port with VXLAN's number.
        translate("node3", &format!("-i eth0 --dport {port}"), "10.1.3.2:9");
        let (pod, node, gateway) = ([10, 1, 1, 2], lab.node(3), lab.address(1, 3, 1));
        let forged = [
            ("pod1", (node, port), pod),
            ("pod1", (lab.node(1), 1), pod),
            ("pod1", (node, 2), pod),
            ("pod1", (gateway, port), pod),
            ("pod3", (node, port), pod),
            ("pod3", (gateway, port), pod),
            ("router", (node, port), pod),
            ("node1", (node, port), [10, 9, 9, 9]),
        ];
        for (case, (sender, address, source)) in (1..).zip(forged) {
            // The same packet from a Node arrives, and shows that the one before it had its chance.
            for (sender, address, source, byte) in [(sender, address, source, case), ("node1", (node, port), pod, 0)] {
                lab.udp(sender, 0).send_to(&encapsulated(to, source, [10, 1, 3, 2], byte), address).unwrap();
            }
            let mut byte = [0];
            assert_eq!((server.recv(&mut byte).unwrap(), byte), (1, [0]), "{sender} to {address:?}");
        }
    });
}

#[test]
fn as_root_a_restart_changes_nothing_and_a_removal_leaves_nothing() {
    with_lab(false, async |lab| {
        // The operator's route wins, and stays.
        lab.sh("node1", "ip route add 10.1.2.0/24 via 10.0.2.77");
        let (before, options) = (lab.state("node1"), ClusterNetworkOptions::default());
        super::iptables::keep_sources(1, lab.nodes["node1"].pods, &[]).await.unwrap();
        lab.converge(&options).await;
        let converged = lab.state("node1");
        assert!(!converged.contains("MESOLET-PEERS"), "{converged}");
        assert!(lab.sh("node1", "ip route get 10.1.2.2").contains("via 10.0.2.77"));
        let mut machine = lab.machine(1, &options);
        lab.sync(1, &mut machine).await;
        assert_eq!(lab.state("node1"), converged);

        lab.sh(
            "node1",
            "ip link set mesolet-vx0001 down; ip rule del priority 109; nft delete table mesolet-0001-peers",
        );
        machine.table_lost().await;
        machine.forget();
        lab.sync(1, &mut machine).await;
        assert_eq!(lab.dial("pod1", lab.node(3), "node3"), lab.pod(1));

        lab.nodes.remove("node3");
        lab.sync(1, &mut machine).await;
        let state = lab.state("node1");
        assert!(!state.contains("10.1.3.") && !state.contains("10.0.3.") && state.contains("10.0.4.4"), "{state}");
        remove(1, lab.nodes["node1"].pods).await.unwrap();
        assert_eq!(lab.state("node1"), before);
        assert!(lab.sh("node1", "ip route").contains("via 10.0.2.77"));
    });
}

#[test]
fn as_root_one_end_can_force_vxlan_on_a_port_of_its_own_and_a_single_link_has_no_device() {
    with_lab(false, async |lab| {
        let options = ClusterNetworkOptions::default();
        let forced = ClusterNetworkOptions { vxlan: VxlanMode::Always, vxlan_port: 999, ..options.clone() };
        lab.nodes.remove("node3");
        let mut first = lab.machine(1, &options);
        for (options, has_device) in [(&options, false), (&forced, true), (&options, false)] {
            let mut second = lab.machine(2, options);
            for _ in 0..2 {
                lab.sync(1, &mut first).await;
                lab.sync(2, &mut second).await;
            }
            assert_eq!(["node1", "node2"].map(|node| lab.state(node).contains("mesolet-vx")), [has_device; 2]);
            assert_eq!(lab.dial("pod1", lab.pod(2), "pod2"), lab.pod(1));
        }
    });
}

#[test]
fn as_root_without_its_table_a_node_has_no_vxlan_and_still_reaches_its_own_link() {
    with_lab(false, async |lab| {
        let options = ClusterNetworkOptions::default();
        lab.converge(&options).await;
        // No other process can change a table that has an owner.
        lab.sh("node1", "nft delete table mesolet-0001-peers");
        let mut nft = Command::new(crate::find_program("nft").unwrap());
        let mut owner = nft.arg("-i").stdin(std::process::Stdio::piped()).spawn().unwrap();
        writeln!(owner.stdin.as_ref().unwrap(), "add table mesolet-0001-peers {{ flags owner; }}").unwrap();
        lab.sh("node1", "timeout 20 sh -c 'until nft list tables | grep -q peers; do :; done'");
        let mut machine = lab.machine(1, &options);
        let error = machine.sync(lab.node(1), &lab.nodes, &lab.control_plane).await.unwrap_err();
        assert!(matches!(error, super::machine::Error::Nft(_)), "{error}");
        assert_eq!(machine.announced.unwrap().announcement.vxlan, None);
        assert!(!lab.state("node1").contains("mesolet-vx"));
        assert_eq!(lab.dial("pod1", lab.pod(2), "pod2"), lab.pod(1));
        owner.wait().unwrap();
    });
}
