//! Runs the plugins of a CNI network.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::config::Network;
use crate::{Error, PortMapping, Result};

const INTERFACE: &str = "eth0";
const PLUGIN_DEADLINE: Duration = Duration::from_secs(60);

/// One sandbox on one network. `DEL` must be given what `ADD` was.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Request {
    pub network: Network,
    pub bin_dirs: Vec<PathBuf>,
    pub sandbox: String,
    /// The value of `CNI_ARGS`.
    pub args: String,
    pub ports: Vec<PortMapping>,
}

impl Request {
    /// Returns the last plugin's result.
    pub(super) async fn add(&self, namespace: &str) -> Result<Value> {
        let mut result = None;
        for plugin in &self.network.plugins {
            let output = self.run("ADD", plugin, namespace, result.as_ref()).await?;
            let parsed = serde_json::from_slice(&output);
            result = Some(parsed.map_err(|error| failure("ADD", plugin, &format!("its result is not JSON: {error}")))?);
        }
        Ok(result.unwrap_or_default())
    }

    /// Every plugin gets its turn even if one fails. `namespace` is empty once the sandbox has died.
    pub(super) async fn delete(&self, namespace: &str, result: Option<&Value>) -> Result<()> {
        let mut outcome = Ok(());
        for plugin in self.network.plugins.iter().rev() {
            outcome = outcome.and(self.run("DEL", plugin, namespace, result).await.map(drop));
        }
        outcome
    }

    /// Fails if a plugin is not installed, which is better learnt before any has run.
    pub(super) fn check(&self) -> Result<()> {
        self.network.plugins.iter().try_for_each(|plugin| self.program(plugin).map(drop))?;
        if !self.ports.is_empty() && !self.network.plugins.iter().any(maps_ports) {
            return Err(Error::Failed(format!(
                "the CNI network {} cannot map host ports; add the portmap plugin to it, with the portMappings \
                 capability",
                self.network.name
            )));
        }
        Ok(())
    }

    fn program(&self, plugin: &Map<String, Value>) -> Result<PathBuf> {
        let name = kind(plugin);
        let found = self.bin_dirs.iter().map(|dir| dir.join(name)).find(|path| !name.contains('/') && path.is_file());
        found.ok_or_else(|| {
            Error::Failed(format!(
                "the CNI plugin {name:?} is not in {}; install it (Debian: containernetworking-plugins), or give \
                 --cni-bin-dir",
                self.search_path()
            ))
        })
    }

    fn search_path(&self) -> String {
        self.bin_dirs.iter().map(|dir| dir.to_string_lossy()).collect::<Vec<_>>().join(":")
    }

    fn input(&self, plugin: &Map<String, Value>, previous: Option<&Value>) -> Value {
        let mut input = Value::from(plugin.clone());
        input["name"] = json!(self.network.name);
        input["cniVersion"] = json!(self.network.cni_version);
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
        input
    }

    async fn run(
        &self,
        verb: &str,
        plugin: &Map<String, Value>,
        namespace: &str,
        previous: Option<&Value>,
    ) -> Result<Vec<u8>> {
        let mut command = Command::new(self.program(plugin)?);
        command.envs([
            ("CNI_COMMAND", verb),
            ("CNI_CONTAINERID", &self.sandbox),
            ("CNI_NETNS", namespace),
            ("CNI_IFNAME", INTERFACE),
            ("CNI_ARGS", &self.args),
            ("CNI_PATH", &self.search_path()),
        ]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let input = self.input(plugin, previous).to_string();
        let run = async {
            let mut child = command.spawn()?;
            if let Some(mut stdin) = child.stdin.take() {
                // A plugin that ends before it reads says why in its output.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
            child.wait_with_output().await
        };
        let cause = match tokio::time::timeout(PLUGIN_DEADLINE, run).await {
            Ok(Ok(output)) if output.status.success() => return Ok(output.stdout),
            Ok(Ok(output)) => match serde_json::from_slice::<Refusal>(&output.stdout) {
                Ok(refusal) => format!("{} {}", refusal.msg, refusal.details),
                Err(_) => format!("{} {}", output.status, String::from_utf8_lossy(&output.stderr)),
            },
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("it did not end in {} s", PLUGIN_DEADLINE.as_secs()),
        };
        Err(failure(verb, plugin, cause.trim()))
    }
}

#[derive(Deserialize)]
struct Refusal {
    msg: String,
    #[serde(default)]
    details: String,
}

fn kind(plugin: &Map<String, Value>) -> &str {
    plugin.get("type").and_then(Value::as_str).unwrap_or_default()
}

fn maps_ports(plugin: &Map<String, Value>) -> bool {
    plugin.get("capabilities").is_some_and(|capabilities| capabilities["portMappings"] == true)
}

fn failure(verb: &str, plugin: &Map<String, Value>, cause: &str) -> Error {
    Error::Failed(format!("the CNI plugin {} failed to {verb} the pod: {cause}", kind(plugin)))
}

/// The pod's addresses in a result of any CNI version, IPv4 first.
pub(super) fn addresses(result: &Value) -> Vec<IpAddr> {
    let in_pod = |ip: &&Value| match ip["interface"].as_u64() {
        Some(index) => result["interfaces"][index as usize]["name"].as_str().is_none_or(|name| name == INTERFACE),
        None => true,
    };
    let listed = result["ips"].as_array().into_iter().flatten().filter(in_pod).map(|ip| &ip["address"]);
    let mut addresses: Vec<_> = listed
        .chain([&result["ip4"]["ip"], &result["ip6"]["ip"]])
        .filter_map(|address| Some(address.as_str()?.parse::<IpNet>().ok()?.addr()))
        .collect();
    addresses.sort_by_key(IpAddr::is_ipv6);
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_those_of_the_pods_interface_in_old_and_new_results() {
        let shown = |result| addresses(&result).iter().map(IpAddr::to_string).collect::<Vec<_>>();
        let new = json!({
            "interfaces": [{"name": "lo"}, {"name": "eth0"}],
            "ips": [
                {"interface": 0, "address": "127.0.0.1/8"},
                {"interface": 1, "address": "fd00::2/64"},
                {"address": "10.0.0.2/24"},
            ],
        });
        assert_eq!(shown(new), ["10.0.0.2", "fd00::2"]);
        assert_eq!(shown(json!({"ip4": {"ip": "10.0.0.3/24"}})), ["10.0.0.3"]);
    }
}
