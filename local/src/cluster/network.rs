//! The cluster's network: a bridge on the control host, with a link to each agent and one to this machine.
//!
//! With several subnets, the bridges and links are in a router instead: a network namespace that the control host holds.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;

use mesolet_controlplane::POD_CIDR;

use super::host::ClusterHost;
use super::programs;
use super::spec::{ClusterSpec, Ports, SUBNET_SIZE};
use crate::Error;

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
const ROUTER: &str = "router";
const SUBNET_PREFIX: u32 = 32 - SUBNET_SIZE.ilog2();

/// This machine's address in the cluster's subnet.
fn gateway(control: Ipv4Addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(control.to_bits() & !0xff | 254)
}

/// The router's address in a host's subnet, and the name of its bridge there.
fn router_port(host: Ipv4Addr) -> (Ipv4Addr, String) {
    let address = Ipv4Addr::from_bits((host.to_bits() | (SUBNET_SIZE - 1)) - 1);
    (address, format!("subnet{}", u32::from(host.octets()[3]) / SUBNET_SIZE))
}

/// The name of this machine's link to the cluster. It holds the subnet, so that if two clusters choose the same subnet
/// at once, only one can create the link.
fn uplink(control: Ipv4Addr) -> String {
    format!("k8s-{:06x}", control.to_bits() >> 8)
}

/// The control address of each subnet that no route overlaps, starting with `earlier`. `routes` is the text of
/// `/proc/net/route`.
fn free_subnets(routes: &str, earlier: Option<Ipv4Addr>) -> impl Iterator<Item = Ipv4Addr> {
    let route = |line: &str| {
        let field = |index| Some(u32::from_be(u32::from_str_radix(line.split_whitespace().nth(index)?, 16).ok()?));
        Some((field(1)?, field(7)? & !0xff))
    };
    // Ignore the default route, and the two /1 routes with which a VPN replaces it.
    let routes = Vec::from_iter(routes.lines().filter_map(route).filter(|(_, mask)| mask.count_ones() > 1));
    let all = [[10, 201], [198, 18]].into_iter().flat_map(|[a, b]| (0..=255).map(move |c| Ipv4Addr::new(a, b, c, 1)));
    earlier.into_iter().chain(all).filter(move |it| routes.iter().all(|(to, mask)| (it.to_bits() ^ to) & mask != 0))
}

fn ip(host: &ClusterHost, script: &str) -> Result<(), Error> {
    programs::run_with_input(host.command("ip")?.args(["-batch", "-"]), Some(script)).map(drop)
}

/// Runs `ip` where the agents' links end: in the router if there is one, else on the control host.
fn switch_ip(spec: &ClusterSpec, control: &ClusterHost, script: &str) -> Result<(), Error> {
    let router = spec.subnets.iter().flat_map(|_| ["-netns", ROUTER]);
    programs::run_with_input(control.command("ip")?.args(router).args(["-batch", "-"]), Some(script)).map(drop)
}

/// Makes the router, and gives it the uplink and a link to the control host. Returns its address on the uplink.
fn create_router(spec: &ClusterSpec, control: &ClusterHost) -> Result<Ipv4Addr, Error> {
    let (address, machine) = (spec.control_address(), gateway(spec.control_address()));
    let link = format!("link add eth0 type veth peer name control netns {ROUTER}");
    ip(control, &format!("netns add {ROUTER}\nlink set uplink netns {ROUTER}\n{link}\n"))?;
    let outer = Ipv4Addr::from_bits(machine.to_bits() & !(SUBNET_SIZE - 1) | 1);
    let mut script = format!("link set uplink up\naddr add {outer}/{SUBNET_PREFIX} dev uplink\n");
    for index in 0..=spec.subnets.map_or(0, |subnets| subnets.get().into()) {
        let (own, bridge) = router_port(spec.address_of(index));
        let mac = format!("02:6d:65:73:6f:{:02x}", own.octets()[3]);
        script += &format!("link add {bridge} up address {mac} type bridge\n");
        script += &format!("addr add {own}/{SUBNET_PREFIX} dev {bridge}\n");
    }
    script += &format!("link set control master {} up\n", router_port(address).1);
    script += &format!("rule add from {POD_CIDR} blackhole\nrule add to {POD_CIDR} blackhole\n");
    if !spec.offline {
        script += &format!("route add default via {machine}\n");
    }
    switch_ip(spec, control, &script)?;
    let forward = ["netns", "exec", ROUTER, "sh", "-c", &format!("echo 1 >{FORWARDING}")];
    programs::run(control.command("ip")?.args(forward)).map(|_| outer)
}

