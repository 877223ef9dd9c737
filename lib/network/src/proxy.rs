//! Keeps the real kube-proxy running. Its rules stay while it restarts, so Services do too.

use std::convert::Infallible;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use ipnet::IpNet;
use mesolet_config::Choice;
use mesolet_daemon::{Backoff, duration};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::Options;
use crate::log::Log;
use crate::programs::{find_program, search_path};
use crate::record::Record;

/// Also its name in a sandbox, when it is fetched.
pub(crate) const PROXY_PROGRAM: &str = "kube-proxy";

const RESTART: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// A run this long was no part of a crash loop.
const STEADY: Duration = Duration::from_secs(60);
const CHECK_PERIOD: Duration = Duration::from_secs(10);
const FAILED_CHECKS: u32 = 6;

pub(crate) struct Proxy<'a> {
    pub(crate) options: &'a Options,
    pub(crate) node_name: &'a str,
    pub(crate) node_ip: IpAddr,
    pub(crate) state_dir: &'a Path,
    pub(crate) sandbox: Option<&'a Path>,
    pub(crate) kubeconfig: &'a Path,
    /// Traffic from anywhere else is masqueraded on its way to a Service.
    pub(crate) own_pods: Option<IpNet>,
}

impl Proxy<'_> {
    /// Dropping this kills kube-proxy.
    pub(crate) async fn supervise(&self) -> Infallible {
        let mut backoff = RESTART;
        let mut last_reported = String::new();
        loop {
            let began = Instant::now();
            let trouble = self.run_once().await.unwrap_or_else(|error| format!("cannot start: {error}"));
            if began.elapsed() >= STEADY {
                backoff.reset();
                last_reported.clear();
            }
            if trouble != last_reported {
                warn!("kube-proxy {trouble}; trying again");
            }
            last_reported = trouble;
            sleep(backoff.next_jittered()).await;
        }
    }

    /// Returns how it ended.
    async fn run_once(&self) -> io::Result<String> {
        let health = mesolet_daemon::http::client().timeout(CHECK_PERIOD).pool_max_idle_per_host(0).build();
        let health = health.map_err(io::Error::other)?;
        let port = self.options.proxy_healthz_port;
        let check = || health.get(format!("http://127.0.0.1:{port}/livez")).send();
        // Two would undo each other's rules.
        if check().await.is_ok() {
            let advice = "if another kube-proxy serves this machine give --run-proxy=false, else --proxy-healthz-port";
            return Err(io::Error::other(format!("something answers on its health port {port}; {advice}")));
        }
        let program = self.program()?;
        Record::update(self.state_dir, |record| record.proxy = Some(program.clone()))?;
        let mut child = self.spawn(&program)?;
        let log = Log::new(self.sandbox.unwrap_or(self.state_dir).join("kube-proxy.log"));
        info!("kube-proxy started; its log is {}", log.path.display());
        let hung = async {
            let mut failures = 0;
            while failures < FAILED_CHECKS {
                sleep(CHECK_PERIOD).await;
                failures =
                    if check().await.and_then(reqwest::Response::error_for_status).is_ok() { 0 } else { failures + 1 };
            }
        };
        tokio::select! {
            () = hung => {
                child.kill().await?;
                Ok(format!("failed {FAILED_CHECKS} health checks in a row; see {}", log.path.display()))
            }
            ended = relay(&mut child, &log) => ended,
        }
    }

    fn program(&self) -> io::Result<PathBuf> {
        let fetched = || self.sandbox.map(|sandbox| sandbox.join(PROXY_PROGRAM)).filter(|path| path.exists());
        self.options.proxy_path.clone().or_else(fetched).or_else(|| find_program(PROXY_PROGRAM)).ok_or_else(|| {
            io::Error::other(
                "it is on neither this node's PATH nor the scheduler's; give --proxy-path, or --run-proxy=false",
            )
        })
    }

    #[allow(unsafe_code)]
    fn spawn(&self, program: &Path) -> io::Result<Child> {
        let mut command = Command::new(program);
        command.arg("--kubeconfig").arg(self.kubeconfig).args(self.flags()).env_clear().env("PATH", search_path());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true);
        // SAFETY: prctl is async-signal-safe.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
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
            // In the executor's cgroup, a protected kube-proxy would only turn the OOM killer on the executor.
            ("oom-score-adj", "0".to_owned()),
            ("conntrack-max-per-core", options.conntrack_max_per_core.to_string()),
            ("conntrack-tcp-timeout-established", duration::format(options.conntrack_tcp_timeout_established)),
            ("conntrack-tcp-timeout-close-wait", duration::format(options.conntrack_tcp_timeout_close_wait)),
        ];
        let flags = flags.into_iter().chain(self.own_pods.map(|pods| ("cluster-cidr", pods.to_string())));
        flags.map(|(name, value)| format!("--{name}={value}")).chain(options.proxy_arg.iter().cloned()).collect()
    }
}

async fn relay(child: &mut Child, log: &Log) -> io::Result<String> {
    let mut output = child.stderr.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let mut chunk = vec![0; 16 << 10];
    while let length @ 1.. = output.read(&mut chunk).await? {
        // A full disk must not stall the proxy.
        _ = log.append(&chunk[..length]);
    }
    Ok(format!("ended with {}; see {}", child.wait().await?, log.path.display()))
}
