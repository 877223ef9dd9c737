//! The operator's CNI configuration.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use mesolet_daemon::ignore_not_found;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use super::error::{Error, Result};

/// The file in which a CRI runtime is given mesolet's bridge. It sorts late, so that any other configuration wins.
pub(super) const BRIDGE_FILE: &str = "zz-mesolet.conflist";
/// The newest version that mesolet implements, and the first with `STATUS` and `GC`.
const SPEC_VERSION: Version = Version([1, 1, 0]);

/// A CNI network configuration list.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NetworkConfig {
    pub name: String,
    #[serde(default)]
    pub(super) cni_version: String,
    pub(super) plugins: Vec<PluginConfig>,
    /// Those that `cniVersions` offers, the highest first.
    #[serde(skip)]
    pub(super) versions: Vec<Version>,
    #[serde(skip)]
    pub(super) disable_gc: bool,
}

pub(super) type PluginConfig = Map<String, Value>;

impl NetworkConfig {
    pub(super) fn has_status_and_gc(&self) -> bool {
        Version::parse(&self.cni_version).is_some_and(|version| version >= SPEC_VERSION)
    }

    /// What every call gives to one of the network's plugins.
    pub(super) fn input(&self, plugin: &PluginConfig) -> Value {
        let mut input = Value::from(plugin.clone());
        input["name"] = json!(self.name);
        input["cniVersion"] = json!(self.cni_version);
        input
    }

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
    let mut files = files_in(dir, &["conf", "conflist", "json"]).map_err(unreadable)?;
    files.retain(|path| !path.ends_with(BRIDGE_FILE));
    Ok(files)
}

/// By name.
fn files_in(dir: &Path, extensions: &[&str]) -> io::Result<Vec<PathBuf>> {
    let entries = ignore_not_found(fs::read_dir(dir))?.into_iter().flatten().flatten();
    let is_config =
        |path: &PathBuf| extensions.iter().any(|end| path.extension() == Some(end.as_ref())) && !path.is_dir();
    let mut files = Vec::from_iter(entries.map(|entry| entry.path()).filter(is_config));
    files.sort();
    Ok(files)
}

/// The operator's network. It is read again for each pod, because a network's own pod often installs it. A broken first
/// file is an error: falling back to the next would put pods on the wrong network.
pub fn installed(dir: &Path) -> Result<Option<NetworkConfig>> {
    let Some(file) = files(dir)?.into_iter().next() else { return Ok(None) };
    read(&file).map(Some).map_err(|cause| Error::InvalidConfig { file, cause })
}

/// Reads a list, or the configuration of a single plugin, as libcni does.
pub(super) fn read(file: &Path) -> io::Result<NetworkConfig> {
    let bytes = fs::read(file)?;
    let (list, single): (ConfigFile, PluginConfig) = (parse(&bytes)?, parse(&bytes)?);
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    if !list.name.starts_with(|c: char| c.is_ascii_alphanumeric()) || !list.name.chars().all(is_allowed) {
        let rule = "a letter or digit, and then letters, digits, '_', '.' or '-'";
        return Err(io::Error::other(format!("its \"name\" is {:?}, and must be {rule}", list.name)));
    }
    let is_single = list.plugins.is_none() && single.contains_key("type");
    let mut plugins = if is_single { vec![single] } else { list.plugins.unwrap_or_default() };
    if !is_single && !list.load_only_inlined_plugins {
        for file in files_in(&file.with_file_name(&list.name), &["conf"])? {
            let plugin = fs::read(&file).and_then(|bytes| parse(&bytes));
            plugins.push(plugin.map_err(|error| io::Error::other(format!("its plugin {}: {error}", file.display())))?);
        }
    }
    let has_type = |plugin: &PluginConfig| plugin.get("type").and_then(Value::as_str).is_some_and(|it| !it.is_empty());
    if plugins.is_empty() || !plugins.iter().all(has_type) {
        return Err(io::Error::other("it needs at least one plugin, each with a \"type\""));
    }
    let mut versions = Vec::new();
    for text in list.cni_versions.iter().flatten().chain(list.cni_versions.as_ref().and(list.cni_version.as_ref())) {
        let invalid = || io::Error::other(format!("{text:?} is not a CNI version, such as \"1.0.0\""));
        versions.extend(Some(Version::parse(text).ok_or_else(invalid)?).filter(|version| *version <= SPEC_VERSION));
    }
    versions.sort_by(|a, b| b.cmp(a));
    versions.dedup();
    if versions.is_empty() && list.cni_version.is_none() && list.cni_versions.is_some_and(|all| !all.is_empty()) {
        return Err(io::Error::other(format!("all of its \"cniVersions\" are above {SPEC_VERSION}")));
    }
    let cni_version = versions.first().map(Version::to_string).or(list.cni_version).unwrap_or_default();
    Ok(NetworkConfig { name: list.name, cni_version, plugins, versions, disable_gc: list.disable_gc })
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let text = str::from_utf8(bytes).ok().filter(|text| !text.starts_with('\u{feff}'));
    Ok(serde_json::from_str(text.ok_or_else(|| io::Error::other("it must be UTF-8, with no byte order mark"))?)?)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a JSON object")]
struct ConfigFile {
    name: String,
    cni_version: Option<String>,
    cni_versions: Option<Vec<String>>,
    plugins: Option<Vec<PluginConfig>>,
    #[serde(default, deserialize_with = "bool_or_text")]
    load_only_inlined_plugins: bool,
    #[serde(default, deserialize_with = "bool_or_text", rename = "disableGC")]
    disable_gc: bool,
}

/// libcni takes "true" for true.
fn bool_or_text<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    let value = Value::deserialize(input)?;
    let parsed = value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok());
    parsed.ok_or_else(|| D::Error::custom(format!("{value} is neither true nor false")))
}