/// An offline cluster has a default route too, with no gateway, because programs find the node's address by it.
fn address_commands(spec: &ClusterSpec, address: Ipv4Addr) -> String {
    let (prefix, via) = match spec.subnets {
        Some(_) => (SUBNET_PREFIX, format!("via {}", router_port(address).0)),
        None if spec.offline => (24, String::new()),
        None => (24, format!("via {}", gateway(spec.control_address()))),
    };
    format!(
        "link set lo up\naddr add {address}/{prefix} dev eth0\nlink set eth0 up\nroute add default {via} dev eth0\n"
    )
}

/// Creates the uplink for a free subnet, and returns the control host's address in it.
fn claim_subnet(earlier: Option<Ipv4Addr>, control: &ClusterHost) -> Result<Ipv4Addr, Error> {
    let table = Path::new("/proc/net/route");
    let routes = fs::read_to_string(table).map_err(Error::at(table))?;
    for address in free_subnets(&routes, earlier) {
        let peer = ["type", "veth", "peer", "name", "uplink", "netns", &control.live_pid()?.to_string()];
        match programs::run(programs::command("ip").args(["link", "add", &uplink(address)]).args(peer)) {
            // Another cluster has this subnet. `ip` reports that only as text.
            Err(Error::Command { message, .. }) if message.contains("File exists") => {}
            result => return result.map(|_| address),
        }
    }
    Err(Error::NoSubnet)
}

/// Sets `spec.address` too.
pub(super) fn connect_control_host(spec: &mut ClusterSpec, control: &ClusterHost) -> Result<(), Error> {
    let address = *spec.address.insert(claim_subnet(spec.address, control)?);
    let (name, gateway, tag) = (uplink(address), gateway(address), spec.tag());
    let mut script = format!("link set {name} alias {tag} up\n");
    if spec.subnets.is_some() {
        let (router, all) = (create_router(spec, control)?, Ipv4Addr::from_bits(address.to_bits() & !0xff));
        script += &format!("addr add {gateway}/{SUBNET_PREFIX} dev {name}\nroute add {all}/24 via {router}\n");
    } else {
        // Without a MAC address of its own, a bridge takes that of its lowest port, which changes as agents are added.
        ip(control, "link add eth0 address 02:6d:65:73:6f:01 type bridge\nlink set uplink master eth0 up\n")?;
        script += &format!("addr add {gateway}/24 dev {name}\n");
    }
    ip(control, &address_commands(spec, address))?;
    programs::run_with_input(programs::command("ip").args(["-batch", "-"]), Some(&script)).map(drop)
}

/// Connects the host at `index` in `hosts`, of which the control host is the first.
pub(super) fn connect_agent_host(spec: &ClusterSpec, hosts: &[ClusterHost], index: usize) -> Result<(), Error> {
    let (control, agent, address) = (&hosts[0], &hosts[index], spec.address_of(index));
    let name = &agent.name;
    // The kernel removes a dead host's links only some time later.
    _ = switch_ip(spec, control, &format!("link del {name}\n"));
    // The MAC address is fixed, so that other hosts' ARP caches stay valid when this host restarts.
    let mac = format!("02:6d:65:73:6f:{:02x}", address.octets()[3]);
    let (agent_pid, control_pid) = (agent.live_pid()?.to_string(), control.live_pid()?.to_string());
    let peer = ["type", "veth", "peer", "name", "eth0", "address", &mac, "netns", &agent_pid];
    programs::run(programs::command("ip").args(["link", "add", name, "netns", &control_pid]).args(peer))?;
    let mut bridge = "eth0".to_owned();
    if spec.subnets.is_some() {
        ip(control, &format!("link set {name} netns {ROUTER}\n"))?;
        bridge = router_port(address).1;
    }
    switch_ip(spec, control, &format!("link set {name} master {bridge} up\n"))?;
    ip(agent, &address_commands(spec, address))?;
    programs::run(agent.command("sh")?.args(["-c", &format!("echo 1 >{FORWARDING}")])).map(drop)
}

/// A dead host's unclosed connections keep its links alive for minutes. After that the link's name may belong to
/// another cluster, so the tag is checked first.
pub(super) fn delete_uplink(spec: &ClusterSpec) {
    let Some(name) = spec.address.map(uplink) else { return };
    let link = |verb| programs::run(programs::command("ip").args(["link", verb, "dev", &name]));
    if link("show").is_ok_and(|shown| shown.split_whitespace().any(|word| word == spec.tag())) {
        _ = link("del");
    }
}

