//! Removing what `up` made. Each step bears with a cluster that has crashed, or was only half started.

use std::fs;
use std::path::Path;

use serde_json::Value;

use super::api::Api;
use super::host::{Host, Part};
use super::plan::{CONTROL, Plan};
use super::{LocalCluster, OWN_ENTRIES, Progress, network, tools, wait};
use crate::Error;

const PROVISIONER: &str = "k8s.mesosphere.io";

impl LocalCluster {
    /// Kills everything, as a power cut would. The objects, the keys, Mesos's state, loaded images and the parts' logs
    /// stay in the directory, unless it is purged.
    pub async fn down(&self, purge: bool, progress: Progress<'_>) -> Result<(), Error> {
        let (_lock, plan) = self.lock_existing()?;
        if plan.master.is_some() {
            let master = plan.master_shown();
            progress("end", &format!("the framework on {master}"));
            if let Err(cause) = self.leave_mesos(&plan, purge).await {
                progress("warning", &format!("any pods on {master} are left running: {cause}"));
            }
        }
        if self.hosts(&plan).iter().any(|host| host.is_up()) {
            progress("stop", &plan.hosts().join(", "));
        }
        self.dismantle(&plan).await?;
        if purge {
            OWN_ENTRIES.iter().try_for_each(|entry| remove(&self.dir.join(entry)))?;
            // It stays if it holds anything of the user's.
            _ = fs::remove_dir(&self.dir);
        }
        Ok(())
    }

    /// Another Mesos would keep the pods running until the failover timeout.
    async fn leave_mesos(&self, plan: &Plan, purge: bool) -> Result<(), String> {
        let control = self.host(CONTROL);
        if !control.state("kube-apiserver").running {
            return Err("the API server is not running; `up` and then `down` would end them".to_owned());
        }
        let api = Api::new(&self.dir, plan).map_err(|error| error.to_string())?;
        let volumes = api.get("/api/v1/persistentvolumes").await?;
        let is_ours =
            |volume: &Value| volume["metadata"]["annotations"]["pv.kubernetes.io/provisioned-by"] == PROVISIONER;
        if !purge && volumes["items"].as_array().is_some_and(|items| items.iter().any(is_ours)) {
            return Err("its volumes there would be destroyed; `up` and then `down --purge` would do that".to_owned());
        }
        if let Some(part) = control.parts().map_err(|error| error.to_string())?.remove("scheduler") {
            control.set_part("scheduler", Part { stopped: true, ..part }).await.map_err(|error| error.to_string())?;
        }
        let mut teardown = tools::command(&self.binary().to_string_lossy());
        teardown.env_clear().args(["teardown", "--yes", "--master", &plan.master_address(), "--kubeconfig"]);
        tools::run(teardown.arg(self.kubeconfig()).args(plan.credentials())).map_err(|error| error.to_string())?;
        // No scheduler starts while the ID of a framework that was torn down is on record.
        api.delete("/api/v1/namespaces/kube-system/configmaps/mesolet").await
    }

    pub(super) async fn dismantle(&self, plan: &Plan) -> Result<(), Error> {
        let hosts = self.hosts(plan);
        if plan.master.is_none() {
            network::unplug(plan);
        }
        // The control plane first, so that it does not react to the agents' end.
        for host in &hosts {
            self.wipe(plan, host).await?;
        }
        remove_cgroup(&plan.cgroup()).await?;
        if plan.master.is_none() && !plan.offline && plan.address.is_some() {
            network::close_way_out(plan)?;
        }
        Ok(())
    }

    pub(super) async fn wipe(&self, plan: &Plan, host: &Host) -> Result<(), Error> {
        host.kill().await?;
        remove_cgroup(&plan.cgroup_of(&host.name)).await?;
        remove(&host.dir.join("var"))
    }
}

fn remove(path: &Path) -> Result<(), Error> {
    mesolet_daemon::tree::remove(path).map_err(Error::at(path))
}

fn subdirectories(dir: &Path) -> impl Iterator<Item = std::path::PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir())).map(|entry| entry.path())
}

/// In version 2's one hierarchy, or each of version 1's.
async fn remove_cgroup(cgroup: &str) -> Result<(), Error> {
    fn remove_tree(dir: &Path) -> Result<(), String> {
        subdirectories(dir).try_for_each(|child| remove_tree(&child))?;
        match fs::remove_dir(dir) {
            Err(error) if dir.exists() => Err(format!("{}: {error}", dir.display())),
            _ => Ok(()),
        }
    }
    let top = Path::new("/sys/fs/cgroup");
    wait::until("the cgroups to empty", async || {
        let mut hierarchies = subdirectories(top).chain([top.to_owned()]);
        Ok(hierarchies.try_for_each(|hierarchy| remove_tree(&hierarchy.join(&cgroup[1..]))))
    })
    .await
}
