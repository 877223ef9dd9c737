//! For tests: a bridge and its pods, each in a network namespace of its own.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::thread;

use ipnet::IpNet;
use nix::sched::{CloneFlags, setns, unshare};

pub(crate) const BRIDGE: &str = "pods";

/// Runs in the calling thread's network namespace.
pub(crate) fn sh(script: &str) -> String {
    let output = Command::new("sh").env("PATH", crate::programs::search_path()).args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs in a new network namespace, which has only loopback.
pub(crate) fn in_namespace(test: impl Future<Output = ()> + Send + 'static) {
    let run = || {
        unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace needs root");
        sh("ip link set lo up");
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
    };
    thread::spawn(run).join().unwrap();
}

fn add_address(address: &str, link: &str) -> String {
    format!("ip addr add {address} dev {link} {}", if address.contains(':') { "nodad" } else { "" })
}

pub(crate) fn add_bridge(gateway: &str) {
    sh("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad; echo 1 >/proc/sys/net/ipv4/ip_forward");
    sh("echo 1 >/proc/sys/net/ipv6/conf/all/forwarding");
    sh(&format!("ip link add {BRIDGE} up address 02:00:00:00:00:01 type bridge; {}", add_address(gateway, BRIDGE)));
}

pub(crate) struct Pod {
    namespace: File,
    pub(crate) address: IpAddr,
    pub(crate) mac: [u8; 6],
}

impl Pod {
    /// A pod behind the bridge's port `name`.
    pub(crate) fn new(name: &str, address: &str) -> Self {
        let pod = Self::behind_link(name, address);
        sh(&format!("ip link set dev {name} master {BRIDGE}"));
        pod
    }

    /// Its default route leads to the first address of its range.
    pub(crate) fn behind_link(name: &str, address: &str) -> Self {
        let create = || {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        };
        let (namespace, range) = (thread::spawn(create).join().unwrap(), address.parse::<IpNet>().unwrap());
        let (id, gateway) = (name.as_bytes()[0], range.hosts().find(|&host| host != range.network()).unwrap());
        let pod = Self { namespace, address: range.addr(), mac: [2, 0, 0, 0, 1, id] };
        pod.sh("echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad; ip link set lo up");
        let path = format!("/proc/{}/fd/{}", std::process::id(), pod.namespace.as_raw_fd());
        sh(&format!(
            "ip link add name {name} up type veth peer name eth0 address 02:00:00:00:01:{id:02x} netns {path}"
        ));
        pod.sh(&format!("ip link set eth0 up; {}; ip route add default via {gateway}", add_address(address, "eth0")));
        pod
    }

    /// Sockets that `work` opens stay in the pod.
    pub(crate) fn enter<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    pub(crate) fn sh(&self, script: &str) -> String {
        self.enter(|| sh(script))
    }
}
