//! Runs the plugins of a CNI network.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::process::Command;

use super::config::{NetworkConfig, PluginConfig};
use super::error::{Error, Result};
use crate::host_ports::PortMapping;
use crate::programs;

pub(super) const INTERFACE: &str = "eth0";
const PLUGIN_DEADLINE: Duration = Duration::from_secs(60);

/// One sandbox on one network. It is stored, because `DEL` must be given the same arguments as `ADD`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Invocation {
    pub network: NetworkConfig,
    pub bin_dirs: Vec<PathBuf>,
    pub sandbox: String,
    /// The value of `CNI_ARGS`.
    pub args: String,
    pub ports: Vec<PortMapping>,
    /// By the name of the capability. Each goes only to the plugins that declare it.
    #[serde(default)]
    pub capability_args: Map<String, Value>,
}

impl Invocation {
    /// Returns the last plugin's result.
    pub(super) async fn add(&self, netns: &str) -> Result<Value> {
        let mut result = None;
        for plugin in &self.network.plugins {
            let output = self.run("ADD", plugin, netns, result.as_ref()).await?;
            let not_json = |error| plugin_failed("ADD", plugin, &format!("its result is not JSON: {error}"));
            result = Some(serde_json::from_slice(&output).map_err(not_json)?);
        }
        Ok(result.unwrap_or_default())
    }

    /// Runs every plugin even if one fails. `netns` is empty once the sandbox has died.
    pub(super) async fn delete(&self, netns: &str, result: Option<&Value>) -> Result<()> {
        let mut outcome = Ok(());
        for plugin in self.network.plugins.iter().rev() {
            outcome = outcome.and(self.run("DEL", plugin, netns, result).await.map(drop));
        }
        outcome
    }

    /// Finds a missing plugin before any plugin has run, so that there is nothing to undo.
    pub(super) fn check(&self) -> Result<()> {
        Plugins(&self.bin_dirs).check_installed(&self.network)?;
        if !self.ports.is_empty() && !self.network.plugins.iter().any(maps_ports) {
            return Err(Error::NoPortMapping { network: self.network.name.clone() });
        }
        Ok(())
    }

    fn input(&self, plugin: &PluginConfig, previous: Option<&Value>) -> Value {
        let mut input = self.network.input(plugin);
        if let Some(previous) = previous {
            input["prevResult"] = previous.clone();
        }
        if maps_ports(plugin) {
            let mapping = |port: &PortMapping| {
                let host_ip = port.host_ip.map(|ip| ip.to_string()).unwrap_or_default();
                json!({"hostPort": port.host_port, "containerPort": port.container_port, "protocol": port.protocol,
                       "hostIP": host_ip})
            };
            input["runtimeConfig"] = json!({"portMappings": self.ports.iter().map(mapping).collect::<Vec<_>>()});
        }
        for (name, value) in self.capability_args.iter().filter(|(name, _)| has_capability(plugin, name)) {
            if !input["runtimeConfig"].is_object() {
                input["runtimeConfig"] = json!({});
            }
            input["runtimeConfig"][name] = value.clone();
        }
        input
    }

    async fn run(&self, verb: &str, plugin: &PluginConfig, netns: &str, previous: Option<&Value>) -> Result<Vec<u8>> {
        let variables = [
            ("CNI_CONTAINERID", &*self.sandbox),
            ("CNI_NETNS", netns),
            ("CNI_IFNAME", INTERFACE),
            ("CNI_ARGS", &self.args),
        ];
        Plugins(&self.bin_dirs).run(verb, plugin, &variables, &self.input(plugin, previous)).await
    }
}

/// The plugins in these directories.
pub(super) struct Plugins<'a>(pub(super) &'a [PathBuf]);

