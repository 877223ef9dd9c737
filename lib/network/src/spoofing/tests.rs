use std::fs::File;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, bind, setsockopt, socket, sockopt};
use nix::sys::time::TimeVal;

use super::*;
use crate::bridge_ports::BridgePorts;
use crate::nft::Tables;
use crate::test_bridge::{BRIDGE, Pod, add_bridge, in_namespace};

const BROADCAST: [u8; 6] = [0xff; 6];
const HOST: [u8; 6] = [2, 0, 0, 0, 0, 1];

/// Sends and receives whole frames on a link of the calling thread's namespace.
struct Link(File);

impl Link {
    fn open(name: &str) -> Self {
        let socket =
            socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::EthAll).unwrap();
        let links = nix::ifaddrs::getifaddrs().unwrap().filter(|link| link.interface_name == name);
        let address = links.filter_map(|link| link.address?.as_link_addr().copied()).next().unwrap();
        bind(socket.as_raw_fd(), &address).unwrap();
        setsockopt(&socket, sockopt::ReceiveTimeout, &TimeVal::new(20, 0)).unwrap();
        Self(socket.into())
    }

    /// The names of the frames that arrive before the one named `last`.
    fn names_until_last(&self) -> String {
        let (mut names, mut buffer) = (Vec::new(), [0; 2048]);
        loop {
            let length = (&self.0).read(&mut buffer).unwrap();
            let text = String::from_utf8_lossy(&buffer[..length]);
            // The receiver may answer with an ICMP error that quotes the frame.
            match text.split_once("name=").filter(|_| !matches!(buffer[11], 1 | b'b')).map(|(_, rest)| rest.trim_end())
            {
                Some("last") => return names.join(" "),
                name => names.extend(name.map(str::to_owned)),
            }
        }
    }
}

fn frame(from: [u8; 6], to: [u8; 6], kind: &[u8], payload: &[u8], name: &str) -> Vec<u8> {
    [&to, &from, kind, payload, format!("name={name:<27}").as_bytes()].concat()
}

/// An IP header for a payload that ends with a frame's name. Its protocol is ICMPv6, or one for experiments.
fn ip(from: &str, to: &str, icmp: &[u8]) -> Vec<u8> {
    match (from.parse().unwrap(), to.parse().unwrap()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let mut header = [&[0x45, 0, 0, 52, 0, 0, 0, 0, 64, 253, 0, 0][..], &from.octets(), &to.octets()].concat();
            let sum: u32 = header.chunks(2).map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
            header[10..12].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
            header
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let start = [0x60, 0, 0, 0, 0, 32 + icmp.len() as u8, if icmp.is_empty() { 59 } else { 58 }, 255];
            [&start[..], &from.octets(), &to.octets(), icmp].concat()
        }
        _ => unreachable!(),
    }
}

fn arp(mac: [u8; 6], host: u8) -> Vec<u8> {
    [&[0, 1, 8, 0, 6, 4, 0, 2][..], &mac, &[10, 1, 0, host], &[0; 6], &[10, 1, 0, 99]].concat()
}

async fn apply(pods: &[&Pod], isolated: &[&Pod]) {
    let addresses = |pods: &[&Pod]| BTreeSet::from_iter(pods.iter().map(|pod| pod.address));
    let ports = BridgePorts::new(BRIDGE.into()).scan(&addresses(pods)).await.unwrap();
    let table = table(IpFamily::of(pods[0].address), &ports, &addresses(isolated));
    Tables::new(1, &[PURPOSE]).apply(vec![table]).await.unwrap();
}

/// The names of the frames that `receiver` gets. A sender's frames stay in order if it stays on one core.
fn delivered(sender: &Pod, receiver: &Link, frames: &[Vec<u8>], last: &[u8]) -> String {
    sender.enter(|| {
        let mut core = nix::sched::CpuSet::new();
        core.set(nix::sched::sched_getcpu().unwrap()).unwrap();
        nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &core).unwrap();
        let link = Link::open("eth0");
        frames.iter().map(Vec::as_slice).chain([last]).for_each(|frame| (&link.0).write_all(frame).unwrap());
    });
    receiver.names_until_last()
}

