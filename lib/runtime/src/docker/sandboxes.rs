//! A sandbox on Docker is a container whose namespaces the pod's other containers join.

use std::path::Path;

use bollard::models::ContainerInspectResponse;
use bollard::query_parameters::CreateContainerOptions;
use futures::future::try_join_all;
use mesolet_network::cni::{attachment, gc};
use mesolet_network::host_ports::{self, CLAIM_KEY};

use super::client::{from_api, is_not_found};
use super::inspect::{self, running_pid, stored_labels, timestamp};
use super::labels::{self, DockerLabels};
use super::{Docker, create, mounts};
use crate::{ContainerId, Error, Labels, Result, SandboxId, SandboxSpec, SandboxStatus};

impl Docker {
    pub(super) async fn create_and_start_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        if spec.port_claim().is_some() {
            let running = self.summaries(&Labels::new(), false).await?;
            let claims = running.iter().filter_map(|other| other.labels.as_ref()?.get(CLAIM_KEY));
            host_ports::check_free(spec.host_ports(), claims)?;
        }
        let network = match &self.cni {
            Some(cni) if !spec.host_network => Some(cni.network(&self.info.cni_conf_dir).await?),
            _ => None,
        };
        mounts::write_resolv_conf(spec)?;
        let name = create::name(spec, "POD", spec.attempt);
        let options = CreateContainerOptions { name: Some(name), ..Default::default() };
        let create = || self.api.create_container(Some(options.clone()), self.sandbox_body(spec));
        let created = match create().await {
            Err(error) if is_not_found(&error) => {
                self.ensure_sandbox_image().await?;
                create().await
            }
            response => response,
        };
        let id = SandboxId(created.map_err(from_api)?.id);

        let start = async {
            self.api.start_container(&id.0, None).await.map_err(from_api)?;
            let details = inspect::container(&self.api, &id.0).await?.unwrap_or_default();
            let Some(pid) = running_pid(&details) else {
                let advice = format!("its image, {}, must run until stopped", self.sandbox_image());
                return Err(Error::Failed(format!("the sandbox exited at once; {advice}")));
            };
            if let Some(network) = network {
                let SandboxSpec { pod, uid, annotations, state_dir, .. } = spec;
                let sandbox =
                    attachment::Sandbox { id: &id.0, pid, pod, uid, ports: spec.host_ports(), annotations, state_dir };
                let _no_gc = gc::exclude(&self.info.cni_conf_dir).await;
                attachment::attach(network, &self.info.cni_bin_dirs, sandbox).await?;
            }
            self.sandbox_status(&id, &details)
        };
        let outcome = start.await;
        if let Err(Error::Failed(_)) = outcome {
            // A plugin that could not add the pod often cannot delete it either, and the container must go anyway.
            let _no_gc = gc::exclude(&self.info.cni_conf_dir).await;
            let detached = attachment::detach(&spec.state_dir, &id.0, None).await;
            self.attached.lock().remove(&id);
            if let Err(error) = detached.map_err(Error::from).and(self.remove(&id.0).await) {
                tracing::warn!(pod = %spec.pod, %error, "cannot clean up after a failed sandbox");
            }
        }
        outcome
    }

    pub(super) async fn inspect_sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>> {
        match inspect::container(&self.api, &id.0).await? {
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
        let addresses = addresses.filter(|_| running_pid(details).is_some());
        let (ready, ips) = (addresses.is_some(), addresses.unwrap_or_default());
        let created = timestamp(&details.created).unwrap_or_default();
        Ok(SandboxStatus { id: id.clone(), labels: labels::of_caller(&stored), created, ready, ips })
    }

    pub(super) async fn stop_sandbox_and_containers(&self, id: &SandboxId) -> Result<()> {
        let (details, containers) =
            tokio::try_join!(inspect::container(&self.api, &id.0), self.containers_of(id, false))?;
        try_join_all(containers.iter().map(|container| self.stop(&container.0, 0))).await?;
        self.detach(id, details.as_ref()).await?;
        if details.as_ref().and_then(running_pid).is_some() {
            self.stop(&id.0, 0).await?;
        }
        Ok(())
    }

    pub(super) async fn remove_sandbox_and_containers(&self, id: &SandboxId) -> Result<()> {
        let (details, containers) =
            tokio::try_join!(inspect::container(&self.api, &id.0), self.containers_of(id, true))?;
        try_join_all(containers.iter().map(|container| self.remove_with_relay(container))).await?;
        self.detach(id, details.as_ref()).await?;
        self.remove(&id.0).await
    }

    async fn containers_of(&self, id: &SandboxId, include_stopped: bool) -> Result<Vec<ContainerId>> {
        let selector = Labels::from([(labels::SANDBOX_ID.to_owned(), id.0.clone())]);
        let summaries = self.summaries(&selector, include_stopped).await?;
        Ok(summaries.into_iter().filter_map(|summary| summary.id.map(ContainerId)).collect())
    }

    /// `details` is `None` if another program removed the sandbox, which leaves its address and ports allocated.
    async fn detach(&self, id: &SandboxId, details: Option<&ContainerInspectResponse>) -> Result<()> {
        let dir = match details {
            Some(details) => cni_state(&stored_labels(details)).map(Path::to_owned),
            None => self.attached.lock().get(id).cloned(),
        };
        if let Some(dir) = dir {
            let _no_gc = gc::exclude(&self.info.cni_conf_dir).await;
            attachment::detach(&dir, &id.0, details.and_then(running_pid)).await?;
            self.attached.lock().remove(id);
        }
        Ok(())
    }
}

/// Whether a running sandbox's network is set up.
pub(super) fn is_connected(id: &str, stored: &DockerLabels) -> bool {
    cni_state(stored).is_none_or(|dir| attachment::addresses(dir, id).is_ok_and(|addresses| addresses.is_some()))
}

fn cni_state(stored: &DockerLabels) -> Option<&Path> {
    Some(labels::get(stored, labels::CNI_STATE)).filter(|dir| !dir.is_empty()).map(Path::new)
}
