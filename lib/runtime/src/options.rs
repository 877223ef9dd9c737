//! The flags, and finding a runtime that answers.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::cri::Cri;
use crate::docker::Docker;
use crate::{CgroupDriver, Error, NetworkOptions, Result, Runtime, daemon};

const DOCKER_ENDPOINT: &str = "unix:///var/run/docker.sock";
const CRI_ENDPOINTS: [&str; 2] = ["unix:///run/containerd/containerd.sock", "unix:///run/crio/crio.sock"];
const CONNECT_DEADLINE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Docker,
    Cri,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args, Serialize, Deserialize)]
#[group(id = "runtime-options")]
#[serde(default, rename_all = "camelCase")]
pub struct Options {
    /// The container runtime [default: whichever answers, Docker first]
    #[arg(long, value_enum)]
    pub runtime: Option<Kind>,

    /// Docker's address: unix://PATH or tcp://HOST:PORT [default: DOCKER_HOST, or /var/run/docker.sock]
    #[arg(long, value_name = "URL")]
    pub docker_endpoint: Option<String>,

    /// The CRI runtime's socket [default: containerd's, then CRI-O's]
    #[arg(long, value_name = "URL")]
    pub container_runtime_endpoint: Option<String>,

    /// The image of each pod's sandbox [default: a built-in one, which needs no pull]
    #[arg(long, value_name = "IMAGE")]
    pub pod_infra_container_image: Option<String>,

    /// The runtime's cgroup driver, for a CRI runtime that does not say [default: cgroupfs]
    #[arg(long, value_enum)]
    pub cgroup_driver: Option<CgroupDriver>,

    #[command(flatten)]
    #[serde(flatten)]
    pub network: NetworkOptions,
}

impl Options {
    /// Connects to the first runtime that answers.
    pub async fn connect(&self) -> Result<Arc<dyn Runtime>> {
        let mut tried = Vec::new();
        for (kind, endpoint) in self.candidates() {
            let attempt = tokio::time::timeout(CONNECT_DEADLINE, self.connect_to(kind, &endpoint)).await;
            let cause = match attempt {
                Ok(Ok(runtime)) => return Ok(runtime),
                Ok(Err(Error::Unavailable(cause))) => cause,
                Ok(Err(refusal)) => return Err(refusal),
                Err(_) => format!("no answer in {} s", CONNECT_DEADLINE.as_secs()),
            };
            tried.push(format!("{} at {endpoint} ({cause})", if kind == Kind::Docker { "Docker" } else { "CRI" }));
        }
        Err(Error::Unavailable(format!(
            "no container runtime answers: tried {}; start Docker or containerd, check that this user may open its \
             socket, or name another with --docker-endpoint or --container-runtime-endpoint",
            tried.join(", ")
        )))
    }

    async fn connect_to(&self, kind: Kind, endpoint: &str) -> Result<Arc<dyn Runtime>> {
        let runtime: Arc<dyn Runtime> = match kind {
            Kind::Docker => Arc::new(Docker::connect(endpoint, self).await?),
            Kind::Cri => Arc::new(Cri::connect(endpoint, self).await?),
        };
        let actual = runtime.info().cgroup_driver;
        if self.cgroup_driver.is_some_and(|asked| asked != actual) {
            let (name, actual) = (&runtime.info().name, flag_value(actual));
            return Err(Error::Failed(format!(
                "{name} at {endpoint} uses the {actual} cgroup driver, and --cgroup-driver says otherwise; \
                 leave the flag out"
            )));
        }
        Ok(runtime)
    }

    /// The process behind the first socket that [`Self::connect`] would find listening. `None` if there is none, or
    /// it is reached over TCP or hidden in another PID namespace. It starts no thread and never blocks.
    pub fn daemon_pid(&self) -> Option<u32> {
        for (_, endpoint) in self.candidates() {
            if let Some(pid) = daemon::listener(socket_path(&endpoint)?) {
                return Some(pid).filter(|&pid| pid != 0);
            }
        }
        None
    }

