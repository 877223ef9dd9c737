//! This machine, as an executor would find it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use mesolet_network::find_program;
use mesolet_proto::client::MasterClient;
use nix::sys::statvfs::{FsFlags, statvfs};
use tokio::net::TcpStream;

use super::{PATIENCE, in_time, mesos, skew};
use crate::facts::{Cgroups, Machine, Runtime};
use crate::{Mesos, NodePlan};

const CGROUPS: &str = "/sys/fs/cgroup";
const CAPABILITIES: [(u8, &str); 5] =
    [(5, "CAP_KILL"), (12, "CAP_NET_ADMIN"), (18, "CAP_SYS_CHROOT"), (21, "CAP_SYS_ADMIN"), (24, "CAP_SYS_RESOURCE")];

pub(crate) async fn node(plan: &NodePlan, mesos: Option<&Mesos>) -> Machine {
    // A node need not have the scheduler's credentials.
    let client = mesos.and_then(|mesos| mesos.client.clone().ok()).unwrap_or_default();
    let agent = async { Some(mesos::own_agent(mesos?.agent.as_ref(), &client).await) };
    let master_skew = async {
        let masters = mesos?.masters.clone()?;
        Some(in_time(async { skew(MasterClient::new(masters, &client)?.date()).await }).await)
    };
    let fetch_dial = async { Some(dial(plan.fetch_from.as_ref()?).await) };
    let api_server_dial = async { Some(dial_url(plan.api_server.as_ref()?).await) };
    let (runtime, agent, master_skew, fetch_dial, api_server_dial) =
        tokio::join!(runtime(&plan.runtime), agent, master_skew, fetch_dial, api_server_dial);
    Machine {
        user_id: nix::unistd::geteuid().as_raw(),
        lacking_capabilities: lacking(&fs::read_to_string("/proc/self/status").unwrap_or_default()),
        cgroups: cgroups(),
        systemd: Path::new("/run/systemd/private").exists(),
        runtime,
        iptables: find_program("iptables").is_some(),
        bridge_netfilter: Path::new("/proc/sys/net/bridge").exists() || has_module("br_netfilter"),
        has_executor: plan.executor_path.as_ref().is_none_or(|path| is_program(Path::new(path))),
        has_proxy: plan.proxy_path.as_ref().map_or(mesolet_network::proxy_to_serve().is_some(), |it| is_program(it)),
        fetch_dial,
        api_server_dial,
        agent,
        master_skew,
        node_ports: mesos.and_then(|mesos| mesos.node_ports),
    }
}

async fn runtime(options: &mesolet_runtime::Options) -> Result<Runtime, String> {
    let info = mesolet_runtime::connect(options).await.map_err(|error| error.to_string())?.info().clone();
    let files = info.cni_bin_dirs.iter().flat_map(fs::read_dir).flatten().flatten();
    Ok(Runtime {
        process_visible: mesolet_runtime::daemon_pid(options).is_some(),
        network: mesolet_runtime::installed_network(&info.cni_conf_dir).map_err(|error| error.to_string()),
        plugins: files.filter(|it| is_program(&it.path())).map(|it| it.file_name().display().to_string()).collect(),
        info,
    })
}

fn lacking(status: &str) -> Vec<&'static str> {
    let held = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    CAPABILITIES.iter().filter(|(bit, _)| held.is_some_and(|held| held & (1 << bit) == 0)).map(|it| it.1).collect()
}

fn cgroups() -> Cgroups {
    let root = Path::new(CGROUPS);
    let listed = fs::read_to_string(root.join("cgroup.controllers")).ok();
    let controllers = match &listed {
        Some(listed) => listed.split_whitespace().collect(),
        None => Vec::from_iter(["cpu", "memory", "pids"].into_iter().filter(|it| root.join(it).join("tasks").exists())),
    };
    let written = if listed.is_some() { root.to_owned() } else { root.join("memory") };
    Cgroups {
        v2: listed.is_some(),
        controllers: controllers.into_iter().map(str::to_owned).collect(),
        read_only: statvfs(&written).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_RDONLY)),
    }
}

fn has_module(name: &str) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let modules = fs::read_to_string(format!("/lib/modules/{}/modules.dep", release.trim()));
    modules.is_ok_and(|modules| modules.contains(&format!("/{name}.ko")))
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

async fn dial_url(url: &str) -> Result<(), String> {
    let parsed = url::Url::parse(url).map_err(|error| error.to_string())?;
    let (host, port) = parsed.host_str().zip(parsed.port_or_known_default()).ok_or("it names no host")?;
    dial(&format!("{host}:{port}")).await
}

async fn dial(address: &str) -> Result<(), String> {
    let connected = tokio::time::timeout(PATIENCE, TcpStream::connect(address)).await;
    connected.or(Err("no answer".to_owned()))?.map(drop).map_err(|error| error.to_string())
}
