//! Finding a runtime that answers.

use std::env;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mesolet_config::Choice;
pub use mesolet_config::{RuntimeKind as Kind, RuntimeOptions as Options};

use crate::cri::Cri;
use crate::docker::Docker;
use crate::{Error, Result, Runtime, daemon};

const DOCKER_ENDPOINT: &str = "unix:///var/run/docker.sock";
const CRI_ENDPOINTS: [&str; 2] = ["unix:///run/containerd/containerd.sock", "unix:///run/crio/crio.sock"];
const CONNECT_DEADLINE: Duration = Duration::from_secs(20);

/// Connects to the first runtime that answers.
pub async fn connect(options: &Options) -> Result<Arc<dyn Runtime>> {
    let mut tried = Vec::new();
    for (kind, endpoint) in candidates(options) {
        let attempt = tokio::time::timeout(CONNECT_DEADLINE, connect_to(options, kind, &endpoint)).await;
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

async fn connect_to(options: &Options, kind: Kind, endpoint: &str) -> Result<Arc<dyn Runtime>> {
    let runtime: Arc<dyn Runtime> = match kind {
        Kind::Docker => Arc::new(Docker::connect(endpoint, options).await?),
        Kind::Cri => Arc::new(Cri::connect(endpoint, options).await?),
    };
    let actual = runtime.info().cgroup_driver;
    if options.cgroup_driver.is_some_and(|asked| asked != actual) {
        let (name, actual) = (&runtime.info().name, actual.name());
        return Err(Error::Failed(format!(
            "{name} at {endpoint} uses the {actual} cgroup driver, and --cgroup-driver says otherwise; \
                 leave the flag out"
        )));
    }
    Ok(runtime)
}

/// The process behind the first socket that [`connect`] would find listening. `None` if there is none, or
/// it is reached over TCP or hidden in another PID namespace. It starts no thread and never blocks.
pub fn daemon_pid(options: &Options) -> Option<u32> {
    for (_, endpoint) in candidates(options) {
        if let Some(pid) = daemon::listener(socket_path(&endpoint)?) {
            return Some(pid).filter(|&pid| pid != 0);
        }
    }
    None
}

/// A flag that names one runtime's endpoint also chooses that runtime: pods must not land on another by accident.
fn candidates(options: &Options) -> Vec<(Kind, String)> {
    let chosen = options.runtime.or(match (&options.docker_endpoint, &options.container_runtime_endpoint) {
        (Some(_), None) => Some(Kind::Docker),
        (None, Some(_)) => Some(Kind::Cri),
        _ => None,
    });
    let docker_host = || env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
    let docker = options.docker_endpoint.clone().or_else(docker_host).unwrap_or(DOCKER_ENDPOINT.to_owned());
    let mut all = vec![(Kind::Docker, docker)];
    match &options.container_runtime_endpoint {
        Some(endpoint) => all.push((Kind::Cri, endpoint.clone())),
        None => all.extend(CRI_ENDPOINTS.map(|endpoint| (Kind::Cri, endpoint.to_owned()))),
    }
    all.retain(|(kind, _)| chosen.is_none_or(|chosen| chosen == *kind));
    all
}

/// The path in `unix://PATH` or in a bare path.
pub(crate) fn socket_path(endpoint: &str) -> Option<&Path> {
    endpoint.strip_prefix("unix://").or(endpoint.starts_with('/').then_some(endpoint)).map(Path::new)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    fn in_directory(dir: &Path) -> Options {
        Options {
            docker_endpoint: Some(format!("unix://{}/docker.sock", dir.display())),
            container_runtime_endpoint: Some(format!("{}/cri.sock", dir.display())),
            ..Options::default()
        }
    }

    #[test]
    fn the_daemon_is_the_first_that_listens() {
        let dir = tempfile::tempdir().unwrap();
        let options = in_directory(dir.path());
        assert_eq!(daemon_pid(&options), None);
        let _cri = UnixListener::bind(dir.path().join("cri.sock")).unwrap();
        assert_eq!(daemon_pid(&options), Some(std::process::id()));
        assert_eq!(daemon_pid(&Options { runtime: Some(Kind::Docker), ..options }), None);
    }

    #[tokio::test]
    async fn when_nothing_answers_one_message_names_each_attempt_and_the_way_out() {
        let dir = tempfile::tempdir().unwrap();
        drop(UnixListener::bind(dir.path().join("docker.sock")).unwrap());
        let message = connect(&in_directory(dir.path())).await.err().unwrap().to_string();
        for part in ["docker.sock (Connection refused", "cri.sock (No such file", "--docker-endpoint"] {
            assert!(message.contains(part), "{message}");
        }
    }
}
