//! The cluster's network: a bridge on the control host, with a link to each agent and one to this machine.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::path::Path;

use super::host::Host;
use super::plan::{Plan, Ports};
use super::tools;
use crate::Error;

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

/// This machine's address in the cluster's subnet.
fn gateway(control: Ipv4Addr) -> Ipv4Addr {
    Ipv4Addr::from_bits(control.to_bits() & !0xff | 254)
}

/// Named for its subnet, so that of two clusters that choose the same at once, only one gets it.
fn uplink(control: Ipv4Addr) -> String {
    format!("k8s-{:06x}", control.to_bits() >> 8)
}

/// The control addresses of the subnets that no route in the text of `/proc/net/route` overlaps, the earlier one first.
fn free_subnets(routes: &str, earlier: Option<Ipv4Addr>) -> impl Iterator<Item = Ipv4Addr> {
    let route = |line: &str| {
        let field = |place| Some(u32::from_be(u32::from_str_radix(line.split_whitespace().nth(place)?, 16).ok()?));
        Some((field(1)?, field(7)? & !0xff))
    };
    // A VPN splits the default route in halves.
    let routes = Vec::from_iter(routes.lines().filter_map(route).filter(|(_, mask)| mask.count_ones() > 1));
    let all = [[10, 201], [198, 18]].into_iter().flat_map(|[a, b]| (0..=255).map(move |c| Ipv4Addr::new(a, b, c, 1)));
    earlier.into_iter().chain(all).filter(move |it| routes.iter().all(|(to, mask)| (it.to_bits() ^ to) & mask != 0))
}

fn ip(host: &Host, script: &str) -> Result<(), Error> {
    tools::feed(host.command("ip")?.args(["-batch", "-"]), Some(script)).map(drop)
}

fn pid(host: &Host) -> Result<String, Error> {
    host.pid().map(|pid| pid.to_string()).ok_or_else(|| Error::HostDown(host.name.clone()))
}

/// Offline, the default route leads nowhere. It is there because programs find the node's address by it.
fn configure(plan: &Plan, address: Ipv4Addr) -> String {
    let via = if plan.offline { String::new() } else { format!("via {}", gateway(plan.control_address())) };
    format!("link set lo up\naddr add {address}/24 dev eth0\nlink set eth0 up\nroute add default {via} dev eth0\n")
}

/// Chooses the subnet, and puts it in the plan.
pub(super) fn wire_control(plan: &mut Plan, control: &Host) -> Result<(), Error> {
    let table = Path::new("/proc/net/route");
    let routes = fs::read_to_string(table).map_err(Error::at(table))?;
    let mut claimed = Err(Error::NoSubnet);
    for address in free_subnets(&routes, plan.address) {
        let peer = ["type", "veth", "peer", "name", "uplink", "netns", &pid(control)?];
        claimed = tools::run(tools::command("ip").args(["link", "add", &uplink(address)]).args(peer)).map(|_| address);
        if !claimed.as_ref().is_err_and(|error| error.to_string().contains("File exists")) {
            break;
        }
    }
    let address = *plan.address.insert(claimed?);
    // A bridge with no address of its own takes that of its lowest port, which changes as agents come.
    let bridge = "link add eth0 address 02:6d:65:73:6f:01 type bridge\nlink set uplink master eth0 up\n";
    ip(control, &format!("{bridge}{}", configure(plan, address)))?;
    let (name, gateway, tag) = (uplink(address), gateway(address), plan.tag());
    let script = format!("link set {name} alias {tag} up\naddr add {gateway}/24 dev {name}\n");
    tools::feed(tools::command("ip").args(["-batch", "-"]), Some(&script)).map(drop)
}

pub(super) fn wire_agent(plan: &Plan, control: &Host, agent: &Host, address: Ipv4Addr) -> Result<(), Error> {
    let name = &agent.name;
    // The kernel removes a dead host's links only some time later.
    _ = ip(control, &format!("link del {name}\n"));
    // Fixed, so that the others' ARP caches still hold when it has been restarted.
    let hardware = format!("02:6d:65:73:6f:{:02x}", address.octets()[3]);
    let peer = ["type", "veth", "peer", "name", "eth0", "address", &hardware, "netns", &pid(agent)?];
    tools::run(tools::command("ip").args(["link", "add", name, "netns", &pid(control)?]).args(peer))?;
    ip(control, &format!("link set {name} master eth0 up\n"))?;
    ip(agent, &configure(plan, address))?;
    tools::run(agent.command("sh")?.args(["-c", &format!("echo 1 >{FORWARDING}")])).map(drop)
}

