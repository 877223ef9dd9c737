//! One of a cluster's hosts, seen from outside: its processes, files, runtime and firewall.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;

use serde_json::Value;

use crate::cluster::Cluster;
use crate::http;
use crate::machine::Machine;
use crate::pod_network::NetworkNamespace;
use crate::runtime::Runtime;
use crate::system::{ProcessInfo, all_pids};
use crate::wait::wait_for;

const POD_UID: &str = "io.kubernetes.pod.uid";

/// A host of a local cluster. It is valid only until that host is restarted.
pub struct ClusterHost<'m> {
    machine: &'m Machine,
    init: i32,
    pub address: String,
}

impl<'m> Cluster<'m> {
    /// `control`, or an agent.
    #[track_caller]
    pub fn host(&self, name: &str) -> ClusterHost<'m> {
        let status: Value = serde_json::from_str(&self.local("status", &["-o", "json"]).stdout).unwrap();
        let host = status["hosts"].as_array().unwrap().iter().find(|host| host["name"] == name).unwrap();
        let init = host["pid"].as_i64().unwrap_or_else(|| panic!("{name} is down")) as i32;
        ClusterHost { machine: self.machine, init, address: host["address"].as_str().unwrap().to_owned() }
    }
}

impl ClusterHost<'_> {
    /// How the test reaches one of the host's absolute paths.
    pub fn path(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.init).into()
    }

    /// The host's first process. Killing it simulates a power cut.
    pub fn init(&self) -> ProcessInfo {
        ProcessInfo::read(self.init).unwrap()
    }

    /// The host's processes, except those in containers.
    pub fn processes(&self) -> Vec<ProcessInfo> {
        let namespace = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let Some(own) = namespace(self.init) else { return Vec::new() };
        all_pids().filter(|pid| namespace(*pid).as_ref() == Some(&own)).filter_map(ProcessInfo::read).collect()
    }

    /// Listens on a port of the host's loopback.
    pub fn listen(&self, port: u16) -> TcpListener {
        self.in_network(|| TcpListener::bind(("127.0.0.1", port)).unwrap())
    }

    /// Does `work` on a thread in the host's network namespace.
    pub fn in_network<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.network().enter(work)
    }

    pub fn network(&self) -> NetworkNamespace {
        NetworkNamespace::of_process(self.init).unwrap()
    }

    /// The executor's child, once there is just one.
    #[track_caller]
    pub fn child(&self) -> ProcessInfo {
        wait_for("the executor's child", || {
            let children = self.processes().into_iter().filter(|process| process.has_arg("--role=child"));
            <[ProcessInfo; 1]>::try_from(Vec::from_iter(children)).map(|[child]| child)
        })
    }

    /// Drops the arriving packets that match an nftables expression. As on a broken link, no sender is told.
    /// `table` names the rules that end together.
    #[track_caller]
    pub fn drop_packets(&self, table: &str, matching: &str) {
        let chain = format!("add chain ip {table} input {{ type filter hook input priority -50; }}");
        self.nft(&format!("add table ip {table}; {chain}; add rule ip {table} input {matching} drop")).unwrap();
    }

    /// A host that has died has lost its rules already.
    #[track_caller]
    pub fn stop_dropping_packets(&self, table: &str) {
        if let Err(error) = self.nft(&format!("add table ip {table}; delete table ip {table}")) {
            assert!(fs::read_link(format!("/proc/{}/ns/net", self.init)).is_err(), "{error}");
        }
    }

    fn nft(&self, script: &str) -> Result<(), String> {
        let mut command = self.machine.command("nsenter");
        let output = command.arg(format!("--net=/proc/{}/ns/net", self.init)).args(["nft", script]).output().unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(format!("nft {script}: {}", String::from_utf8_lossy(&output.stderr)))
        }
    }

    /// The IDs of the runtime's containers and sandboxes, running or not, that belong to none of these pods.
    pub fn containers_of_other_pods(&self, runtime: Runtime, uids: &[&str]) -> Result<Vec<String>, String> {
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
