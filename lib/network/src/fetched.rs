//! The programs that a scheduler serves beside the executor, so that agents need only a container runtime.

use std::path::{Path, PathBuf};

use mesolet_runtime::NetworkOptions;

use crate::programs::find_program;
use crate::proxy::PROXY_PROGRAM;

/// In the sandbox.
const PLUGIN_FOLDER: &str = "cni";
/// What mesolet's own bridge needs.
pub const BRIDGE_PLUGINS: [&str; 4] = ["bridge", "host-local", "loopback", "portmap"];

/// This machine's kube-proxy, and its name in a sandbox.
pub fn proxy_to_serve() -> Option<(String, PathBuf)> {
    Some((PROXY_PROGRAM.to_owned(), find_program(PROXY_PROGRAM)?))
}

/// Those of the CNI plugins that this machine has, and their names in a sandbox.
pub fn plugins_to_serve() -> Vec<(String, PathBuf)> {
    let folders = NetworkOptions::default().bin_dirs();
    let find = |name| folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
    BRIDGE_PLUGINS.into_iter().filter_map(|name| Some((format!("{PLUGIN_FOLDER}/{name}"), find(name)?))).collect()
}

/// Has the runtime fall back on fetched plugins, where the node has none of its own.
pub fn use_fetched_plugins(options: &mut NetworkOptions, sandbox: &Path) {
    let fetched = sandbox.join(PLUGIN_FOLDER);
    if fetched.is_dir() {
        options.cni_bin_dir = options.bin_dirs().into_iter().chain([fetched]).collect();
    }
}