/// A version of the CNI specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version([u32; 3]);

impl Version {
    /// A part that is left out is 0.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.splitn(3, '.').map(str::parse);
        let mut next = || parts.next().unwrap_or(Ok(0)).ok();
        Some(Self([next()?, next()?, next()?]))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0[0], self.0[1], self.0[2])
    }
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

    #[test]
    fn windows_line_ends_are_read_and_a_byte_order_mark_is_refused_as_in_libcni() {
        let text = "{\r\n\"type\": \"a\"\r\n}\r\n";
        assert_eq!(read_list(json!({}), &[("1.conf", text)]).unwrap().plugin_types(), ["a", "a"]);
        let refusal = read_list(json!({}), &[("1.conf", &format!("\u{feff}{text}"))]).unwrap_err();
        assert!(refusal.to_string().contains("byte order mark"), "{refusal}");
    }

    fn read_list(keys: Value, own_files: &[(&str, &str)]) -> io::Result<NetworkConfig> {
        let (dir, mut list) = (tempfile::tempdir().unwrap(), json!({"name": "n", "plugins": [{"type": "a"}]}));
        list.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        fs::write(dir.path().join("10.conflist"), list.to_string()).unwrap();
        fs::create_dir_all(dir.path().join("n/sub.conf")).unwrap();
        own_files.iter().for_each(|(name, text)| fs::write(dir.path().join("n").join(name), text).unwrap());
        read(&dir.path().join("10.conflist"))
    }

    #[test]
    fn plugins_in_files_of_their_own_follow_the_inlined_ones_by_name() {
        let files = [("2.conf", r#"{"type": "c"}"#), ("1.conf", r#"{"type": "b"}"#), ("0.json", "{")];
        let types = |keys| read_list(keys, &files).map(|network| network.plugin_types().join(" "));
        assert_eq!(types(json!({})).unwrap(), "a b c");
        assert_eq!(types(json!({"plugins": null})).unwrap(), "b c");
        assert_eq!(types(json!({"loadOnlyInlinedPlugins": "True"})).unwrap(), "a");
        assert!(types(json!({"plugins": null, "loadOnlyInlinedPlugins": true})).is_err());
        assert!(read_list(json!({}), &[("1.conf", "{")]).unwrap_err().to_string().contains("n/1.conf"));
    }

    #[test]
    fn the_version_is_the_highest_listed_one_that_mesolet_knows() {
        let version = |keys| read_list(keys, &[]).unwrap().cni_version;
        assert_eq!(version(json!({"cniVersions": ["1.1", "0.10.0", "1.2.0"], "cniVersion": "1.0.0"})), "1.1.0");
        assert_eq!(version(json!({"cniVersions": ["0.4.0"], "cniVersion": "1.0.0"})), "1.0.0");
        assert_eq!(version(json!({"cniVersions": [], "cniVersion": "0.3.1"})), "0.3.1");
    }

    #[test]
    fn a_wrong_value_is_named() {
        for (keys, named) in [
            (json!({"name": "../n"}), "\"../n\""),
            (json!({"cniVersions": ["one"]}), "\"one\""),
            (json!({"cniVersions": ["2.0.0"]}), "above 1.1.0"),
            (json!({"disableGC": "yes"}), "\"yes\""),
        ] {
            let message = read_list(keys, &[]).unwrap_err().to_string();
            assert!(message.contains(named), "{message}");
        }
    }
}