impl Plugins<'_> {
    pub(super) fn check_installed(&self, network: &NetworkConfig) -> Result<()> {
        network.plugins.iter().try_for_each(|plugin| self.program(plugin).map(drop))
    }

    /// Of the versions that the network offers, takes the highest that all of its plugins have. If there is none, the
    /// plugin that lacks the highest says so when it is run.
    pub(super) async fn choose_version(&self, mut network: NetworkConfig) -> NetworkConfig {
        let mut common = std::mem::take(&mut network.versions);
        if common.len() < 2 {
            return network;
        }
        for name in network.plugin_types() {
            let (plugin, input) =
                (Map::from_iter([("type".to_owned(), json!(name))]), json!({"cniVersion": network.cni_version}));
            let Ok(output) = self.run("VERSION", &plugin, &[], &input).await else { continue };
            let answer = serde_json::from_slice::<Value>(&output).unwrap_or_default();
            if let Some(supported) = answer["supportedVersions"].as_array() {
                common.retain(|version| supported.contains(&json!(version.to_string())));
            }
        }
        network.cni_version = common.first().map_or(network.cni_version, ToString::to_string);
        network
    }

    fn program(&self, plugin: &PluginConfig) -> Result<PathBuf> {
        let name = plugin_type(plugin);
        let found = self.0.iter().map(|dir| dir.join(name)).find(|path| !name.contains('/') && path.is_file());
        found.ok_or_else(|| Error::PluginMissing { plugin: name.to_owned(), search_path: self.search_path() })
    }

    fn search_path(&self) -> String {
        self.0.iter().map(|dir| dir.to_string_lossy()).collect::<Vec<_>>().join(":")
    }

    pub(super) async fn run(
        &self,
        verb: &str,
        plugin: &PluginConfig,
        variables: &[(&str, &str)],
        input: &Value,
    ) -> Result<Vec<u8>> {
        let mut command = Command::new(self.program(plugin)?);
        command.env("CNI_COMMAND", verb).env("CNI_PATH", self.search_path()).envs(variables.iter().copied());
        let input = input.to_string();
        let run = programs::output(command.stdout(Stdio::piped()), &input);
        let cause = match tokio::time::timeout(PLUGIN_DEADLINE, run).await {
            Ok(Ok(output)) if output.status.success() => return Ok(output.stdout),
            Ok(Ok(output)) => match serde_json::from_slice::<PluginError>(&output.stdout) {
                Ok(error) => format!("{} {}", error.msg, error.details),
                Err(_) => format!("{} {}", output.status, String::from_utf8_lossy(&output.stderr)),
            },
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("it did not end in {} s", PLUGIN_DEADLINE.as_secs()),
        };
        Err(plugin_failed(verb, plugin, cause.trim()))
    }
}

#[derive(Deserialize)]
struct PluginError {
    msg: String,
    #[serde(default)]
    details: String,
}

fn plugin_type(plugin: &PluginConfig) -> &str {
    plugin.get("type").and_then(Value::as_str).unwrap_or_default()
}

fn maps_ports(plugin: &PluginConfig) -> bool {
    has_capability(plugin, "portMappings")
}

pub(super) fn has_capability(plugin: &PluginConfig, name: &str) -> bool {
    plugin.get("capabilities").is_some_and(|capabilities| capabilities[name] == true)
}

fn plugin_failed(verb: &str, plugin: &PluginConfig, cause: &str) -> Error {
    let action = match verb {
        "ADD" | "DEL" => format!("to {verb} the pod"),
        _ => format!("its {verb} call"),
    };
    Error::PluginFailed { plugin: plugin_type(plugin).to_owned(), action, cause: cause.to_owned() }
}

/// The pod's addresses in a result of any CNI version, IPv4 first.
pub(super) fn addresses(result: &Value) -> Vec<IpAddr> {
    let name = |ip: &Value| result["interfaces"][ip["interface"].as_u64()? as usize]["name"].as_str();
    let in_pod = |ip: &&Value| name(ip).is_none_or(|name| name == INTERFACE);
    let listed = result["ips"].as_array().into_iter().flatten().filter(in_pod).map(|ip| &ip["address"]);
    let all = listed.chain([&result["ip4"]["ip"], &result["ip6"]["ip"]]);
    let mut addresses = Vec::from_iter(all.filter_map(|cidr| Some(cidr.as_str()?.parse::<IpNet>().ok()?.addr())));
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_those_of_the_pods_interface_in_old_and_new_results() {
        let addresses_in = |result| addresses(&result).iter().map(IpAddr::to_string).collect::<Vec<_>>();
        let new = json!({
            "interfaces": [{"name": "lo"}, {"name": "eth0"}],
            "ips": [
                {"interface": 0, "address": "127.0.0.1/8"},
                {"interface": 1, "address": "fd00::2/64"},
                {"address": "10.0.0.2/24"},
            ],
        });
        assert_eq!(addresses_in(new), ["10.0.0.2", "fd00::2"]);
        assert_eq!(addresses_in(json!({"ip4": {"ip": "10.0.0.3/24"}})), ["10.0.0.3"]);
    }
}