fn assert_connects(client: &Pod, server: &Pod) {
    let listener = server.enter(|| TcpListener::bind((server.address, 0)).unwrap());
    let connect = || TcpStream::connect_timeout(&listener.local_addr().unwrap(), Duration::from_secs(20)).unwrap();
    client.enter(connect);
    connect();
}

#[test]
fn as_root_only_a_pods_own_ipv4_and_arp_leave_its_port() {
    in_namespace(async {
        add_bridge("10.1.0.1/24");
        let (a, b) = (Pod::new("a", "10.1.0.2/24"), Pod::new("b", "10.1.0.3/24"));
        let receivers = [(b.enter(|| Link::open("eth0")), b.mac, "10.1.0.3"), (Link::open(BRIDGE), HOST, "10.1.0.1")];
        let all = "own source mac own-arp arp-address arp-mac arp-frame vlan-0 vlan-7 qinq link-local other";
        for expected in [all, "own own-arp"] {
            for (link, mac, address) in &receivers {
                let (own, other) = (ip("10.1.0.2", address, &[]), [2, 0, 0, 0, 0, 9]);
                let frames = [
                    frame(a.mac, *mac, &[8, 0], &own, "own"),
                    frame(a.mac, *mac, &[8, 0], &ip("10.1.0.4", address, &[]), "source"),
                    frame(other, *mac, &[8, 0], &own, "mac"),
                    frame(a.mac, *mac, &[8, 6], &arp(a.mac, 2), "own-arp"),
                    frame(a.mac, *mac, &[8, 6], &arp(a.mac, 4), "arp-address"),
                    frame(a.mac, *mac, &[8, 6], &arp(other, 2), "arp-mac"),
                    frame(other, *mac, &[8, 6], &arp(a.mac, 2), "arp-frame"),
                    frame(a.mac, *mac, &[0x81, 0, 0, 0, 8, 0], &own, "vlan-0"),
                    frame(a.mac, *mac, &[0x81, 0, 0, 7, 8, 0], &own, "vlan-7"),
                    frame(a.mac, *mac, &[0x88, 0xa8, 0, 0, 8, 0], &own, "qinq"),
                    frame(a.mac, *mac, &[0x86, 0xdd], &ip("fe80::ff:fe00:161", "fe80::1", &[]), "link-local"),
                    frame(a.mac, *mac, &[0x88, 0xb5], &own, "other"),
                ];
                assert_eq!(
                    delivered(&a, link, &frames, &frame(a.mac, *mac, &[8, 0], &own, "last")),
                    expected,
                    "{address}"
                );
            }
            apply(&[&a, &b], &[]).await;
        }
        assert_connects(&a, &b);
    });
}

#[test]
fn as_root_a_pod_gets_what_is_addressed_to_it_and_broadcasts_only_if_no_policy_applies() {
    in_namespace(async {
        add_bridge("10.1.0.1/24");
        let (a, b) = (Pod::new("a", "10.1.0.2/24"), Pod::new("b", "10.1.0.3/24"));
        let link = b.enter(|| Link::open("eth0"));
        let to = |mac, address, name| frame(a.mac, mac, &[8, 0], &ip("10.1.0.2", address, &[]), name);
        let frames = [
            to(b.mac, "10.1.0.4", "misaddressed"),
            to([2, 0, 0, 0, 0, 9], "10.1.0.4", "flooded"),
            to(b.mac, "10.1.0.255", "unicast-frame"),
            to(BROADCAST, "10.1.0.255", "broadcast"),
            to([1, 0, 0x5e, 0, 0, 1], "224.0.0.1", "multicast"),
        ];
        let received = || delivered(&a, &link, &frames, &to(b.mac, "10.1.0.3", "last"));
        assert_eq!(received(), "misaddressed flooded unicast-frame broadcast multicast");
        for (isolated, expected) in [(&[][..], "broadcast multicast"), (&[&a], ""), (&[&b], "")] {
            apply(&[&a, &b], isolated).await;
            assert_eq!(received(), expected);
        }
        assert_connects(&a, &b);
    });
}

