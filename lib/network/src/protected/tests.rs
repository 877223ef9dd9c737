use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, connect, socket};

use super::rules::{Inputs, PURPOSE, table};
use super::*;
use crate::nft::Tables;
use crate::test_bridge::{Pod, add_bridge, in_namespace, sh};

const TIMEOUT: Duration = Duration::from_secs(20);

/// A node with two pods, a container of Docker's, and a link to one other machine. That has a master, and stands for
/// another node, with its bridge's address and a pod's.
struct Testbed {
    pod: Pod,
    neighbour: Pod,
    machine: Pod,
    _container: Pod,
    listeners: Vec<TcpListener>,
    inputs: Inputs,
}

impl Testbed {
    fn new() -> Self {
        add_bridge("10.1.0.1/24");
        let (pod, neighbour) = (Pod::new("a", "10.1.0.2/24"), Pod::new("b", "10.1.0.3/24"));
        let (machine, container) = (Pod::behind_link("m", "10.0.0.2/24"), Pod::behind_link("d", "172.17.0.2/24"));
        machine.sh("for it in 10.0.0.3 10.1.1.1 10.1.1.2; do ip addr add $it dev eth0; done");
        sh(
            "ip addr add 10.0.0.1/24 dev m; ip route add 10.1.1.0/24 via 10.0.0.2; ip link set pods type bridge nf_call_iptables 1",
        );
        sh(
            "ip link add docker0 up type bridge; ip link set dev d master docker0; ip addr add 172.17.0.1/24 dev docker0",
        );
        sh("nft 'table ip host { chain c { type nat hook prerouting priority -100;
            tcp dport 30001 meta mark set 0x4000 dnat to 10.0.0.3:5050; tcp dport 30002 dnat to 10.0.0.1:7000;
            tcp dport 30003 dnat to 10.1.0.3:5050; tcp dport 31000 dnat to 172.17.0.2:5050;
            fib daddr type local tcp dport 2181 dnat to 172.17.0.2:80; }
            chain m { type nat hook postrouting priority 100; meta mark 0x4000 masquerade; }; }'");
        let listen = || [80, 2181, 5050, 6000, 7000].map(|port| TcpListener::bind(("0.0.0.0", port)).unwrap());
        let listeners = [&neighbour, &machine, &container].map(|it| it.enter(listen)).into_iter().chain([listen()]);
        let inputs = Inputs {
            endpoints: Endpoints {
                pods: ["10.1.0.0/23".parse().unwrap()].into(),
                ..Endpoints::new([5050].into(), ["10.0.0.2:6000".parse().unwrap()])
            },
            local_ports: [2181, 7000].into(),
            bridge: "10.1.0.0/24".parse().ok(),
            ..Inputs::default()
        };
        Self { listeners: listeners.flatten().collect(), pod, neighbour, machine, _container: container, inputs }
    }

    async fn apply(&self) {
        Tables::new(1, &[PURPOSE]).apply(vec![table(&self.inputs)]).await.unwrap();
    }
}

/// Each address must answer or refuse: silence is a failure.
#[track_caller]
fn assert_reaches(client: &Pod, addresses: &str, expected: bool) {
    for address in addresses.split_whitespace() {
        let result = client.enter(|| TcpStream::connect_timeout(&address.parse().unwrap(), TIMEOUT));
        let wanted = if expected { Ok(()) } else { Err(ErrorKind::ConnectionRefused) };
        assert_eq!(result.map(drop).map_err(|error| error.kind()), wanted, "{address}");
    }
}

const CLOSED: &str = "10.0.0.2:5050 10.0.0.3:5050 10.0.0.2:6000 10.1.1.1:5050 10.1.1.1:6000 10.0.0.1:5050 10.0.0.1:7000
    10.1.0.1:7000 172.17.0.1:7000 10.96.0.1:30001 10.96.0.1:30002 10.1.0.1:2181 172.17.0.2:2181";

