//! Starts a sandbox on a CRI runtime, once the runtime has an image and a network for it.

use std::time::Duration;

use tokio::time::Instant;

use super::api::{ask_within, v1};
use super::state::State;
use super::{Cri, POLL, convert};
use crate::interface::DEADLINE;
use crate::network::bridge::Bridge;
use crate::network::{config, ports};
use crate::{ContainerService, Error, Labels, Result, SandboxId, SandboxSpec, SandboxStatus};

/// How long the runtime may take to notice a new CNI configuration.
const RELOAD: Duration = Duration::from_secs(15);

impl Cri {
    pub(super) async fn make_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        let state = State::read(&self.connection).await?;
        if !spec.host_network {
            self.provide_network(&state).await?;
        }
        if ports::claim(spec).is_some() {
            let all = self.connection.sandboxes(&Labels::new()).await?;
            let live = all.iter().filter(|other| other.state() == v1::PodSandboxState::SandboxReady);
            ports::check(spec, live.filter_map(|other| other.annotations.get(ports::CLAIM_KEY)))?;
        }
        self.provide_sandbox_image(&state).await?;

        let config = convert::sandbox_config(spec);
        let request = v1::RunPodSandboxRequest { config: Some(config.clone()) };
        let answer =
            ask_within(2 * DEADLINE, "run a sandbox", self.connection.runtime().run_pod_sandbox(request)).await;
        let id = match answer {
            Ok(answer) => SandboxId(answer.pod_sandbox_id),
            // If the name was taken, what has it is not this call's to remove.
            Err(Error::Failed(cause)) if !cause.contains("reserve") => {
                if let Err(error) = self.remove_remains(&config).await {
                    tracing::warn!(pod = %spec.pod, %error, "cannot clean up after a failed sandbox");
                }
                return Err(Error::Failed(self.explain(cause)));
            }
            Err(error) => return Err(error),
        };
        self.sandbox(&id).await?.ok_or_else(|| Error::Failed(format!("the sandbox {id} was removed as it started")))
    }

    /// containerd keeps a sandbox whose network it could neither set up nor take down.
    async fn remove_remains(&self, config: &v1::PodSandboxConfig) -> Result<()> {
        for sandbox in self.connection.sandboxes(&config.labels).await? {
            if sandbox.metadata == config.metadata {
                self.remove_sandbox(&SandboxId(sandbox.id)).await?;
            }
        }
        Ok(())
    }

    fn explain(&self, cause: String) -> String {
        let hint = if cause.contains("failed to find plugin") {
            "; install the CNI plugins where the runtime looks for them (containerd: cni.bin_dir)"
        } else if self.lowest_oom_score > -1000 && (cause.contains("oom_score_adj") || cause.contains("child's PID")) {
            "; this machine forbids a negative OOM score, so containerd needs restrict_oom_score_adj = true. If it has that, \
             the pod's limit on memory or processes may be too low to start anything"
        } else {
            ""
        };
        cause + hint
    }

    /// Checked beforehand, because a sandbox that fails for want of any network cannot be removed either.
    async fn provide_network(&self, state: &State) -> Result<()> {
        let mut fault = state.network_fault().map(str::to_owned);
        let has_own = !config::files(&self.info.cni_conf_dir)?.is_empty();
        let bridge = if has_own { None } else { self.range.bridge().await? };
        // The runtime may not have noticed yet that its last configuration is gone.
        if state.cni_conf_dir().is_some() && !has_own && bridge.is_none() && !Bridge::is_in(&self.info.cni_conf_dir) {
            return Err(config::missing(&self.info.cni_conf_dir));
        }
        if let Some(bridge) = &bridge {
            let text = {
                let _one_at_a_time = self.providing.lock().await;
                bridge.install(&self.info.cni_conf_dir)?
            };
            bridge.open_firewall().await;
            let mut loaded = state.has_loaded(&text);
            let deadline = Instant::now() + RELOAD;
            while (fault.is_some() || !loaded) && Instant::now() < deadline {
                tokio::time::sleep(POLL).await;
                let state = State::read(&self.connection).await?;
                (fault, loaded) = (state.network_fault().map(str::to_owned), state.has_loaded(&text));
            }
        }
        match fault {
            None => Ok(()),
            Some(_) if !has_own && bridge.is_none() => Err(config::missing(&self.info.cni_conf_dir)),
            Some(fault) => Err(Error::Failed(format!(
                "the pod network is not ready: {fault}; check the CNI configuration in {}",
                self.info.cni_conf_dir.display()
            ))),
        }
    }
}
