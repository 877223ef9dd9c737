//! Starts a sandbox on a CRI runtime, once the runtime has an image and a network for it.

use std::time::Duration;

use mesolet_config::PodNetworkMode;
use mesolet_network::cni::{self, Bridge};
use mesolet_network::host_ports::{self, CLAIM_KEY};
use tokio::time::Instant;

use super::api::{FailureKind, call_within, missing_sandbox_image, v1};
use super::daemon_status::DaemonStatus;
use super::{Cri, POLL_PERIOD, convert};
use crate::deadline::DEADLINE;
use crate::{ContainerService, Error, Labels, Result, SandboxId, SandboxSpec, SandboxStatus};

/// How long the runtime may take to notice a new CNI configuration.
const CNI_RELOAD_TIMEOUT: Duration = Duration::from_secs(15);

impl Cri {
    pub(super) async fn create_and_start_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        let status = DaemonStatus::read(&self.connection).await?;
        if !spec.host_network {
            self.ensure_network(&status).await?;
        }
        if spec.port_claim().is_some() {
            let all = self.connection.sandboxes(&Labels::new()).await?;
            let ready = all.iter().filter(|other| other.state() == v1::PodSandboxState::SandboxReady);
            host_ports::check_free(spec.host_ports(), ready.filter_map(|other| other.annotations.get(CLAIM_KEY)))?;
        }
        if let Some(name) = self.sandbox_image(&status) {
            self.ensure_sandbox_image(&name).await?;
        }
        let outcome = self.start_sandbox(spec).await;
        // containerd 2 names its sandbox image only when it fails to pull it.
        if let Err(Error::Failed(cause)) = &outcome
            && let Some(name) = missing_sandbox_image(cause).filter(|_| self.is_containerd())
        {
            self.missed_sandbox_image.send_replace(Some(name.to_owned()));
            self.ensure_sandbox_image(name).await?;
            return self.start_sandbox(spec).await;
        }
        outcome
    }

    async fn start_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        let config = convert::sandbox_config(spec);
        let request =
            v1::RunPodSandboxRequest { config: Some(config.clone()), runtime_handler: spec.runtime_handler.clone() };
        let mut client = self.connection.runtime();
        let id = match call_within(2 * DEADLINE, "run a sandbox", client.run_pod_sandbox(request)).await {
            Ok(response) => SandboxId(response.pod_sandbox_id),
            // If the name was taken, the sandbox that has it belongs to another call, and must stay.
            Err(Error::Failed(cause)) if FailureKind::of(&cause) != FailureKind::NameReserved => {
                if let Err(error) = self.remove_failed_sandbox(&config).await {
                    tracing::warn!(pod = %spec.pod, %error, "cannot clean up after a failed sandbox");
                }
                return Err(Error::Failed(self.add_advice(cause)));
            }
            Err(error) => return Err(error),
        };
        let sandbox = self.sandbox(&id).await?;
        let sandbox = sandbox.ok_or_else(|| Error::Failed(format!("the sandbox {id} was removed as it started")))?;
        if !spec.host_network
            && let Err(error) = self.check_on_bridge(&sandbox).await
        {
            self.remove_sandbox(&id).await?;
            return Err(error);
        }
        Ok(sandbox)
    }

    /// The runtime chooses the network, and another's file may have come since [`Self::ensure_network`].
    async fn check_on_bridge(&self, sandbox: &SandboxStatus) -> Result<()> {
        if self.pod_cidr.mode() != Some(PodNetworkMode::Mesolet) {
            return Ok(());
        }
        self.pod_cidr.uses_installed(&self.info.cni_conf_dir)?;
        let bridge = self.pod_cidr.bridge().await?;
        match sandbox.ips.iter().find(|ip| bridge.as_ref().is_none_or(|bridge| !bridge.contains(**ip))) {
            Some(ip) => Err(Error::Failed(format!(
                "the runtime gave the pod {ip}, which is not on mesolet's network; if it reads CNI configurations \
                 elsewhere than in {}, give --cni-conf-dir",
                self.info.cni_conf_dir.display()
            ))),
            None => Ok(()),
        }
    }

    /// Why the runtime would not put a new pod on the operator's network.
    pub(super) fn installed_network_problem(&self, status: &DaemonStatus) -> Option<String> {
        let conf_dir = &self.info.cni_conf_dir;
        let on_bridge = status.has_loaded_bridge().unwrap_or_else(|| Bridge::is_installed(conf_dir));
        let stale = || format!("the runtime still has mesolet's bridge, from {}", conf_dir.display());
        status.network_error.clone().or_else(|| on_bridge.then(stale))
    }

    /// containerd keeps a sandbox whose network it could neither set up nor take down.
    async fn remove_failed_sandbox(&self, config: &v1::PodSandboxConfig) -> Result<()> {
        for sandbox in self.connection.sandboxes(&config.labels).await? {
            if sandbox.metadata == config.metadata {
                self.remove_sandbox(&SandboxId(sandbox.id)).await?;
            }
        }
        Ok(())
    }

    fn add_advice(&self, cause: String) -> String {
        let hint = match FailureKind::of(&cause) {
            FailureKind::CniPluginMissing => {
                "; install the CNI plugins where the runtime looks for them (containerd: cni.bin_dir)"
            }
            FailureKind::InitFailed if self.lowest_oom_score > -1000 => {
                "; this machine forbids a negative OOM score, so containerd needs restrict_oom_score_adj = true. If it \
                 has that, the pod's limit on memory or processes may be too low to start anything"
            }
            _ => "",
        };
        cause + hint
    }

    /// Checked beforehand, because a sandbox that fails because there is no network cannot be removed either.
    async fn ensure_network(&self, status: &DaemonStatus) -> Result<()> {
        let conf_dir = &self.info.cni_conf_dir;
        let no_config = || Error::from(cni::Error::NoConfig(conf_dir.clone()));
        let mut error = status.network_error.clone();
        let has_config = self.pod_cidr.uses_installed(conf_dir)?;
        if self.pod_cidr.mode() == Some(PodNetworkMode::Cni) {
            error = self.installed_network_problem(status);
        }
        let bridge = if has_config { None } else { self.pod_cidr.bridge().await? };
        // The runtime may not have noticed yet that its last configuration is gone.
        if status.cni_conf_dir().is_some() && !has_config && bridge.is_none() && !Bridge::is_installed(conf_dir) {
            return Err(no_config());
        }
        if let Some(bridge) = &bridge {
            bridge.open_firewall().await;
            let guard = self.setup_lock.lock().await;
            let text = bridge.install(conf_dir)?;
            drop(guard);
            let mut loaded = status.has_loaded(&text);
            let deadline = Instant::now() + CNI_RELOAD_TIMEOUT;
            while (error.is_some() || !loaded) && Instant::now() < deadline {
                tokio::time::sleep(POLL_PERIOD).await;
                let status = DaemonStatus::read(&self.connection).await?;
                (loaded, error) = (status.has_loaded(&text), status.network_error);
            }
            error = error.or_else(|| (!loaded).then(|| "the runtime has not loaded mesolet's bridge".to_owned()));
        }
        let Some(error) = error else { return Ok(()) };
        if !has_config && bridge.is_none() {
            return Err(no_config());
        }
        let advice = format!("check the CNI configuration in {}", conf_dir.display());
        Err(Error::Failed(format!("the pod network is not ready: {error}; {advice}")))
    }
}
