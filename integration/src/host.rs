//! One of a cluster's hosts, seen from outside: its processes, files, runtime and firewall.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::thread;

use nix::sched::{CloneFlags, setns};
use serde_json::Value;

use crate::{Cluster, Machine, Running, Runtime, http};

const POD_UID: &str = "io.kubernetes.pod.uid";

/// It stands for one boot of the host.
pub struct Host<'m> {
    machine: &'m Machine,
    init: i32,
    pub address: String,
}

impl<'m> Cluster<'m> {
    /// `control`, or an agent.
    #[track_caller]
    pub fn host(&self, name: &str) -> Host<'m> {
        let status: Value = serde_json::from_str(&self.local("status", &["-o", "json"]).stdout).unwrap();
        let host = status["hosts"].as_array().unwrap().iter().find(|host| host["name"] == name).unwrap();
        let init = host["pid"].as_i64().unwrap_or_else(|| panic!("{name} is down")) as i32;
        Host { machine: self.machine, init, address: host["address"].as_str().unwrap().to_owned() }
    }
}

impl Host<'_> {
    /// How the test reaches one of the host's absolute paths.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init).into()
    }

    /// Killing it is a power cut.
    pub fn init(&self) -> Running {
        describe(self.init).unwrap()
    }

    /// All but those in containers. A zombie has no arguments.
    pub fn processes(&self) -> Vec<Running> {
        let namespace = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let Some(own) = namespace(self.init) else { return Vec::new() };
        let pids = fs::read_dir("/proc").unwrap().flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
        pids.filter(|pid| namespace(*pid).as_ref() == Some(&own)).filter_map(describe).collect()
    }

    /// On a port of the host's loopback.
    pub fn listen(&self, port: u16) -> TcpListener {
        self.in_network(|| TcpListener::bind(("127.0.0.1", port)).unwrap())
    }

    /// Does `work` on a thread in the host's network namespace.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let namespace = File::open(format!("/proc/{}/ns/net", self.init)).unwrap();
        let inside = || {
            setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap()
    }

    /// Drops the arriving packets that match, in the words of nftables. As on a broken link, no sender is told.
    #[track_caller]
    pub fn drop_packets(&self, matching: &str) {
        let chain = "add chain ip cuts input { type filter hook input priority -50; }";
        self.nft(&format!("add table ip cuts; {chain}; add rule ip cuts input {matching} drop"));
    }

    #[track_caller]
    pub fn mend_links(&self) {
        self.nft("add table ip cuts; delete table ip cuts");
    }

    #[track_caller]
    fn nft(&self, script: &str) {
        let mut command = self.machine.command("nsenter");
        let output = command.arg(format!("--net=/proc/{}/ns/net", self.init)).args(["nft", script]).output().unwrap();
        assert!(output.status.success(), "nft {script}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// The IDs of the runtime's containers and sandboxes, running or not, that belong to none of these pods.
    pub fn containers_not_of(&self, runtime: Runtime, uids: &[&str]) -> Result<Vec<String>, String> {
        if runtime == Runtime::Docker {
            let listed = http::get(self.path("/run/docker.sock").to_str().unwrap(), "/containers/json?all=1");
            let listed = listed.and_then(http::Reply::ok).map_err(|error| error.to_string())?.json();
            let others =
                listed.as_array().unwrap().iter().filter(|it| uids.iter().all(|uid| it["Labels"][POD_UID] != *uid));
            return Ok(others.map(|it| it["Id"].as_str().unwrap().to_owned()).collect());
        }
        let filter = Vec::from_iter(uids.iter().map(|uid| format!("labels.\"{POD_UID}\"!={uid}"))).join(",");
        let mut ctr = self.machine.command("ctr");
        ctr.arg("--address").arg(self.path("/run/containerd/containerd.sock"));
        ctr.args(["--namespace=k8s.io", "--timeout=20s", "containers", "list", "--quiet"]);
        let output = ctr.args((!uids.is_empty()).then_some(filter)).output().unwrap();
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into_owned());
        }
        Ok(String::from_utf8_lossy(&output.stdout).lines().map(str::to_owned).collect())
    }
}

fn describe(pid: i32) -> Option<Running> {
    let read = |file| fs::read_to_string(Path::new("/proc").join(pid.to_string()).join(file)).ok();
    let parent = read("stat")?.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()?;
    Some(Running { pid, parent, args: read("cmdline")?.split_terminator('\0').map(str::to_owned).collect() })
}
