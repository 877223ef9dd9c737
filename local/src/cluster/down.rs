//! `mesolet local down`. Each step tolerates a cluster that has crashed, or was only half started.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::api::{AdminClient, RequestError};
use super::host::{ClusterHost, Part};
use super::spec::{CONTROL, ClusterSpec};
use super::{LocalCluster, OWN_ENTRIES, OnProgress, ProgressKind, network, programs, wait};
use crate::Error;

const PROVISIONER: &str = "k8s.mesosphere.io";

/// Why the cluster's framework stays registered with an external Mesos.
#[derive(Debug, thiserror::Error)]
enum TeardownError {
    #[error("the API server is not running; `up` and then `down` would end them")]
    NoApiServer,
    #[error("its volumes there would be destroyed; `up` and then `down --purge` would do that")]
    HasVolumes,
    #[error(transparent)]
    Request(#[from] RequestError),
    #[error(transparent)]
    Cluster(#[from] Error),
}

impl LocalCluster {
    /// Kills everything, as a power cut would. The objects, the keys, Mesos's state, loaded images and the parts' logs
    /// stay in the directory, unless it is purged.
    pub async fn down(&self, purge: bool, progress: OnProgress<'_>) -> Result<(), Error> {
        let (_lock, spec) = self.lock_existing()?;
        if spec.master.is_some() {
            let master = spec.redacted_master();
            progress(ProgressKind::Step("end"), &format!("the framework on {master}"));
            if let Err(cause) = self.tear_down_framework(&spec, purge).await {
                progress(ProgressKind::Warning, &format!("any pods on {master} are left running: {cause}"));
            }
        }
        if self.hosts(&spec).iter().any(|host| host.is_up()) {
            progress(ProgressKind::Step("stop"), &spec.hosts().join(", "));
        }
        self.remove_hosts(&spec).await?;
        if purge {
            OWN_ENTRIES.iter().try_for_each(|entry| remove(&self.dir.join(entry)))?;
            // The directory stays if the user has put other files in it.
            _ = fs::remove_dir(&self.dir);
        }
        Ok(())
    }

    /// Without a teardown, an external Mesos keeps the pods running until the failover timeout.
    async fn tear_down_framework(&self, spec: &ClusterSpec, purge: bool) -> Result<(), TeardownError> {
        let control = self.host(CONTROL);
        if !control.state("kube-apiserver").running {
            return Err(TeardownError::NoApiServer);
        }
        let api = AdminClient::new(&self.dir, spec)?;
        let volumes = api.get("/api/v1/persistentvolumes").await?;
        let is_ours = |it: &Value| it["metadata"]["annotations"]["pv.kubernetes.io/provisioned-by"] == PROVISIONER;
        if !purge && volumes["items"].as_array().is_some_and(|items| items.iter().any(is_ours)) {
            return Err(TeardownError::HasVolumes);
        }
        if let Some(part) = control.parts()?.remove("scheduler") {
            control.set_part("scheduler", Part { stopped: true, ..part }).await?;
        }
        let mut teardown = programs::command(self.binary());
        teardown.env_clear().args(["teardown", "--yes", "--master", &spec.master_address(), "--kubeconfig"]);
        programs::run(teardown.arg(self.kubeconfig()).args(spec.credential_flags()))?;
        // A scheduler refuses to start while this ConfigMap holds the ID of a framework that was torn down.
        Ok(api.delete("/api/v1/namespaces/kube-system/configmaps/mesolet").await.map(drop)?)
    }

    pub(super) async fn remove_hosts(&self, spec: &ClusterSpec) -> Result<(), Error> {
        let hosts = self.hosts(spec);
        if spec.master.is_none() {
            network::delete_uplink(spec);
        }
        // The control host goes first, so that the control plane does not react to the loss of the agents.
        for host in &hosts {
            self.remove_host(spec, host).await?;
        }
        remove_cgroup(&spec.cgroup()).await?;
        if spec.master.is_none() && !spec.offline && spec.address.is_some() {
            network::disable_masquerading(spec)?;
        }
        Ok(())
    }

    pub(super) async fn remove_host(&self, spec: &ClusterSpec, host: &ClusterHost) -> Result<(), Error> {
        host.kill().await?;
        remove_cgroup(&spec.cgroup_of(&host.name)).await?;
        remove(&host.dir.join("var"))
    }
}

fn remove(path: &Path) -> Result<(), Error> {
    mesolet_daemon::tree::remove(path).map_err(Error::at(path))
}

fn subdirectories(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir())).map(|entry| entry.path())
}

/// Removes the cgroup from the unified hierarchy of cgroup v2, or from each hierarchy of v1.
async fn remove_cgroup(cgroup: &str) -> Result<(), Error> {
    fn remove_tree(dir: &Path) -> Result<(), Error> {
        subdirectories(dir).try_for_each(|child| remove_tree(&child))?;
        match fs::remove_dir(dir) {
            Err(error) if dir.exists() => Err(Error::at(dir)(error)),
            _ => Ok(()),
        }
    }
    let top = Path::new("/sys/fs/cgroup");
    wait::until("the cgroups to empty", async || {
        let mut hierarchies = subdirectories(top).chain([top.to_owned()]);
        Ok(hierarchies.try_for_each(|hierarchy| remove_tree(&hierarchy.join(&cgroup[1..]))).into())
    })
    .await
}