    /// The flags that give another process these options.
    pub fn to_args(&self) -> Vec<String> {
        let network = &self.network;
        let path = |path: &PathBuf| path.display().to_string();
        let flags = [
            ("runtime", self.runtime.map(flag_value)),
            ("docker-endpoint", self.docker_endpoint.clone()),
            ("container-runtime-endpoint", self.container_runtime_endpoint.clone()),
            ("pod-infra-container-image", self.pod_infra_container_image.clone()),
            ("cgroup-driver", self.cgroup_driver.map(flag_value)),
            ("network-plugin", network.network_plugin.map(flag_value)),
            ("cni-conf-dir", network.cni_conf_dir.as_ref().map(path)),
            ("pod-cidr", network.pod_cidr.map(|cidr| cidr.to_string())),
            ("hairpin-mode", network.hairpin_mode.map(flag_value)),
            ("network-plugin-mtu", network.network_plugin_mtu.map(|mtu| mtu.to_string())),
        ];
        let bin_dirs = network.cni_bin_dir.iter().map(|dir| ("cni-bin-dir", Some(path(dir))));
        let valued = flags.into_iter().chain(bin_dirs).filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
        valued.chain(network.await_pod_cidr.then(|| "--await-pod-cidr".to_owned())).collect()
    }

    /// A flag that names one runtime's endpoint also chooses that runtime: pods must not land on another by accident.
    fn candidates(&self) -> Vec<(Kind, String)> {
        let chosen = self.runtime.or(match (&self.docker_endpoint, &self.container_runtime_endpoint) {
            (Some(_), None) => Some(Kind::Docker),
            (None, Some(_)) => Some(Kind::Cri),
            _ => None,
        });
        let docker_host = || env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
        let docker = self.docker_endpoint.clone().or_else(docker_host).unwrap_or(DOCKER_ENDPOINT.to_owned());
        let mut all = vec![(Kind::Docker, docker)];
        match &self.container_runtime_endpoint {
            Some(endpoint) => all.push((Kind::Cri, endpoint.clone())),
            None => all.extend(CRI_ENDPOINTS.map(|endpoint| (Kind::Cri, endpoint.to_owned()))),
        }
        all.retain(|(kind, _)| chosen.is_none_or(|chosen| chosen == *kind));
        all
    }
}

/// The path in `unix://PATH` or in a bare path.
pub(crate) fn socket_path(endpoint: &str) -> Option<&Path> {
    endpoint.strip_prefix("unix://").or(endpoint.starts_with('/').then_some(endpoint)).map(Path::new)
}

fn flag_value(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        options: Options,
    }

    fn in_directory(dir: &Path) -> Options {
        Options {
            docker_endpoint: Some(format!("unix://{}/docker.sock", dir.display())),
            container_runtime_endpoint: Some(format!("{}/cri.sock", dir.display())),
            ..Options::default()
        }
    }

    #[test]
    fn every_flag_survives_the_trip_to_another_process() {
        let flags = [
            "--runtime=cri",
            "--docker-endpoint=/d",
            "--container-runtime-endpoint=/c",
            "--pod-infra-container-image=i",
            "--cgroup-driver=systemd",
            "--network-plugin=cni",
            "--cni-conf-dir=/e",
            "--pod-cidr=10.1.0.0/24",
            "--hairpin-mode=none",
            "--network-plugin-mtu=1400",
            "--cni-bin-dir=/a",
            "--cni-bin-dir=/b",
            "--await-pod-cidr",
        ];
        assert_eq!(Command::parse_from(["mesolet"].iter().chain(&flags)).options.to_args(), flags);
        assert_eq!(Command::parse_from(["mesolet"]).options, Options::default());
    }

    #[test]
    fn the_daemon_is_the_first_that_listens() {
        let dir = tempfile::tempdir().unwrap();
        let options = in_directory(dir.path());
        assert_eq!(options.daemon_pid(), None);
        let _cri = UnixListener::bind(dir.path().join("cri.sock")).unwrap();
        assert_eq!(options.daemon_pid(), Some(std::process::id()));
        assert_eq!(Options { runtime: Some(Kind::Docker), ..options }.daemon_pid(), None);
    }

    #[tokio::test]
    async fn when_nothing_answers_one_message_names_each_attempt_and_the_way_out() {
        let dir = tempfile::tempdir().unwrap();
        drop(UnixListener::bind(dir.path().join("docker.sock")).unwrap());
        let message = in_directory(dir.path()).connect().await.err().unwrap().to_string();
        for part in ["docker.sock (Connection refused", "cri.sock (No such file", "--docker-endpoint"] {
            assert!(message.contains(part), "{message}");
        }
    }
}
