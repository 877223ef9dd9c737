//! Finds and runs the programs that the network needs. A node that has only a container runtime installed fetches them
//! from the scheduler.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;
use std::{env, io};

use ipnet::IpNet;
use mesolet_config::{NetworkOptions, NetworkPlugin, RuntimeKind, RuntimeOptions};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Also its name among the fetched files.
pub(crate) const PROXY_PROGRAM: &str = "kube-proxy";
/// Relative to the directory of fetched files.
const PLUGIN_DIR: &str = "cni";
/// The plugins that mesolet's own bridge needs.
pub const BRIDGE_PLUGINS: [&str; 4] = ["bridge", "host-local", "loopback", "portmap"];

/// Looks on `PATH`, and then in the usual directories of system programs.
pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|dir| dir.join(name)).find(|path| path.is_absolute() && path.is_file())
}

/// This machine's kube-proxy, and its path among the fetched files.
pub fn proxy_to_serve() -> Option<(String, PathBuf)> {
    Some((PROXY_PROGRAM.to_owned(), find_program(PROXY_PROGRAM)?))
}

/// Whether nodes with these options use fetched plugins. A CRI runtime runs plugins from a directory of its own.
pub fn wants_plugins(RuntimeOptions { runtime, network, .. }: &RuntimeOptions) -> bool {
    *runtime != Some(RuntimeKind::Cri)
        && network.cni_bin_dir.is_empty()
        && network.network_plugin != Some(NetworkPlugin::Runtime)
}

/// The bridge's plugins that this machine has, and their paths among the fetched files.
pub fn plugins_to_serve() -> Vec<(String, PathBuf)> {
    let dirs = NetworkOptions::default().bin_dirs();
    let find = |name| dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file());
    BRIDGE_PLUGINS.into_iter().filter_map(|name| Some((format!("{PLUGIN_DIR}/{name}"), find(name)?))).collect()
}

/// Adds the fetched plugins to the search path, after the node's own.
pub fn use_fetched_plugins(options: &mut NetworkOptions, fetch_dir: &Path) {
    let fetched = fetch_dir.join(PLUGIN_DIR);
    if fetched.is_dir() {
        options.cni_bin_dir = options.bin_dirs().into_iter().chain([fetched]).collect();
    }
}

pub(crate) fn search_path() -> OsString {
    let mut path = OsString::new();
    if let Some(inherited) = env::var_os("PATH") {
        path.extend([inherited, ":".into()]);
    }
    path.push("/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
    path
}

/// The `iptables` program for the address family of `cidr`.
pub(crate) fn iptables(cidr: IpNet) -> &'static str {
    if cidr.addr().is_ipv4() { "iptables" } else { "ip6tables" }
}

/// If the program runs and fails, the error has the last line of its standard error.
pub(crate) async fn run(program: &str, args: &[&str], input: &str) -> io::Result<()> {
    let mut command = Command::new(program);
    command.args(args).env("PATH", search_path()).stdout(Stdio::null());
    let cause = match tokio::time::timeout(TIMEOUT, output(&mut command, input)).await {
        Ok(Ok(output)) if output.status.success() => return Ok(()),
        Ok(Ok(output)) => io::Error::other(String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default()),
        Ok(Err(error)) => error,
        Err(_) => io::Error::new(io::ErrorKind::TimedOut, format!("it did not end within {TIMEOUT:?}")),
    };
    Err(io::Error::new(cause.kind(), format!("`{program} {}` failed: {cause}", args.join(" "))))
}

/// Has the kernel kill the program when this process dies.
#[allow(unsafe_code)]
pub(crate) fn kill_with_parent(command: &mut Command) {
    // SAFETY: prctl is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
}

/// Runs the command with `input` on its standard input. Dropping the future kills it.
pub(crate) async fn output(command: &mut Command, input: &str) -> io::Result<Output> {
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()?;
    if let Some(mut stdin) = child.stdin.take() {
        // A program that exits before it has read its input gives the reason in its output.
        _ = stdin.write_all(input.as_bytes()).await;
    }
    child.wait_with_output().await
}
