//! Keeps kube-proxy running. Its rules stay while it restarts, so Services keep working.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use ipnet::IpNet;
use mesolet_config::{Choice, ClusterNetworkOptions};
use mesolet_daemon::{Backoff, duration};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::changes::Changes;
use crate::programs::{PROXY_PROGRAM, find_program, kill_with_parent, search_path};
use crate::proxy_rules::ProxyStart;

const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// After a run this long, the backoff starts over.
const STABLE_RUN: Duration = Duration::from_secs(60);
const CHECK_PERIOD: Duration = Duration::from_secs(10);
const FAILURE_THRESHOLD: u32 = 6;
const MAX_LOG_BYTES: u64 = 10 << 20;
const OLD_LOGS: u32 = 2;

/// Why kube-proxy is not running. Each message follows the words "kube-proxy".
#[derive(Debug, thiserror::Error)]
enum ProxyError {
    #[error("cannot start: {0}")]
    Io(#[from] io::Error),
    #[error(
        "cannot start: something answers on its health port {0}; if another kube-proxy serves this machine give \
         --run-proxy=false, else --proxy-healthz-port"
    )]
    HealthPortTaken(u16),
    #[error(
        "cannot start: it is on neither this node's PATH nor the scheduler's; give --proxy-path, or --run-proxy=false"
    )]
    NotInstalled,
    #[error("failed {FAILURE_THRESHOLD} health checks in a row; see {log}")]
    Unhealthy { log: PathBuf },
    #[error("ended with {status}; see {log}")]
    Exited { status: ExitStatus, log: PathBuf },
}

pub(crate) struct Proxy<'a> {
    pub(crate) options: &'a ClusterNetworkOptions,
    pub(crate) node_name: &'a str,
    pub(crate) node_ip: IpAddr,
    pub(crate) state_dir: &'a Path,
    pub(crate) fetch_dir: Option<&'a Path>,
    pub(crate) kubeconfig: &'a Path,
    /// Traffic from anywhere else is masqueraded on its way to a Service.
    pub(crate) own_pods: Option<IpNet>,
}

impl Proxy<'_> {
    /// Dropping the future kills kube-proxy.
    pub(crate) async fn supervise(&self) -> Infallible {
        let mut backoff = RESTART_BACKOFF;
        let mut last_reported = String::new();
        loop {
            let began = Instant::now();
            let Err(error) = self.run_once().await;
            let failure = error.to_string();
            if began.elapsed() >= STABLE_RUN {
                backoff.reset();
                last_reported.clear();
            }
            if failure != last_reported {
                warn!("kube-proxy {failure}; trying again");
            }
            last_reported = failure;
            sleep(backoff.next_jittered()).await;
        }
    }

    /// Runs kube-proxy until it fails.
    async fn run_once(&self) -> Result<Infallible, ProxyError> {
        let health = mesolet_daemon::http::client().timeout(CHECK_PERIOD).pool_max_idle_per_host(0).build();
        let health = health.map_err(io::Error::other)?;
        let port = self.options.proxy_healthz_port;
        let check = || health.get(format!("http://127.0.0.1:{port}/livez")).send();
        // Two kube-proxies would undo each other's rules.
        if check().await.is_ok() {
            return Err(ProxyError::HealthPortTaken(port));
        }
        let program = self.find_program().ok_or(ProxyError::NotInstalled)?;
        let start = ProxyStart::observe(port).await?;
        Changes::update(self.state_dir, |changes| {
            changes.proxy = Some(program.clone());
            changes.proxy_start.get_or_insert(start).healthz_port = port;
        })?;
        let mut child = self.spawn(&program)?;
        let log = self.fetch_dir.unwrap_or(self.state_dir).join("kube-proxy.log");
        info!("kube-proxy started; its log is {}", log.display());
        let hung = async {
            let mut failures = 0;
            while failures < FAILURE_THRESHOLD {
                sleep(CHECK_PERIOD).await;
                let is_healthy = check().await.and_then(reqwest::Response::error_for_status).is_ok();
                failures = if is_healthy { 0 } else { failures + 1 };
            }
        };
        tokio::select! {
            () = hung => {
                child.kill().await?;
                Err(ProxyError::Unhealthy { log })
            }
            status = log_until_exit(&mut child, &log) => Err(ProxyError::Exited { status: status?, log }),
        }
    }

    fn find_program(&self) -> Option<PathBuf> {
        let fetched = || self.fetch_dir.map(|fetch_dir| fetch_dir.join(PROXY_PROGRAM)).filter(|path| path.exists());
        self.options.proxy_path.clone().or_else(fetched).or_else(|| find_program(PROXY_PROGRAM))
    }

    fn spawn(&self, program: &Path) -> io::Result<Child> {
        let mut command = Command::new(program);
        command.arg("--kubeconfig").arg(self.kubeconfig).args(self.flags()).env_clear().env("PATH", search_path());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
        kill_with_parent(&mut command);
        command.spawn().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", program.display())))
    }

    fn flags(&self) -> Vec<String> {
        let options = self.options;
        let flags = [
            ("hostname-override", self.node_name.to_owned()),
            ("bind-address", self.node_ip.to_string()),
            ("proxy-mode", options.proxy_mode.name().to_owned()),
            ("healthz-bind-address", format!("0.0.0.0:{}", options.proxy_healthz_port)),
            ("v", options.proxy_logv.to_string()),
            // If memory runs out, the kernel should kill kube-proxy, which is restarted, before this process.
            ("oom-score-adj", "0".to_owned()),
            ("conntrack-max-per-core", options.conntrack_max_per_core.to_string()),
            ("conntrack-tcp-timeout-established", duration::format(options.conntrack_tcp_timeout_established)),
            ("conntrack-tcp-timeout-close-wait", duration::format(options.conntrack_tcp_timeout_close_wait)),
        ];
        let flags = flags.into_iter().chain(self.own_pods.map(|pods| ("cluster-cidr", pods.to_string())));
        flags.map(|(name, value)| format!("--{name}={value}")).chain(options.proxy_arg.iter().cloned()).collect()
    }
}

async fn log_until_exit(child: &mut Child, log: &Path) -> io::Result<ExitStatus> {
    let mut output = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let mut chunk = vec![0; 16 << 10];
    while let length @ 1.. = output.read(&mut chunk).await? {
        // A full disk must not stall the proxy.
        _ = append_and_rotate(log, &chunk[..length], MAX_LOG_BYTES);
    }
    child.wait().await
}

/// Opens the file each time, which is cheap at a daemon's rate of logging, and recreates a file that was removed.
fn append_and_rotate(log: &Path, bytes: &[u8], max_bytes: u64) -> io::Result<()> {
    let mut file = File::options().append(true).create(true).open(log)?;
    file.write_all(bytes)?;
    if file.metadata()?.len() < max_bytes {
        return Ok(());
    }
    let old = |age: u32| log.with_added_extension(age.to_string());
    for age in (1..OLD_LOGS).rev() {
        _ = fs::rename(old(age), old(age + 1));
    }
    fs::rename(log, old(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_logs_are_kept() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("p.log");
        b"abcdefg".chunks(1).for_each(|byte| append_and_rotate(&log, byte, 2).unwrap());
        assert_eq!(
            ["p.log.2", "p.log.1", "p.log"].map(|name| fs::read_to_string(dir.path().join(name)).unwrap()),
            ["cd", "ef", "g"]
        );
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 3);
    }
}
