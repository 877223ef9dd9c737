//! The programs that a node can fetch from the scheduler, so that it needs only a container runtime installed.

use std::path::{Path, PathBuf};

use mesolet_config::NetworkOptions;

use crate::programs::find_program;
use crate::proxy::PROXY_PROGRAM;

/// Relative to the directory of fetched files.
const PLUGIN_DIR: &str = "cni";
/// The plugins that mesolet's own bridge needs.
pub const BRIDGE_PLUGINS: [&str; 4] = ["bridge", "host-local", "loopback", "portmap"];

/// This machine's kube-proxy, and its path among the fetched files.
pub fn proxy_to_serve() -> Option<(String, PathBuf)> {
    Some((PROXY_PROGRAM.to_owned(), find_program(PROXY_PROGRAM)?))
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
