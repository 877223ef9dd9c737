use std::net::{SocketAddr, TcpListener, TcpStream};

use futures::StreamExt;
use futures::stream::pending;

use super::backends::Backends;
use super::*;
use crate::test_bridge::{Pod, add_bridge, in_namespace, sh};

/// A node, with a client beyond one link and two pods on its bridge. Each pod listens on port 8080.
struct Node {
    address: IpAddr,
    client: Pod,
    pods: [Pod; 2],
    listeners: [TcpListener; 2],
    forwarder: Forwarder,
}

impl Node {
    fn new(family: &str) -> Self {
        let at =
            |net, host| if family == "v4" { format!("10.0.{net}.{host}/24") } else { format!("fd00:{net}::{host}/64") };
        add_bridge(&at(1, 1));
        let client = Pod::behind_link("client", &at(2, 2));
        sh(&format!("ip addr add {} dev client", at(2, 1)));
        let pods = [Pod::new("a", &at(1, 2)), Pod::new("b", &at(1, 3))];
        sh(
            "ip link set dev a type bridge_slave hairpin on; cd /proc/sys/net/bridge; echo 1 | tee bridge-nf-call-ip*tables",
        );
        let listeners = pods.each_ref().map(|pod| pod.enter(|| TcpListener::bind((pod.address, 8080)).unwrap()));
        listeners.iter().for_each(|listener| listener.set_nonblocking(true).unwrap());
        let address = at(2, 1).parse::<ipnet::IpNet>().unwrap().addr();
        Self { address, client, pods, listeners, forwarder: Forwarder::new(1) }
    }

    /// Forwards port 80 of every protocol to these pods.
    async fn forward(&mut self, pods: &[usize], backends: Backends) {
        let endpoints = BTreeSet::from_iter(pods.iter().map(|index| SocketAddr::new(self.pods[*index].address, 8080)));
        let endpoints = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(|it| ((it, 80), endpoints.clone())).into();
        let service = ServiceRules { id: 1, address: self.address, backends: Backends { endpoints, ..backends } };
        assert_eq!(self.forwarder.apply(vec![service]).await.unwrap(), [].into());
    }

    /// The pod that takes a connection, and the client's address as it sees it.
    fn connect(&self, from: &Pod) -> io::Result<(usize, IpAddr)> {
        let _stream = from.enter(|| TcpStream::connect_timeout(&(self.address, 80).into(), Duration::from_secs(3)))?;
        let mut accepted = self.listeners.iter().enumerate().cycle().take(1 << 22);
        Ok(accepted.find_map(|(index, listener)| Some((index, listener.accept().ok()?.1.ip()))).unwrap())
    }

    fn pods_reached(&self) -> BTreeSet<usize> {
        (0..40).map(|_| self.connect(&self.client).unwrap().0).collect()
    }
}

#[test]
fn as_root_only_the_policy_local_keeps_the_clients_address() {
    for family in ["v4", "v6"] {
        in_namespace(async move {
            let mut node = Node::new(family);
            node.forward(&[0], Backends::default()).await;
            let (_, gateway) = node.connect(&node.client).unwrap();
            assert_ne!(gateway, node.client.address);
            node.forward(&[0], Backends { is_local: true, ..Backends::default() }).await;
            assert_eq!(node.connect(&node.client).unwrap(), (0, node.client.address));
            assert_eq!(node.connect(&node.pods[0]).unwrap(), (0, gateway), "a pod reaches itself");
        });
    }
}