/// Lets the hosts open connections through this machine, and blocks connections to them. Returns whether IP forwarding
/// had to be turned on.
pub(super) fn enable_masquerading(spec: &ClusterSpec) -> Result<bool, Error> {
    let (address, tag) = (spec.control_address(), spec.tag());
    let link = uplink(address);
    for rule in [
        format!("-t nat -I POSTROUTING -s {address}/24 ! -o {link} -j MASQUERADE"),
        format!("-I FORWARD -o {link} -j DROP"),
        format!("-I FORWARD -o {link} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"),
        format!("-I FORWARD -i {link} -j ACCEPT"),
    ] {
        let comment = ["-m", "comment", "--comment", &tag];
        programs::run(programs::command("iptables").arg("-w").args(rule.split(' ')).args(comment))?;
    }
    let was_off = fs::read_to_string(FORWARDING).is_ok_and(|value| value.trim() == "0");
    if was_off {
        fs::write(FORWARDING, "1").map_err(Error::at(Path::new(FORWARDING)))?;
    }
    Ok(was_off)
}

pub(super) fn disable_masquerading(spec: &ClusterSpec) -> Result<(), Error> {
    for table in ["nat", "filter"] {
        let rules = programs::run(programs::command("iptables").args(["-w", "-t", table, "-S"]))?;
        for rule in rules.lines().filter(|rule| rule.contains(&spec.tag())) {
            let words = rule.split(' ').skip(1).map(|word| word.trim_matches('"'));
            programs::run(programs::command("iptables").args(["-w", "-t", table, "-D"]).args(words))?;
        }
    }
    Ok(())
}

/// This machine's `resolv.conf`, without servers on loopback, which no host can reach. `None` if no server is left.
pub(super) fn resolv_conf(spec: &ClusterSpec) -> Option<String> {
    let server = |line: &str| line.strip_prefix("nameserver")?.trim().parse::<IpAddr>().ok();
    let is_reachable = |ip: IpAddr| ip.is_ipv4() && !ip.is_loopback();
    let usable = |line: &&str| !line.starts_with("nameserver") || server(line).is_some_and(is_reachable);
    let files = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"].into_iter().filter(|_| !spec.offline);
    let texts = files.filter_map(|file| fs::read_to_string(file).ok());
    let mut texts = texts.map(|text| String::from_iter(text.lines().filter(usable).flat_map(|line| [line, "\n"])));
    texts.find(|text| text.lines().any(|line| server(line).is_some()))
}

/// Chooses the control plane's address and ports on this machine's own network, where an external Mesos's agents can
/// reach it.
pub(super) fn use_machine_network(spec: &mut ClusterSpec) -> Result<(), Error> {
    // Connecting a UDP socket sends nothing: it only asks for the route.
    let source = |host: &str| match UdpSocket::bind("0.0.0.0:0").and_then(|it| it.connect(host).and(it.local_addr())) {
        Ok(std::net::SocketAddr::V4(local)) if !local.ip().is_loopback() => Some(*local.ip()),
        _ => None,
    };
    let master = spec.master_address();
    let first = master.rsplit(['@']).next().unwrap_or(&master).rsplit("://").next().unwrap_or(&master);
    let host = first.split([',', '/', ':']).next().unwrap_or(first);
    let address = source(&format!("{host}:9")).or_else(|| source("192.0.2.1:9")).ok_or(Error::NoAddress)?;
    spec.address = Some(address);

    let mut reserved = Vec::new();
    let free = |port| {
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?;
        let port = listener.local_addr()?.port();
        std::io::Result::Ok((port, listener, UdpSocket::bind((address, port))?))
    };
    let mut ports = spec.ports;
    let Ports { api_server, etcd: [clients, peers], dns, dns_readiness, scheduler } = &mut ports;
    for port in [api_server, clients, peers, dns, dns_readiness, scheduler] {
        let found = free(*port).or_else(|_| free(0));
        let found = found.map_err(|cause| Error::Listen { address: (address, 0).into(), cause })?;
        *port = found.0;
        reserved.push(found);
    }
    spec.ports = ports;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_free(routes: &[([u8; 4], [u8; 4])], earlier: Option<Ipv4Addr>) -> String {
        let line = |(to, mask): &([u8; 4], [u8; 4])| {
            format!("eth0 {:08X} 0 1 0 0 0 {:08X} 0 0 0\n", u32::from_ne_bytes(*to), u32::from_ne_bytes(*mask))
        };
        free_subnets(&String::from_iter(routes.iter().map(line)), earlier).next().unwrap().to_string()
    }

    #[test]
    fn the_subnet_overlaps_no_route_but_the_default_one() {
        assert_eq!(first_free(&[([0; 4], [0; 4]), ([0; 4], [128, 0, 0, 0])], None), "10.201.0.1");
        assert_eq!(first_free(&[([10, 201, 0, 77], [255; 4])], None), "10.201.1.1");
        let earlier = Some(Ipv4Addr::new(10, 201, 9, 1));
        assert_eq!(first_free(&[], earlier), "10.201.9.1");
        assert_eq!(first_free(&[([10, 0, 0, 0], [255, 0, 0, 0])], earlier), "198.18.0.1");
    }
}
