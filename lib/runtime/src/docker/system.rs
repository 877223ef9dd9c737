//! What Docker's system information says about its features, and about where it keeps images.

use std::path::{Path, PathBuf};

use bollard::models::{Runtime as OciRuntime, SystemInfo};
use serde_json::Value;

use crate::cri::{Connection, containerd_image_dir};
use crate::daemon::socket_path;
use crate::{HandlerFeatures, RuntimeFeatures};

const FIRST_VERSION_WITH_EVERY_CAPABILITY: u32 = 23;
const CAPABILITIES_SINCE_LINUX_5_8: &[&str] = &["PERFMON", "BPF", "CHECKPOINT_RESTORE"];
const FIRST_KERNEL_WITH_RECURSIVE_READ_ONLY: [u32; 2] = [5, 12];
const OCI_FEATURES: &str = "org.opencontainers.runtime-spec.features";
const SNAPSHOTTER: &str = "io.containerd.snapshotter.v1";
const DEFAULT_CONTAINERD_ROOT: &str = "/var/lib/containerd";

/// Docker has no user namespace for each container, and always adds the image's groups to a user without a group.
pub(super) fn features(system: &SystemInfo) -> RuntimeFeatures {
    let kernel_can = version(&system.kernel_version) >= FIRST_KERNEL_WITH_RECURSIVE_READ_ONLY;
    let mut features = RuntimeFeatures::default();
    for (name, runtime) in system.runtimes.iter().flatten() {
        let recursive_read_only_mounts = kernel_can && has_mount_option(runtime, "rro");
        let handler = HandlerFeatures { recursive_read_only_mounts, user_namespaces: false };
        if system.default_runtime.as_ref() == Some(name) {
            features.handlers.insert(String::new(), handler);
        }
        // A RuntimeClass cannot name the others, such as `io.containerd.runc.v2`.
        if !name.contains('.') {
            features.handlers.insert(name.clone(), handler);
        }
    }
    // A development build has no number.
    if (1..FIRST_VERSION_WITH_EVERY_CAPABILITY).contains(&version(&system.server_version)[0]) {
        features.unsupported_capabilities = CAPABILITIES_SINCE_LINUX_5_8;
    }
    features
}

/// The major and the minor version.
fn version(text: &Option<String>) -> [u32; 2] {
    let mut numbers = text.iter().flat_map(|text| text.split(|c: char| !c.is_ascii_digit()));
    std::array::from_fn(|_| numbers.next().and_then(|number| number.parse().ok()).unwrap_or(0))
}

fn has_mount_option(runtime: &OciRuntime, option: &str) -> bool {
    let text = runtime.status.as_ref().and_then(|status| status.get(OCI_FEATURES));
    let features: Value = text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    features["mountOptions"].as_array().is_some_and(|options| options.iter().any(|known| known == option))
}

pub(super) fn has_selinux(system: &SystemInfo) -> bool {
    system.security_options.iter().flatten().any(|option| option == "name=selinux")
}

/// With the containerd image store, the default from Docker 29 on, images are in containerd's directory.
pub(super) async fn image_dir(system: &SystemInfo, endpoint: &str) -> Option<PathBuf> {
    let own_root = system.docker_root_dir.as_ref().map(PathBuf::from);
    let uses_containerd = system.driver_status.iter().flatten().any(|entry| *entry == ["driver-type", SNAPSHOTTER]);
    if !uses_containerd || socket_path(endpoint).is_none() {
        return own_root;
    }
    let reported = async {
        let connection = Connection::new(system.containerd.as_ref()?.address.as_ref()?).ok()?;
        let found = containerd_image_dir(&connection, system.driver.as_ref()?).await;
        found.inspect_err(|error| tracing::warn!("cannot ask Docker's containerd where images are: {error}")).ok()?
    };
    // Docker before 27 does not give containerd's address. One that Docker started itself is below Docker's root.
    let managed = own_root.as_ref().map(|root| root.join("containerd/daemon"));
    let candidates = [reported.await, managed, Some(Path::new(DEFAULT_CONTAINERD_ROOT).to_owned())];
    candidates.into_iter().flatten().find(|dir| dir.is_dir()).or(own_root)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn features_of(docker: &str, kernel: &str) -> RuntimeFeatures {
        let runc = json!({"status": {OCI_FEATURES: r#"{"mountOptions": ["ro", "rro"]}"#}});
        let system = json!({
            "ServerVersion": docker, "KernelVersion": kernel, "DefaultRuntime": "runc",
            "Runtimes": {"runc": runc, "io.containerd.runc.v2": runc, "nvidia": {"path": "nvidia-container-runtime"}},
        });
        features(&serde_json::from_value(system).unwrap())
    }

    #[test]
    fn a_handler_has_recursive_read_only_mounts_if_its_program_and_the_kernel_do() {
        let recursive = |kernel| {
            let handlers = features_of("28.5.2", kernel).handlers.into_iter();
            Vec::from_iter(handlers.map(|(name, handler)| format!("{name}={}", handler.recursive_read_only_mounts)))
        };
        assert_eq!(recursive("6.1.0-9-amd64"), ["=true", "nvidia=false", "runc=true"]);
        assert_eq!(recursive("5.4.0"), ["=false", "nvidia=false", "runc=false"]);
    }

    #[test]
    fn only_an_old_docker_lacks_the_newest_capabilities() {
        let lacks = |docker| features_of(docker, "6.1").unsupported_capabilities.contains(&"BPF");
        assert_eq!(["20.10.24+dfsg1", "23.0.0", "dev"].map(lacks), [true, false, false]);
    }
}
