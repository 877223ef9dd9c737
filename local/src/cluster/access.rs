//! Closes the cluster to all but root, its owner and its own parts.
//!
//! The master, the agents and the scheduler recognise a client by the user who owns its socket. The owner's sockets are
//! in this machine's network namespace, so each host gets a file that leads there. An agent shares its address with its
//! pods, so it joins the master with a secret instead.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use uuid::Uuid;

use super::host::Host;
use super::plan::{CONTROL, Plan};
use super::{LocalCluster, pki};
use crate::Error;

const USERS: &str = "MESOLET_LISTEN_USERS";

/// The user who ran `sudo`, or else root.
pub(super) fn owner() -> u32 {
    std::env::var("SUDO_UID").ok().and_then(|user| user.parse().ok()).unwrap_or(0)
}

impl LocalCluster {
    fn join_secret_file(&self) -> PathBuf {
        self.dir.join("pki/join-secret")
    }

    /// Pods' volumes, logs and images are below these folders. `pki` must exist.
    pub(super) fn close_files(&self) -> Result<(), Error> {
        for folder in ["hosts", "images", "etcd"].map(|name| self.dir.join(name)) {
            let closed =
                fs::create_dir_all(&folder).and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o700)));
            closed.map_err(Error::at(&folder))?;
        }
        let secret = self.join_secret_file();
        if secret.exists() { Ok(()) } else { pki::write_secret(&secret, &Uuid::new_v4().simple().to_string()) }
    }

    /// Whether its parts were started by an earlier mesolet, whose ports answered everyone.
    pub(super) fn is_open(&self) -> Result<bool, Error> {
        Ok(self.host(CONTROL).parts()?.get("scheduler").is_some_and(|part| !part.environment.contains_key(USERS)))
    }

    /// The settings of one of mesolet's own parts. They are variables, which a `--mesos-program` passes over.
    pub(super) fn access_variables(&self, plan: &Plan, host: &Host, part: &str) -> BTreeMap<String, String> {
        let mut variables = vec![(USERS, owner().to_string())];
        if plan.master.is_none() {
            variables.push(("MESOLET_LISTEN_NETNS", host.machine_netns().display().to_string()));
        }
        if part != "scheduler" {
            variables.push(("MESOLET_JOIN_SECRET_FILE", self.join_secret_file().display().to_string()));
        }
        variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}

impl Host {
    fn machine_netns(&self) -> PathBuf {
        self.dir.join("machine-netns")
    }

    /// Mounts this machine's network namespace on a file, for this host alone, unless that is done.
    pub(super) fn mount_machine_netns(&self) -> Result<(), Error> {
        let (pid, target) = (self.live_pid()?, self.machine_netns());
        let inside = || {
            let (own, mounts) = (File::open("/proc/thread-self/ns")?, File::open(format!("/proc/{pid}/ns/mnt"))?);
            let wanted = fs::metadata("/proc/thread-self/ns/net")?;
            unshare(CloneFlags::CLONE_FS)?;
            setns(mounts, CloneFlags::CLONE_NEWNS)?;
            match fs::metadata(&target) {
                Ok(found) if (found.dev(), found.ino()) == (wanted.dev(), wanted.ino()) => return Ok(()),
                Ok(_) => {}
                Err(_) => drop(File::create(&target)?),
            }
            // The host's own /proc does not show this thread.
            nix::unistd::fchdir(own)?;
            io::Result::Ok(mount(Some("net"), &target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
        };
        // On a thread of its own, so that this one keeps its mounts.
        let mounted = std::thread::scope(|scope| scope.spawn(inside).join());
        mounted.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(Error::at(&target))
    }
}