#[test]
fn as_root_an_ipv6_pod_discovers_neighbours_and_advertises_only_itself() {
    in_namespace(async {
        add_bridge("fd00::1/64");
        let (a, b) = (Pod::new("a", "fd00::2/64"), Pod::new("b", "fd00::3/64"));
        let link = b.enter(|| Link::open("eth0"));
        let icmp = |kind, target: &str| {
            [&[kind, 0, 0, 0, 0, 0, 0, 0][..], &target.parse::<Ipv6Addr>().unwrap().octets()].concat()
        };
        let from = |source, icmp: &[u8], name| frame(a.mac, b.mac, &[0x86, 0xdd], &ip(source, "fd00::3", icmp), name);
        let frames = [
            from("fd00::2", &[], "own"),
            from("fd00::4", &[], "source"),
            from("fe80::ff:fe00:161", &[], "link-local"),
            from("fe80::ff:fe00:161", &icmp(135, "fd00::9"), "own-solicit"),
            from("fd00::1", &icmp(135, "fd00::9"), "solicit"),
            from("fd00::2", &icmp(136, "fd00::2"), "own-advert"),
            from("fd00::2", &icmp(136, "fd00::1"), "advert"),
            from("fd00::2", &icmp(134, "::"), "router"),
            from("fd00::2", &icmp(137, "::"), "redirect"),
        ];
        let received = || delivered(&a, &link, &frames, &from("fd00::2", &[], "last"));
        assert_eq!(received(), "own source link-local own-solicit solicit own-advert advert router redirect");
        apply(&[&a, &b], &[&a, &b]).await;
        assert_eq!(received(), "own own-solicit own-advert");
        assert_connects(&a, &b);
    });
}

#[test]
fn as_root_on_another_bridge_a_pod_uses_another_address_for_all_but_the_given_ports() {
    in_namespace(async {
        add_bridge("10.1.0.1/24");
        let (pod, container) = (Pod::new("a", "10.1.0.2/24"), Pod::new("c", "10.1.0.3/24"));
        let ports = BridgePorts::of_any_bridge().scan(&[pod.address].into()).await.unwrap();
        assert_eq!(Vec::from_iter(ports.keys()), ["a"]);
        let table = table_for_other_bridges(&ports, [5050].into_iter());
        Tables::new(1, &[PURPOSE]).apply(vec![table]).await.unwrap();
        // The frame's name is the payload, and stands in for most of the TCP header.
        let segment = |from, port: u16| {
            let mut packet = [ip(from, "10.1.0.1", &[]), vec![0, 1], port.to_be_bytes().into()].concat();
            let sum = u32::from(u16::from_be_bytes([packet[10], packet[11]])) + 253 - 6 - 4;
            (packet[3], packet[9]) = (52 + 4, 6);
            packet[10..12].copy_from_slice(&(sum as u16).to_be_bytes());
            packet
        };
        let (link, all) = (Link::open(BRIDGE), "own forged other-port vlan-0 vlan-7");
        for (sender, own, expected) in [(&container, "10.1.0.3", all), (&pod, "10.1.0.2", "own other-port vlan-7")] {
            let send = |kind: &[u8], from, port, name| frame(sender.mac, HOST, kind, &segment(from, port), name);
            let frames = [
                send(&[8, 0], own, 5050, "own"),
                send(&[8, 0], "10.1.0.9", 5050, "forged"),
                send(&[8, 0], "10.1.0.9", 80, "other-port"),
                send(&[0x81, 0, 0x20, 0, 8, 0], "10.1.0.9", 5050, "vlan-0"),
                send(&[0x81, 0, 0, 7, 8, 0], "10.1.0.9", 80, "vlan-7"),
            ];
            assert_eq!(delivered(sender, &link, &frames, &send(&[8, 0], own, 80, "last")), expected);
        }
    });
}
