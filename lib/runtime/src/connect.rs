//! Finds a runtime that responds, and connects to it.

use std::env;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use mesolet_config::{Choice, RuntimeKind, RuntimeOptions};
use mesolet_network::cni;

use crate::cri::{self, Cri};
use crate::daemon::{listener_pid, socket_path};
use crate::docker::{self, Docker};
use crate::starter::{self, StartContainer};
use crate::{Error, Result, Runtime};

const DOCKER_ENDPOINT: &str = "unix:///var/run/docker.sock";
const CRI_ENDPOINTS: [&str; 2] = ["unix:///run/containerd/containerd.sock", "unix:///run/crio/crio.sock"];
const CONNECT_DEADLINE: Duration = Duration::from_secs(20);

/// Connects to the first runtime that responds.
pub async fn connect(options: &RuntimeOptions) -> Result<Arc<dyn Runtime>> {
    cni::validate(&options.network)?;
    let mut tried = Vec::new();
    for (kind, endpoint) in candidates(options) {
        let cause = match tokio::time::timeout(CONNECT_DEADLINE, connect_to(options, kind, &endpoint)).await {
            Ok(Ok(runtime)) => return Ok(runtime),
            Ok(Err(Error::Unavailable(cause))) => cause,
            Ok(Err(error)) => return Err(error),
            Err(_) => format!("no answer in {} s", CONNECT_DEADLINE.as_secs()),
        };
        tried.push(format!("{} at {endpoint} ({cause})", if kind == RuntimeKind::Docker { "Docker" } else { "CRI" }));
    }
    Err(Error::Unavailable(format!(
        "no container runtime answers: tried {}; start Docker or containerd, check that this user may open its \
         socket, or name another with --docker-endpoint or --container-runtime-endpoint",
        tried.join(", ")
    )))
}

async fn connect_to(options: &RuntimeOptions, kind: RuntimeKind, endpoint: &str) -> Result<Arc<dyn Runtime>> {
    let runtime: Arc<dyn Runtime> = match kind {
        RuntimeKind::Docker => Arc::new(Docker::connect(endpoint, options).await?),
        RuntimeKind::Cri => Arc::new(Cri::connect(endpoint, options).await?),
    };
    let actual = runtime.info().cgroup_driver;
    if options.cgroup_driver.is_some_and(|requested| requested != actual) {
        let cause = format!("{} at {endpoint} uses the {} cgroup driver", runtime.info().name, actual.name());
        return Err(Error::Failed(format!("{cause}, and --cgroup-driver says otherwise; leave the flag out")));
    }
    Ok(runtime)
}

/// The process behind the first socket that [`connect`] would find listening. `None` if there is none, or
/// it is reached over TCP or hidden in another PID namespace. It starts no thread and never blocks.
pub fn daemon_pid(options: &RuntimeOptions) -> Option<u32> {
    for (_, endpoint) in candidates(options) {
        if let Some(pid) = listener_pid(socket_path(&endpoint)?) {
            return Some(pid).filter(|&pid| pid != 0);
        }
    }
    None
}

/// Call this first in `main`, and exit with the code if there is one: this process was then run to start containers.
/// A program that never calls it starts its containers itself.
pub fn run_if_starter() -> Option<ExitCode> {
    async fn connect(kind: RuntimeKind, endpoint: &str) -> Result<Box<dyn StartContainer>> {
        match kind {
            RuntimeKind::Docker => Ok(Box::new(docker::connect(endpoint).await?.0)),
            RuntimeKind::Cri => Ok(Box::new(cri::Connection::new(endpoint)?)),
        }
    }
    starter::run_if_starter(connect)
}

/// A flag that names one runtime's endpoint also chooses that runtime: pods must not land on another by accident.
fn candidates(options: &RuntimeOptions) -> Vec<(RuntimeKind, String)> {
    let chosen = options.runtime.or(match (&options.docker_endpoint, &options.container_runtime_endpoint) {
        (Some(_), None) => Some(RuntimeKind::Docker),
        (None, Some(_)) => Some(RuntimeKind::Cri),
        _ => None,
    });
    let docker_host = || env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
    let docker = options.docker_endpoint.clone().or_else(docker_host).unwrap_or(DOCKER_ENDPOINT.to_owned());
    let mut all = vec![(RuntimeKind::Docker, docker)];
    match &options.container_runtime_endpoint {
        Some(endpoint) => all.push((RuntimeKind::Cri, endpoint.clone())),
        None => all.extend(CRI_ENDPOINTS.map(|endpoint| (RuntimeKind::Cri, endpoint.to_owned()))),
    }
    all.retain(|(kind, _)| chosen.is_none_or(|chosen| chosen == *kind));
    all
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;
    use std::path::Path;

    use super::*;

    fn in_directory(dir: &Path) -> RuntimeOptions {
        RuntimeOptions {
            docker_endpoint: Some(format!("unix://{}/docker.sock", dir.display())),
            container_runtime_endpoint: Some(format!("{}/cri.sock", dir.display())),
            ..RuntimeOptions::default()
        }
    }

    #[test]
    fn the_daemon_is_the_first_that_listens() {
        let dir = tempfile::tempdir().unwrap();
        let options = in_directory(dir.path());
        assert_eq!(daemon_pid(&options), None);
        let _cri = UnixListener::bind(dir.path().join("cri.sock")).unwrap();
        assert_eq!(daemon_pid(&options), Some(std::process::id()));
        assert_eq!(daemon_pid(&RuntimeOptions { runtime: Some(RuntimeKind::Docker), ..options }), None);
    }

    #[tokio::test]
    async fn if_no_runtime_responds_the_error_names_each_endpoint_and_the_flags() {
        let dir = tempfile::tempdir().unwrap();
        drop(UnixListener::bind(dir.path().join("docker.sock")).unwrap());
        let message = connect(&in_directory(dir.path())).await.err().unwrap().to_string();
        for part in ["docker.sock (Connection refused", "cri.sock (No such file", "--docker-endpoint"] {
            assert!(message.contains(part), "{message}");
        }
    }
}