#[test]
fn as_root_connections_are_spread_unless_the_service_has_affinity() {
    in_namespace(async {
        let mut node = Node::new("v4");
        node.forward(&[0, 1], Backends::default()).await;
        assert_eq!(node.pods_reached().len(), 2);
        let sticky = Backends { affinity_seconds: Some(600), ..Backends::default() };
        node.forward(&[1], sticky.clone()).await;
        node.connect(&node.client).unwrap();
        node.forward(&[0, 1], sticky.clone()).await;
        assert_eq!(node.pods_reached(), [1].into());
        node.forward(&[0], sticky).await;
        assert_eq!(node.pods_reached(), [0].into());
        node.forward(&[], Backends::default()).await;
        assert_eq!(node.connect(&node.client).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    });
}

#[test]
fn as_root_source_ranges_close_only_the_services_port() {
    in_namespace(async {
        let mut node = Node::new("v4");
        let host_program = TcpListener::bind((node.address, 22)).unwrap();
        let source_ranges = Some(vec![node.pods[1].address.into()]);
        node.forward(&[0], Backends { source_ranges, ..Backends::default() }).await;
        node.connect(&node.pods[1]).unwrap();
        assert_eq!(node.connect(&node.client).unwrap_err().kind(), io::ErrorKind::TimedOut);
        node.client.enter(|| TcpStream::connect(host_program.local_addr().unwrap())).unwrap();
    });
}

#[test]
fn as_root_a_udp_flow_follows_the_endpoints_through_a_forward_chain_that_drops() {
    in_namespace(async {
        let mut node = Node::new("v4");
        sh("iptables -P FORWARD DROP; iptables -A FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT");
        let client = node.client.enter(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        node.forward(&[], Backends::default()).await;
        client.send_to(b"", (node.address, 80)).unwrap();
        for index in [0, 1] {
            let server = node.pods[index].enter(|| UdpSocket::bind("0.0.0.0:8080").unwrap());
            server.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
            node.forward(&[index], Backends::default()).await;
            for _ in 0..2 {
                client.send_to(b"", (node.address, 80)).unwrap();
                server.recv(&mut []).unwrap();
            }
        }
    });
}

#[test]
fn as_root_an_address_behind_nat_stands_for_the_one_on_the_link() {
    in_namespace(async {
        let node = Node::new("v4");
        sh(&format!("ip route add default via {}", node.client.address));
        assert_eq!([node.address, [192, 0, 2, 1].into()].map(|it| local_address(it).unwrap()), [node.address; 2]);
    });
}

#[test]
fn as_root_a_service_does_not_lead_to_a_port_of_mesos() {
    in_namespace(async {
        let mut node = Node::new("v4");
        let mut inputs = crate::protected::rules::Inputs::default();
        inputs.endpoints.ports.insert(8080);
        let mut protected = crate::nft::Tables::new(1, &[crate::protected::rules::PURPOSE]);
        protected.apply(vec![crate::protected::rules::table(&inputs)]).await.unwrap();
        for is_local in [false, true] {
            node.forward(&[0], Backends { is_local, ..Backends::default() }).await;
            assert_eq!(node.connect(&node.client).unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
        }
        protected.apply(Vec::new()).await.unwrap();
        node.connect(&node.client).unwrap();
    });
}

#[test]
fn as_root_rules_that_nft_refuses_hold_no_other_service_back() {
    in_namespace(async {
        let mut node = Node::new("v4");
        node.forward(&[0], Backends::default()).await;
        let service = |id, port, endpoint: IpAddr| {
            let endpoints = [((Protocol::Tcp, port), [SocketAddr::new(endpoint, 8080)].into())].into();
            ServiceRules { id, address: node.address, backends: Backends { endpoints, ..Backends::default() } }
        };
        let services = vec![service(0, 81, Ipv6Addr::LOCALHOST.into()), service(1, 80, node.pods[1].address)];
        for _ in 0..2 {
            let refusals = node.forwarder.apply(services.clone()).await.unwrap();
            assert_eq!(Vec::from_iter(refusals.into_keys()), [0]);
            assert_eq!(node.pods_reached(), [1].into());
        }
    });
}

#[test]
fn an_ended_request_does_not_replace_the_table_while_an_established_one_has_no_endpoints_yet() {
    let service = NamespacedName { namespace: "n".to_owned(), name: "web".to_owned() };
    let (address, ports) = (Ipv4Addr::LOCALHOST.into(), BTreeSet::new());
    for is_established in [true, false] {
        let request =
            Request { service: service.clone(), uid: String::new(), address, ports: ports.clone(), is_established };
        let mut watches = [(1, ServiceWatches::of(pending().boxed(), pending().boxed()))].into();
        assert_eq!(Plan::of(&[(1, Some(request)), (2, None)].into(), &mut watches, "a").is_incomplete, is_established);
    }
}
