//! The `STATUS` call of CNI 1.1, for a runtime that does not make it itself.

use std::path::{Path, PathBuf};

use super::config;
use super::error::Result;
use super::plugins::Plugins;

/// Whether the operator's network, if there is one, can take pods: it has its plugins, and none of them objects.
pub async fn status(conf_dir: &Path, bin_dirs: &[PathBuf]) -> Result<()> {
    let Some(network) = config::installed(conf_dir)? else { return Ok(()) };
    let plugins = Plugins(bin_dirs);
    plugins.check_installed(&network)?;
    let network = plugins.choose_version(network).await;
    for plugin in network.plugins.iter().filter(|_| network.has_status_and_gc()) {
        plugins.run("STATUS", plugin, &[], &network.input(plugin)).await?;
    }
    Ok(())
}