#[test]
fn as_root_protected_endpoints_are_refused_by_every_path_unless_the_pod_is_exempt() {
    in_namespace(async {
        let mut testbed = Testbed::new();
        testbed.inputs.exempt = [testbed.neighbour.address].into();
        testbed.apply().await;
        assert_reaches(&testbed.pod, CLOSED, false);
        assert_reaches(&testbed.neighbour, CLOSED, true);
        let open = "10.0.0.2:80 10.0.0.3:6000 10.0.0.2:7000 10.0.0.1:6000 10.1.0.3:5050 10.1.1.2:5050 10.96.0.1:30003";
        assert_reaches(&testbed.pod, open, true);

        (testbed.inputs.bridge, testbed.inputs.local_pods) = (None, [testbed.pod.address].into());
        testbed.inputs.exempt.clear();
        testbed.apply().await;
        assert_reaches(&testbed.pod, "10.0.0.2:5050 10.0.0.1:7000", false);
        assert_reaches(&testbed.neighbour, "10.0.0.2:5050 10.0.0.1:7000", true);
    });
}

#[test]
fn as_root_other_machines_lose_only_node_ports_that_lead_to_a_protected_endpoint() {
    in_namespace(async {
        let testbed = Testbed::new();
        let relays = "10.0.0.1:30001 10.0.0.1:30002 10.1.0.1:7000";
        assert_reaches(&testbed.machine, relays, true);
        testbed.apply().await;
        assert_reaches(&testbed.machine, relays, false);
        assert_reaches(
            &testbed.machine,
            "10.0.0.1:5050 10.0.0.1:7000 10.0.0.1:2181 10.0.0.1:30003 10.0.0.1:31000",
            true,
        );
        TcpStream::connect("10.1.0.1:7000").unwrap();
    });
}

#[test]
fn as_root_a_pod_answers_a_client_whose_own_port_is_a_closed_one() {
    in_namespace(async {
        let mut testbed = Testbed::new();
        testbed.inputs.endpoints.ports.insert(5051);
        testbed.apply().await;
        let open = || socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
        let client = testbed.machine.enter(open);
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&client);
        bind(descriptor, &SockaddrIn::new(10, 0, 0, 2, 5051)).unwrap();
        connect(descriptor, &SockaddrIn::new(10, 1, 0, 3, 80)).unwrap();
        let client: SocketAddr = "10.0.0.2:5051".parse().unwrap();
        assert_eq!(testbed.listeners[0].accept().unwrap().1, client);
    });
}

#[test]
fn as_root_an_open_connection_ends_with_the_exemption() {
    in_namespace(async {
        let mut testbed = Testbed::new();
        testbed.inputs.exempt = [testbed.pod.address].into();
        testbed.apply().await;
        let mut connection = testbed.pod.enter(|| TcpStream::connect("10.0.0.2:5050").unwrap());
        testbed.inputs.exempt.clear();
        testbed.apply().await;
        connection.set_read_timeout(Some(TIMEOUT)).unwrap();
        connection.write_all(b"x").unwrap();
        assert_eq!(connection.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
}

#[test]
fn as_root_the_node_connects_for_a_pod_only_to_what_is_open_to_pods() {
    in_namespace(async {
        let testbed = Testbed::new();
        sh(
            "nft 'table ip host { chain o { type nat hook output priority -100; tcp dport 30001 dnat to 10.0.0.3:5050; }; }'",
        );
        testbed.apply().await;
        for address in ["localhost:7000", "10.0.0.1:5050", "10.0.0.2:6000", "10.1.1.1:5050", "10.0.0.2:30001"] {
            assert_eq!(connect_for_pod(address).await.unwrap_err().kind(), ErrorKind::ConnectionRefused, "{address}");
            TcpStream::connect(address).unwrap();
        }
        for address in ["localhost:80", "10.0.0.2:80", "10.1.0.3:5050"] {
            connect_for_pod(address).await.unwrap();
        }
    });
}

#[test]
fn version_1_has_a_key_for_each_publisher() {
    let mut config_map = ConfigMap::default();
    let (a, b) = (Endpoints::new([1].into(), ["10.0.0.1:2".parse().unwrap()]), Endpoints::new([3].into(), []));
    set_published(&mut config_map, "system/a", &a);
    set_published(&mut config_map, "system/b", &b);
    let stored = &config_map.data.as_ref().unwrap()["system_a.endpoints.v1"];
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(stored).unwrap(),
        serde_json::json!({"ports": [1], "addresses": ["10.0.0.1:2"]})
    );
    assert_eq!(published(&config_map).ports, [1, 3].into());
    set_published(&mut config_map, "system/b", &Endpoints::default());
    assert_eq!(published(&config_map), a);
}