/// A dead host's unclosed connections keep its links for minutes. Once they have gone, the name may be another cluster's.
pub(super) fn unplug(plan: &Plan) {
    let Some(name) = plan.address.map(uplink) else { return };
    let link = |verb| tools::run(tools::command("ip").args(["link", verb, "dev", &name]));
    if link("show").is_ok_and(|shown| shown.split_whitespace().any(|word| word == plan.tag())) {
        _ = link("del");
    }
}

/// Lets the hosts out through this machine, and nothing in. Returns whether it had to turn forwarding on.
pub(super) fn open_way_out(plan: &Plan) -> Result<bool, Error> {
    let (address, tag) = (plan.control_address(), plan.tag());
    let link = uplink(address);
    for rule in [
        format!("-t nat -I POSTROUTING -s {address}/24 ! -o {link} -j MASQUERADE"),
        format!("-I FORWARD -o {link} -j DROP"),
        format!("-I FORWARD -o {link} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"),
        format!("-I FORWARD -i {link} -j ACCEPT"),
    ] {
        let comment = ["-m", "comment", "--comment", &tag];
        tools::run(tools::command("iptables").arg("-w").args(rule.split(' ')).args(comment))?;
    }
    let was_off = fs::read_to_string(FORWARDING).is_ok_and(|value| value.trim() == "0");
    if was_off {
        fs::write(FORWARDING, "1").map_err(Error::at(Path::new(FORWARDING)))?;
    }
    Ok(was_off)
}

pub(super) fn close_way_out(plan: &Plan) -> Result<(), Error> {
    for table in ["nat", "filter"] {
        let rules = tools::run(tools::command("iptables").args(["-w", "-t", table, "-S"]))?;
        for rule in rules.lines().filter(|rule| rule.contains(&plan.tag())) {
            let words = rule.split(' ').skip(1).map(|word| word.trim_matches('"'));
            tools::run(tools::command("iptables").args(["-w", "-t", table, "-D"]).args(words))?;
        }
    }
    Ok(())
}

/// This machine's resolver settings, less the servers on its loopback, which no host can reach.
pub(super) fn resolver(plan: &Plan) -> Option<String> {
    fn server(line: &str) -> Option<IpAddr> {
        line.strip_prefix("nameserver")?.trim().parse().ok()
    }
    let usable = |line: &&str| {
        !line.starts_with("nameserver") || server(line).is_some_and(|it| it.is_ipv4() && !it.is_loopback())
    };
    let files = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"].into_iter().filter(|_| !plan.offline);
    let texts = files.filter_map(|file| fs::read_to_string(file).ok());
    let mut texts = texts.map(|text| String::from_iter(text.lines().filter(usable).flat_map(|line| [line, "\n"])));
    texts.find(|text| text.lines().any(|line| server(line).is_some()))
}

/// With another Mesos the control plane is on this machine's own network, where its agents can reach it.
pub(super) fn share_machine(plan: &mut Plan) -> Result<(), Error> {
    // Connecting a UDP socket sends nothing: it only asks for the route.
    let source =
        |target: &str| match UdpSocket::bind("0.0.0.0:0").and_then(|it| it.connect(target).and(it.local_addr())) {
            Ok(std::net::SocketAddr::V4(local)) if !local.ip().is_loopback() => Some(*local.ip()),
            _ => None,
        };
    let master = plan.master_address();
    let first = master.rsplit(['@']).next().unwrap_or(&master).rsplit("://").next().unwrap_or(&master);
    let host = first.split([',', '/', ':']).next().unwrap_or(first);
    let address = source(&format!("{host}:9")).or_else(|| source("192.0.2.1:9")).ok_or(Error::NoAddress)?;
    plan.address = Some(address);

    let mut held = Vec::new();
    let mut choose = |usual: u16| {
        let free = |port| {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?;
            let port = listener.local_addr()?.port();
            std::io::Result::Ok((port, listener, UdpSocket::bind((address, port))?))
        };
        let found =
            free(usual).or_else(|_| free(0)).map_err(|cause| Error::Listen { address: (address, 0).into(), cause })?;
        let port = found.0;
        held.push(found);
        Ok::<_, Error>(port)
    };
    let Ports { api_server, etcd: [clients, peers], dns, dns_readiness, scheduler } = plan.ports;
    plan.ports = Ports {
        api_server: choose(api_server)?,
        etcd: [choose(clients)?, choose(peers)?],
        dns: choose(dns)?,
        dns_readiness: choose(dns_readiness)?,
        scheduler: choose(scheduler)?,
    };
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
