//! Restricts the cluster to root, its owner and its own parts.
//!
//! The master, the agents and the scheduler identify a client by the user who owns its socket. The owner's sockets are
//! in this machine's network namespace, so that namespace is mounted in each host. An agent shares its IP address with
//! its pods, so it authenticates to the master with a secret instead.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use mesolet_daemon::atomic_file;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use uuid::Uuid;

use super::LocalCluster;
use super::host::{ClusterHost, on_new_thread};
use super::spec::{CONTROL, ClusterSpec};
use crate::Error;

const USERS_VARIABLE: &str = "MESOLET_LISTEN_USERS";

/// The user who ran `sudo`, or else root.
pub(super) fn owner() -> u32 {
    std::env::var("SUDO_UID").ok().and_then(|user| user.parse().ok()).unwrap_or(0)
}

impl LocalCluster {
    fn join_secret_file(&self) -> PathBuf {
        self.dir.join("pki/join-secret")
    }

    /// Makes private the directories that hold pods' volumes, logs and images, and creates the join secret in `pki`,
    /// which must exist.
    pub(super) fn restrict_files(&self) -> Result<(), Error> {
        for folder in ["hosts", "images", "etcd"].map(|name| self.dir.join(name)) {
            let restricted =
                fs::create_dir_all(&folder).and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o700)));
            restricted.map_err(Error::at(&folder))?;
        }
        let secret = self.join_secret_file();
        if secret.exists() {
            return Ok(());
        }
        atomic_file::write(&secret, Uuid::new_v4().simple().to_string().as_bytes(), 0o600).map_err(Error::Write)
    }

    /// Whether the running parts were started by an earlier release, whose ports answered everyone.
    pub(super) fn predates_access_control(&self) -> Result<bool, Error> {
        let parts = self.host(CONTROL).parts()?;
        Ok(parts.get("scheduler").is_some_and(|part| !part.environment.contains_key(USERS_VARIABLE)))
    }

    /// The access settings of one of mesolet's own parts. They are environment variables, so that a `--mesos-program`
    /// can ignore them.
    pub(super) fn access_variables(
        &self,
        spec: &ClusterSpec,
        host: &ClusterHost,
        part: &str,
    ) -> BTreeMap<String, String> {
        let mut variables = vec![(USERS_VARIABLE, owner().to_string())];
        if spec.master.is_none() {
            variables.push(("MESOLET_LISTEN_NETNS", host.machine_netns().display().to_string()));
        }
        if part != "scheduler" {
            variables.push(("MESOLET_JOIN_SECRET_FILE", self.join_secret_file().display().to_string()));
        }
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

impl ClusterHost {
    fn machine_netns(&self) -> PathBuf {
        self.dir.join("machine-netns")
    }

    /// Bind-mounts this machine's network namespace on a file in the host's mount namespace, unless it is there
    /// already.
    pub(super) fn mount_machine_netns(&self) -> Result<(), Error> {
        let (pid, target) = (self.live_pid()?, self.machine_netns());
        let bind_mount = || {
            let (thread_namespaces, mounts) =
                (File::open("/proc/thread-self/ns")?, File::open(format!("/proc/{pid}/ns/mnt"))?);
            let wanted = fs::metadata("/proc/thread-self/ns/net")?;
            unshare(CloneFlags::CLONE_FS)?;
            setns(mounts, CloneFlags::CLONE_NEWNS)?;
            match fs::metadata(&target) {
                Ok(found) if (found.dev(), found.ino()) == (wanted.dev(), wanted.ino()) => return Ok(()),
                Ok(_) => {}
                Err(_) => drop(File::create(&target)?),
            }
            // The host's /proc does not list this thread, so reach the namespace through the open directory.
            nix::unistd::fchdir(thread_namespaces)?;
            io::Result::Ok(mount(Some("net"), &target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
        };
        on_new_thread(bind_mount).map_err(Error::at(&target))
    }
}
