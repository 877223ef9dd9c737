//! A bridge's name, and its directory of addresses in use.
//!
//! Nodes of one machine that have the same range share a bridge. Each holds a shared lock on that directory for as long
//! as it may add a pod, and a bridge is removed only under the exclusive lock.

use std::fs::{self, File, TryLockError};
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ipnet::IpNet;
use sha2::{Digest, Sha256};

/// Where `host-local` records the addresses in use. A reboot ends every pod and empties /run, so no address leaks.
pub(super) const LEASE_DIR: &str = "/run/cni/networks";
const PREFIX: &str = "mesolet";

/// A bridge is named for its addresses, so that two nodes on one machine get two. The kernel allows 15 bytes.
pub fn bridge_name(cidr: IpNet) -> String {
    format!("{PREFIX}{}", hex::encode(&Sha256::digest(cidr.trunc().to_string())[..3]))
}

pub fn is_bridge_name(name: &str) -> bool {
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    name.strip_prefix(PREFIX).is_some_and(|digest| digest.len() == 6 && digest.bytes().all(is_digit))
}

pub(super) fn dir(bridge: &str) -> PathBuf {
    Path::new(LEASE_DIR).join(bridge)
}

pub(super) fn any(bridge: &str) -> bool {
    names_in(&dir(bridge)).any(|name| name.parse::<IpAddr>().is_ok())
}

/// The bridges that have a directory.
pub(super) fn bridges() -> impl Iterator<Item = String> {
    names_in(Path::new(LEASE_DIR)).filter(|name| is_bridge_name(name))
}

pub(super) fn names_in(dir: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

/// Creates the bridge's directory and applies `lock` to it. `None` if another's lock is in the way.
pub(super) fn try_lock(bridge: &str, lock: fn(&File) -> Result<(), TryLockError>) -> io::Result<Option<File>> {
    let path = dir(bridge);
    fs::create_dir_all(&path)?;
    let Some(file) = mesolet_daemon::ignore_not_found(File::open(&path))? else { return Ok(None) };
    match lock(&file) {
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
        // The last holder may have removed the directory between the open and the lock.
        Ok(()) => {
            let inode = file.metadata()?.ino();
            Ok(fs::metadata(&path).is_ok_and(|at_path| at_path.ino() == inode).then_some(file))
        }
    }
}
