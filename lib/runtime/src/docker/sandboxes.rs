//! A sandbox on Docker is a container whose namespaces the pod's others join.

use std::path::{Path, PathBuf};

use bollard::models::ContainerInspectResponse;
use bollard::query_parameters::{CreateContainerOptions, StopContainerOptions};
use futures::future::try_join_all;

use super::client::{self, NOT_FOUND, convert, found};
use super::containers::{stored_labels, timestamp};
use super::labels::{self, Stored};
use super::{Docker, create};
use crate::network::config::Network;
use crate::network::{attachment, ports};
use crate::{ContainerId, Error, Labels, Result, SandboxId, SandboxSpec, SandboxStatus};

impl Docker {
    pub(super) async fn make_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        if ports::claim(spec).is_some() {
            let live = self.summaries(&Labels::new(), false).await?;
            ports::check(spec, live.iter().filter_map(|other| other.labels.as_ref()?.get(ports::CLAIM_KEY)))?;
        }
        let network = match &self.cni {
            Some(cni) if !spec.host_network => Some(cni.network().await?),
            _ => None,
        };
        create::write_resolv_conf(spec)?;
        let name = create::name(spec, "POD", spec.attempt);
        let options = CreateContainerOptions { name: Some(name), ..Default::default() };
        let create = || self.api.create_container(Some(options.clone()), self.sandbox_body(spec));
        let created = match create().await {
            Err(error) if client::status(&error) == Some(NOT_FOUND) => {
                self.provide_sandbox_image().await?;
                create().await
            }
            answer => answer,
        };
        let id = SandboxId(created.map_err(convert)?.id);

        let outcome = self.start_sandbox(&id, spec, network).await;
        if let Err(Error::Failed(_)) = outcome {
            // A plugin that could not add the pod often cannot delete it either, and the container must go anyway.
            let detached = attachment::detach(&spec.state_dir, &id.0, None).await;
            self.attached.lock().remove(&id);
            if let Err(error) = detached.and(self.delete(&id.0).await) {
                tracing::warn!(pod = %spec.pod, %error, "cannot clean up after a failed sandbox");
            }
        }
        outcome
    }

    async fn start_sandbox(
        &self,
        id: &SandboxId,
        spec: &SandboxSpec,
        network: Option<Network>,
    ) -> Result<SandboxStatus> {
        self.api.start_container(&id.0, None).await.map_err(convert)?;
        let details = client::inspect(&self.api, &id.0).await?.unwrap_or_default();
        let Some(pid) = live_pid(&details) else {
            let image = self.sandbox_image();
            return Err(Error::Failed(format!(
                "the sandbox exited at once; its image, {image}, must run until stopped"
            )));
        };
        if let Some((cni, network)) = self.cni.as_ref().zip(network) {
            cni.attach(network, spec, &id.0, pid).await?;
        }
        self.sandbox_status(id, &details)
    }

    pub(super) async fn inspect_sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>> {
        match client::inspect(&self.api, &id.0).await? {
            Some(details) => self.sandbox_status(id, &details).map(Some),
            None => self.detach(id, None).await.map(|()| None),
        }
    }

    fn sandbox_status(&self, id: &SandboxId, details: &ContainerInspectResponse) -> Result<SandboxStatus> {
        let stored = stored_labels(details);
        let addresses = match cni_state(&stored) {
            Some(dir) => {
                self.attached.lock().insert(id.clone(), dir.to_owned());
                attachment::addresses(dir, &id.0)?
            }
            None => {
                let networks = details.network_settings.iter().flat_map(|settings| &settings.networks).flatten();
                let addresses = networks.flat_map(|(_, network)| [&network.ip_address, &network.global_ipv6_address]);
                Some(addresses.filter_map(|address| address.as_ref()?.parse().ok()).collect())
            }
        };
        let addresses = addresses.filter(|_| live_pid(details).is_some());
        Ok(SandboxStatus {
            id: id.clone(),
            labels: labels::callers(&stored),
            created: timestamp(&details.created).unwrap_or_default(),
            ready: addresses.is_some(),
            ips: addresses.unwrap_or_default(),
        })
    }

    pub(super) async fn halt_sandbox(&self, id: &SandboxId) -> Result<()> {
        let (details, members) = tokio::try_join!(client::inspect(&self.api, &id.0), self.members(id, false))?;
        try_join_all(members.iter().map(|member| self.halt(&member.0, 0))).await?;
        self.detach(id, details.as_ref()).await?;
        if details.as_ref().and_then(live_pid).is_some() {
            self.halt(&id.0, 0).await?;
        }
        Ok(())
    }

    pub(super) async fn delete_sandbox(&self, id: &SandboxId) -> Result<()> {
        let (details, members) = tokio::try_join!(client::inspect(&self.api, &id.0), self.members(id, true))?;
        try_join_all(members.iter().map(|member| self.delete_container(member))).await?;
        self.detach(id, details.as_ref()).await?;
        self.delete(&id.0).await
    }

    /// Stops a container, and returns once Docker has released what it held.
    pub(super) async fn halt(&self, id: &str, grace_seconds: i32) -> Result<Option<ContainerInspectResponse>> {
        let options = StopContainerOptions { t: Some(grace_seconds), signal: None };
        found(self.api.stop_container(id, Some(options)).await)?;
        // Docker answers before it frees ports and updates its listing, but holds the container's lock until then.
        client::inspect(&self.api, id).await
    }

    async fn members(&self, id: &SandboxId, stopped_too: bool) -> Result<Vec<ContainerId>> {
        let selector = Labels::from([(labels::SANDBOX_ID.to_owned(), id.0.clone())]);
        Ok(self.summaries(&selector, stopped_too).await?.into_iter().filter_map(|c| c.id.map(ContainerId)).collect())
    }

    /// `details` is `None` if someone else removed the sandbox, which leaves its address and ports allocated.
    async fn detach(&self, id: &SandboxId, details: Option<&ContainerInspectResponse>) -> Result<()> {
        let dir: Option<PathBuf> = match details {
            Some(details) => cni_state(&stored_labels(details)).map(Path::to_owned),
            None => self.attached.lock().get(id).cloned(),
        };
        if let Some(dir) = dir {
            attachment::detach(&dir, &id.0, details.and_then(live_pid)).await?;
            self.attached.lock().remove(id);
        }
        Ok(())
    }
}

/// Whether a running sandbox has its network.
pub(super) fn is_connected(id: &str, stored: &Stored) -> bool {
    cni_state(stored).is_none_or(|dir| attachment::addresses(dir, id).is_ok_and(|addresses| addresses.is_some()))
}

fn cni_state(stored: &Stored) -> Option<&Path> {
    Some(labels::get(stored, labels::CNI_STATE)).filter(|dir| !dir.is_empty()).map(Path::new)
}

pub(super) fn live_pid(details: &ContainerInspectResponse) -> Option<i64> {
    details.state.as_ref().filter(|state| state.running == Some(true))?.pid
}
