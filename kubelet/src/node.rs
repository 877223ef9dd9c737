//! This node's identity, and where it keeps its files.

use std::fs::{self, DirBuilder};
use std::io;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use mesolet_config::NodeOptions;
use mesolet_daemon::{atomic_file, ignore_not_found};
use mesolet_pod::PodUid;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The version of Kubernetes whose kubelet this one follows, and mesolet's own.
pub(crate) const KUBELET_VERSION: &str = concat!("v1.34.0+mesolet.", env!("CARGO_PKG_VERSION"));
const NODE_FILE: &str = "node.json";

/// The identity and directories of the node that this kubelet serves.
#[derive(Clone, Debug)]
pub struct LocalNode {
    pub name: String,
    pub ip: IpAddr,
    /// The value of the label `io.mesolet.framework` on the node's containers. Empty unless the caller sets it.
    pub framework: String,
    /// Identifies a series of kubelet processes that share their pods. A kubelet adopts the containers of its own
    /// incarnation, and removes those of any other. The executor sets it to its executor ID.
    pub incarnation: String,
    key: String,
    pub(crate) options: NodeOptions,
}

#[derive(Serialize, Deserialize)]
struct NodeFile {
    version: u32,
    key: String,
}

impl LocalNode {
    /// Creates the node's directory if it is missing. The caller locks it before it starts a kubelet or calls
    /// [`crate::sweep`].
    pub fn open(options: &NodeOptions) -> io::Result<Self> {
        let mut options = options.clone();
        let root = &options.root_dir;
        let with_path =
            |error: io::Error| io::Error::new(error.kind(), format!("node directory {}: {error}", root.display()));
        DirBuilder::new().recursive(true).mode(0o750).create(Self::pods_dir_in(root)).map_err(with_path)?;
        let root = root.canonicalize().map_err(with_path)?;
        let host = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let key = stored_key(&root, &host).map_err(with_path)?;
        options.root_dir = root;
        options.pod_logs_dir = std::path::absolute(&options.pod_logs_dir)?;
        options.container_logs_dir = std::path::absolute(&options.container_logs_dir)?;
        Ok(Self {
            name: options.hostname_override.as_ref().unwrap_or(&host).trim().to_lowercase(),
            ip: options.node_ip.or_else(default_route_address).unwrap_or(Ipv4Addr::LOCALHOST.into()),
            framework: String::new(),
            incarnation: "standalone".to_owned(),
            key,
            options,
        })
    }

    /// Distinguishes this node's containers and cgroups from those of other nodes on the machine.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn root_dir(&self) -> &Path {
        &self.options.root_dir
    }

    /// Where `mesolet_network` records its changes to the machine.
    pub fn network_dir(root: &Path) -> PathBuf {
        root.join("network")
    }

    /// The directory in which the kubelet's caller provides PersistentVolumes that have a `csi` source. Each is a
    /// symlink, named after the volume, to the volume's directory.
    pub fn volume_links_dir(root_dir: &Path) -> PathBuf {
        root_dir.join("provided")
    }

    pub(crate) fn pods_dir(&self) -> PathBuf {
        Self::pods_dir_in(self.root_dir())
    }

    pub(crate) fn pods_dir_in(root_dir: &Path) -> PathBuf {
        root_dir.join("pods")
    }

    /// Whether a node has ever been opened in the directory.
    pub fn exists_in(root_dir: &Path) -> bool {
        root_dir.join(NODE_FILE).exists()
    }

    /// The pod's directory is created before its containers, and removed after them.
    pub fn pod_dir(&self, uid: &PodUid) -> PathBuf {
        self.pods_dir().join(uid.as_str())
    }

    /// The file that one run of a container sees at its `terminationMessagePath`.
    pub(crate) fn termination_log(&self, uid: &PodUid, container: &str, attempt: u32) -> PathBuf {
        self.pod_dir(uid).join("containers").join(container).join(attempt.to_string())
    }
}

