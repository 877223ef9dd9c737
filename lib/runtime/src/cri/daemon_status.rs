//! The response to CRI's `Status` call. containerd adds its configuration, which CRI has no fields for.

use std::path::PathBuf;

use serde_json::Value;

use super::api::{Connection, call, v1};
use crate::{CgroupDriver, HandlerFeatures, Result, RuntimeFeatures};

pub(super) struct DaemonStatus {
    /// Why the runtime cannot connect pods, if it cannot.
    pub network_error: Option<String>,
    pub features: RuntimeFeatures,
    loaded_cni_config: Option<String>,
    config: Value,
}

impl DaemonStatus {
    pub(super) async fn read(connection: &Connection) -> Result<Self> {
        let request = v1::StatusRequest { verbose: true };
        let mut response = call("give its status", connection.runtime().status(request)).await?;
        let mut conditions = response.status.unwrap_or_default().conditions.into_iter();
        let network_error = conditions.find(|it| it.r#type == "NetworkReady" && !it.status).map(|it| it.message);
        let config = response.info.get("config").and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let handler = |handler: v1::RuntimeHandler| {
            let v1::RuntimeHandlerFeatures { recursive_read_only_mounts, user_namespaces } =
                handler.features.unwrap_or_default();
            (handler.name, HandlerFeatures { recursive_read_only_mounts, user_namespaces })
        };
        let features = RuntimeFeatures {
            handlers: response.runtime_handlers.into_iter().map(handler).collect(),
            supplemental_groups_policy: response.features.is_some_and(|it| it.supplemental_groups_policy),
            unsupported_capabilities: &[],
        };
        Ok(Self { network_error, features, loaded_cni_config: response.info.remove("cniconfig"), config })
    }

    /// Whether the runtime has read a CNI configuration file with this text, or true if it does not report that.
    pub(super) fn has_loaded(&self, text: &str) -> bool {
        self.loaded_cni_config.as_ref().is_none_or(|loaded| loaded.contains(&Value::from(text).to_string()))
    }

    /// Whether one of the runtime's networks is a bridge of mesolet's. `None` if it does not report them.
    pub(super) fn has_loaded_bridge(&self) -> Option<bool> {
        let loaded: Value = serde_json::from_str(self.loaded_cni_config.as_ref()?).ok()?;
        let mut names = loaded["Networks"].as_array()?.iter().filter_map(|network| network["Config"]["Name"].as_str());
        Some(names.any(mesolet_network::cni::is_bridge_name))
    }

    pub(super) fn cni_conf_dir(&self) -> Option<PathBuf> {
        non_empty(&self.config["cni"]["confDir"]).map(PathBuf::from)
    }

    /// containerd 2.1 has a list where earlier versions have one directory.
    pub(super) fn cni_bin_dirs(&self) -> Vec<PathBuf> {
        let cni = &self.config["cni"];
        let listed = cni["binDirs"].as_array().into_iter().flatten();
        listed.chain([&cni["binDir"]]).filter_map(non_empty).map(PathBuf::from).collect()
    }

    /// containerd 2 does not report it.
    pub(super) fn sandbox_image(&self) -> Option<&str> {
        non_empty(&self.config["sandboxImage"])
    }

    pub(super) fn cgroup_driver(&self) -> Option<CgroupDriver> {
        let containerd = &self.config["containerd"];
        let options = &containerd["runtimes"][non_empty(&containerd["defaultRuntimeName"])?]["options"];
        let systemd = options["SystemdCgroup"] == true || self.config["systemdCgroup"] == true;
        Some(if systemd { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs })
    }
}

fn non_empty(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}
