//! This machine, as an executor would find it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use mesolet_network::find_program;
use mesolet_proto::client::MasterClient;
use nix::sys::statvfs::{FsFlags, statvfs};
use tokio::net::TcpStream;

use super::{TIMEOUT, agent, skew, with_timeout};
use crate::doctor::observed::{CollectError, ObservedCgroups, ObservedMachine, ObservedRuntime};
use crate::doctor::{MesosAccess, NodeCheck};

const CGROUPS: &str = "/sys/fs/cgroup";
const CAPABILITIES: [(u8, &str); 5] =
    [(5, "CAP_KILL"), (12, "CAP_NET_ADMIN"), (18, "CAP_SYS_CHROOT"), (21, "CAP_SYS_ADMIN"), (24, "CAP_SYS_RESOURCE")];

pub(in crate::doctor) async fn node(options: &NodeCheck, mesos: Option<&MesosAccess>) -> ObservedMachine {
    // A node need not have the scheduler's credentials.
    let client = mesos.and_then(|mesos| mesos.client.as_ref().ok()).cloned().unwrap_or_default();
    let agent = async { Some(agent::local(mesos?.agent.as_ref(), &client).await) };
    let master_skew = async {
        let masters = mesos?.masters.clone()?;
        Some(with_timeout(async { skew(MasterClient::new(masters, &client)?.date()).await }).await)
    };
    let fetch_dial = async { Some(dial(options.fetch_from.as_ref()?).await) };
    let api_server_dial = async { Some(dial_url(options.api_server.as_ref()?).await) };
    let (runtime, agent, master_skew, fetch_dial, api_server_dial) =
        tokio::join!(runtime(&options.runtime), agent, master_skew, fetch_dial, api_server_dial);
    let flags = agent.iter().flatten().flat_map(|agent| &agent.flags).next();
    // With no access to Mesos this is a probe's task, which has an executor's environment.
    let agent_tls = if mesos.is_some() { agent::tls_by_flags(flags).await } else { agent::tls_by_environment().await };
    let is_noexec = |dir: &&String| statvfs(dir.as_str()).is_ok_and(|it| it.flags().contains(FsFlags::ST_NOEXEC));
    let noexec_work_dir = flags.and_then(|flags| flags.get("work_dir")).filter(is_noexec).cloned();
    let (user_id, missing_capabilities) = (nix::unistd::geteuid().as_raw(), missing_capabilities());
    let may_check = user_id == 0 && missing_capabilities.is_empty();
    let firewall_error = if may_check { mesolet_network::check_firewall_support(false).await.err() } else { None };
    ObservedMachine {
        user_id,
        missing_capabilities,
        firewall_error,
        cgroups: cgroups(),
        systemd: Path::new("/run/systemd/private").exists(),
        runtime,
        iptables: find_program("iptables").is_some(),
        bridge_netfilter: Path::new("/proc/sys/net/bridge").exists() || has_module("br_netfilter"),
        nft: find_program("nft").is_some(),
        vxlan: has_module("vxlan"),
        has_executor: options.executor_path.as_ref().is_none_or(|path| is_program(Path::new(path))),
        has_proxy: options.proxy_path.as_ref().map_or(mesolet_network::proxy_to_serve().is_some(), |it| is_program(it)),
        fetch_dial,
        api_server_dial,
        agent,
        agent_tls,
        noexec_work_dir,
        master_skew,
        node_ports: mesos.and_then(|mesos| mesos.node_ports),
    }
}

async fn runtime(options: &mesolet_runtime::RuntimeOptions) -> Result<ObservedRuntime, CollectError> {
    let runtime = mesolet_runtime::connect(options).await.map_err(CollectError::other)?;
    let info = runtime.info().clone();
    let files = info.cni_bin_dirs.iter().flat_map(fs::read_dir).flatten().flatten();
    Ok(ObservedRuntime {
        process_visible: mesolet_runtime::daemon_pid(options).is_some(),
        network: mesolet_network::cni::config::installed(&info.cni_conf_dir)
            .map(|found| found.map(|network| (network.name.clone(), network.plugin_types())))
            .map_err(CollectError::other),
        network_file: mesolet_network::cni::config::files(&info.cni_conf_dir).into_iter().flatten().next(),
        plugins: files.filter(|it| is_program(&it.path())).map(|it| it.file_name().display().to_string()).collect(),
        info,
    })
}

fn missing_capabilities() -> Vec<&'static str> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let held = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    CAPABILITIES.iter().filter(|(bit, _)| held.is_some_and(|held| held & (1 << bit) == 0)).map(|it| it.1).collect()
}

fn cgroups() -> ObservedCgroups {
    let root = Path::new(CGROUPS);
    let listed = fs::read_to_string(root.join("cgroup.controllers")).ok();
    let controllers = match &listed {
        Some(listed) => listed.split_whitespace().collect(),
        None => Vec::from_iter(["cpu", "memory", "pids"].into_iter().filter(|it| root.join(it).join("tasks").exists())),
    };
    let hierarchy = if listed.is_some() { root.to_owned() } else { root.join("memory") };
    ObservedCgroups {
        v2: listed.is_some(),
        controllers: controllers.into_iter().map(str::to_owned).collect(),
        read_only: statvfs(&hierarchy).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_RDONLY)),
    }
}

fn has_module(name: &str) -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let is_in = |list| {
        let modules = fs::read_to_string(format!("/lib/modules/{}/{list}", release.trim()));
        modules.is_ok_and(|modules| modules.contains(&format!("/{name}.ko")))
    };
    Path::new("/sys/module").join(name).exists() || ["modules.dep", "modules.builtin"].into_iter().any(is_in)
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

async fn dial_url(url: &str) -> Result<(), CollectError> {
    let parsed = url::Url::parse(url).map_err(CollectError::other)?;
    let address = parsed.host_str().zip(parsed.port_or_known_default()).map(|(host, port)| format!("{host}:{port}"));
    dial(&address.ok_or(CollectError::Missing("it names no host"))?).await
}

async fn dial(address: &str) -> Result<(), CollectError> {
    let connected = tokio::time::timeout(TIMEOUT, TcpStream::connect(address)).await;
    Ok(connected.or(Err(CollectError::Missing("no answer")))?.map(drop)?)
}