/// The key is derived from the host's name and the directory, so that a wiped directory finds its containers again. It
/// is also stored, so that renaming the host does not change it.
fn stored_key(root: &Path, host: &str) -> io::Result<String> {
    let path = root.join(NODE_FILE);
    // A crash of the machine can leave the file empty or truncated. It is then written again.
    let is_json = |bytes: &Vec<u8>| serde_json::from_slice::<serde::de::IgnoredAny>(bytes).is_ok();
    let Some(bytes) = ignore_not_found(fs::read(&path))?.filter(is_json) else {
        let digest = Sha256::new().chain_update(host).chain_update(root.as_os_str().as_bytes()).finalize();
        let stored = NodeFile { version: 1, key: hex::encode(&digest[..6]) };
        atomic_file::write_unsynced(&path, &serde_json::to_vec(&stored)?, 0o600)?;
        return Ok(stored.key);
    };
    match serde_json::from_slice(&bytes) {
        Ok(NodeFile { version: 1, key }) if hex::decode(&key).is_ok_and(|key| key.len() == 6) => Ok(key),
        Ok(NodeFile { version: version @ 2.., .. }) => {
            Err(io::Error::other(format!("node.json has version {version}, which needs a newer mesolet")))
        }
        _ => Err(io::Error::other("node.json is damaged; remove it to have it made again")),
    }
}

/// Connecting a UDP socket only asks the kernel for a route: nothing is sent.
fn default_route_address() -> Option<IpAddr> {
    [("0.0.0.0:0", "192.0.2.1:9"), ("[::]:0", "[2001:db8::1]:9")].into_iter().find_map(|(local, anywhere)| {
        let socket = UdpSocket::bind(local).ok()?;
        socket.connect(anywhere).ok()?;
        Some(socket.local_addr().ok()?.ip())
    })
}

#[cfg(test)]
impl LocalNode {
    /// A node with all of its files in `dir`.
    pub(crate) fn in_dir(dir: &Path) -> Self {
        let options = NodeOptions {
            root_dir: dir.join("root"),
            pod_logs_dir: dir.join("log/pods"),
            container_logs_dir: dir.join("log/containers"),
            hostname_override: Some("node1".to_owned()),
            node_ip: Some([10, 200, 0, 1].into()),
            cgroup_root: "/".to_owned(),
            oom_score_adj: 0,
        };
        Self::open(&options).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_directory_has_its_own_key() {
        let (one, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        assert_ne!(LocalNode::in_dir(one.path()).key, LocalNode::in_dir(other.path()).key);
    }

    #[test]
    fn the_key_survives_a_wiped_directory_and_a_truncated_file() {
        let dir = tempfile::tempdir().unwrap();
        let key = LocalNode::in_dir(dir.path()).key;
        mesolet_daemon::tree::remove(&dir.path().join("root")).unwrap();
        assert_eq!(LocalNode::in_dir(dir.path()).key, key);
        fs::write(dir.path().join("root/node.json"), r#"{"version":1,"k"#).unwrap();
        assert_eq!(LocalNode::in_dir(dir.path()).key, key);
    }

    #[test]
    fn the_key_survives_a_renamed_host() {
        let dir = tempfile::tempdir().unwrap();
        let key = LocalNode::in_dir(dir.path()).key;
        assert_eq!(stored_key(&dir.path().join("root"), "renamed").unwrap(), key);
    }

    #[test]
    fn version_1_of_the_node_file_opens_and_a_later_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("node.json"), r#"{"version":1,"key":"0123456789ab"}"#).unwrap();
        assert_eq!(stored_key(dir.path(), "host").unwrap(), "0123456789ab");
        fs::write(dir.path().join("node.json"), r#"{"version":2,"key":""}"#).unwrap();
        assert!(stored_key(dir.path(), "host").unwrap_err().to_string().contains("newer mesolet"));
    }

    #[test]
    fn the_released_node_file_keeps_its_key() {
        let (dir, stored) =
            (tempfile::tempdir().unwrap(), include_str!("../../integration/fixtures/df55a1e/node/node.json"));
        fs::write(dir.path().join(NODE_FILE), stored).unwrap();
        let key = stored_key(dir.path(), "another-host").unwrap();
        assert_eq!(stored, format!(r#"{{"version":1,"key":"{key}"}}"#));
    }
}
