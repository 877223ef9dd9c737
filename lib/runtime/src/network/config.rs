//! The operator's CNI configuration.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{Error, Result};

/// The file in which a CRI runtime is given mesolet's bridge. It sorts late, so that any other configuration wins.
pub(super) const BRIDGE_FILE: &str = "zz-mesolet.conflist";

/// A CNI network configuration list.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Network {
    pub name: String,
    #[serde(default)]
    pub cni_version: String,
    pub plugins: Vec<Map<String, Value>>,
}

/// The operator's configuration files in `dir`, in the order in which they count.
pub(crate) fn files(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Ok(entries) => entries,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        Err(error) => return Err(Error::Failed(format!("cannot read --cni-conf-dir {}: {error}", dir.display()))),
    };
    let is_config = |path: &PathBuf| {
        matches!(path.extension().and_then(|end| end.to_str()), Some("conf" | "conflist" | "json"))
            && !path.ends_with(BRIDGE_FILE)
    };
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_config).collect();
    files.sort();
    Ok(files)
}

/// Read afresh for each pod, because a network's own pod often installs it. A broken first file is an error: falling
/// back would put pods on the wrong network.
pub(crate) fn installed(dir: &Path) -> Result<Option<Network>> {
    let Some(file) = files(dir)?.into_iter().next() else { return Ok(None) };
    let network = fs::read(&file).map_err(|error| error.to_string()).and_then(|bytes| parse(&bytes));
    network.map(Some).map_err(|cause| {
        Error::Failed(format!("{} is not a CNI configuration: {cause}; correct or remove it", file.display()))
    })
}

pub(super) fn parse(bytes: &[u8]) -> Result<Network, String> {
    let mut list: Map<String, Value> = serde_json::from_slice(bytes).map_err(|error| error.to_string())?;
    if !list.contains_key("plugins") {
        list.insert("plugins".into(), json!([list]));
    }
    let network: Network = serde_json::from_value(list.into()).map_err(|error| error.to_string())?;
    let typed = |plugin: &Map<String, Value>| plugin.get("type").is_some_and(Value::is_string);
    if network.plugins.is_empty() || !network.plugins.iter().all(typed) {
        return Err("it needs at least one plugin, each with a \"type\"".into());
    }
    Ok(network)
}

pub(crate) fn missing(dir: &Path) -> Error {
    Error::Failed(format!(
        "the pod network is not set up: there is no CNI configuration in {}; install one, or give --pod-cidr for a \
         bridge on this machine",
        dir.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_file_by_name_counts_and_a_single_plugin_is_a_list_of_one() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("00-notes.txt"), "").unwrap();
        fs::write(dir.path().join(BRIDGE_FILE), "").unwrap();
        assert_eq!(installed(dir.path()), Ok(None));

        fs::write(dir.path().join("20.conflist"), r#"{"name": "late", "plugins": [{"type": "a"}]}"#).unwrap();
        fs::write(dir.path().join("10.conf"), r#"{"name": "early", "cniVersion": "0.3.1", "type": "b"}"#).unwrap();
        let network = installed(dir.path()).unwrap().unwrap();
        assert_eq!((network.name.as_str(), &network.plugins[0]["type"]), ("early", &json!("b")));
    }

    #[test]
    fn a_broken_first_file_is_named_and_not_passed_over() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("20.conf"), r#"{"name": "good", "type": "a"}"#).unwrap();
        for broken in ["{", r#"{"name": "n", "plugins": []}"#, r#"{"name": "n"}"#, r#"{"type": "a"}"#] {
            fs::write(dir.path().join("10.conf"), broken).unwrap();
            assert!(installed(dir.path()).unwrap_err().to_string().contains("10.conf is not"), "{broken}");
        }
    }
}
