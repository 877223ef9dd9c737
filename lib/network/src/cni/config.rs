//! The operator's CNI configuration.

use std::path::{Path, PathBuf};
use std::{fs, io};

use mesolet_daemon::ignore_not_found;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::error::{Error, Result};

/// The file in which a CRI runtime is given mesolet's bridge. It sorts late, so that any other configuration wins.
pub(super) const BRIDGE_FILE: &str = "zz-mesolet.conflist";

/// A CNI network configuration list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkConfig {
    pub name: String,
    #[serde(default)]
    pub(super) cni_version: String,
    pub(super) plugins: Vec<PluginConfig>,
}

pub(super) type PluginConfig = Map<String, Value>;

impl NetworkConfig {
    /// The programs that the network runs, IPAM plugins included.
    pub fn plugin_types(&self) -> Vec<String> {
        let configs =
            self.plugins.iter().flat_map(|plugin| [Some(plugin), plugin.get("ipam").and_then(Value::as_object)]);
        configs.filter_map(|config| Some(config?.get("type")?.as_str()?.to_owned())).collect()
    }
}

/// The operator's configuration files in `dir`, in order of precedence.
pub fn files(dir: &Path) -> Result<Vec<PathBuf>> {
    let unreadable = |cause| Error::File { verb: "read --cni-conf-dir", path: dir.to_owned(), cause };
    let Some(entries) = ignore_not_found(fs::read_dir(dir)).map_err(unreadable)? else { return Ok(Vec::new()) };
    let is_config = |path: &PathBuf| {
        matches!(path.extension().and_then(|end| end.to_str()), Some("conf" | "conflist" | "json"))
            && !path.ends_with(BRIDGE_FILE)
    };
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_config).collect();
    files.sort();
    Ok(files)
}

/// The operator's network. It is read again for each pod, because a network's own pod often installs it. A broken first
/// file is an error: falling back to the next would put pods on the wrong network.
pub fn installed(dir: &Path) -> Result<Option<NetworkConfig>> {
    let Some(file) = files(dir)?.into_iter().next() else { return Ok(None) };
    read(&file).map(Some).map_err(|cause| Error::InvalidConfig { file, cause })
}

pub(super) fn read(file: &Path) -> io::Result<NetworkConfig> {
    let mut list: Map<String, Value> = serde_json::from_slice(&fs::read(file)?)?;
    if !list.contains_key("plugins") {
        list.insert("plugins".into(), json!([list]));
    }
    let network: NetworkConfig = serde_json::from_value(list.into())?;
    let has_type = |plugin: &PluginConfig| plugin.get("type").is_some_and(Value::is_string);
    if network.plugins.is_empty() || !network.plugins.iter().all(has_type) {
        return Err(io::Error::other("it needs at least one plugin, each with a \"type\""));
    }
    Ok(network)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_files_and_mesolets_own_bridge_are_not_the_operators_network() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("00-notes.txt"), "").unwrap();
        fs::write(dir.path().join(BRIDGE_FILE), "").unwrap();
        assert_eq!(installed(dir.path()).unwrap(), None);
    }

    #[test]
    fn the_first_file_by_name_wins_and_a_single_plugin_is_a_list_of_one() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("20.conflist"), r#"{"name": "late", "plugins": [{"type": "a"}]}"#).unwrap();
        fs::write(dir.path().join("10.conf"), r#"{"name": "early", "cniVersion": "0.3.1", "type": "b"}"#).unwrap();
        let network = installed(dir.path()).unwrap().unwrap();
        assert_eq!((network.name.as_str(), &network.plugins[0]["type"]), ("early", &json!("b")));
    }

    #[test]
    fn a_broken_first_file_is_an_error_that_names_it() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("20.conf"), r#"{"name": "good", "type": "a"}"#).unwrap();
        for broken in ["{", r#"{"name": "n", "plugins": []}"#, r#"{"name": "n"}"#, r#"{"type": "a"}"#] {
            fs::write(dir.path().join("10.conf"), broken).unwrap();
            assert!(installed(dir.path()).unwrap_err().to_string().contains("10.conf is not"), "{broken}");
        }
    }
}
