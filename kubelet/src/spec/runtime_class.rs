//! The handler that a pod's RuntimeClass names, and the features of the pod that depend on it.

use std::fs;
use std::path::PathBuf;

use k8s_openapi::api::core::v1::VolumeMount;
use mesolet_daemon::atomic_file;
use mesolet_pod::PodExt;
use mesolet_runtime::IdRange;
use serde::{Deserialize, Serialize};

use super::SpecError;
use crate::pod_context::PodContext;
use crate::user_namespaces;
use crate::volumes::blocking;

const VERSION: u32 = 1;

/// The handler of the pod's newest sandbox. Its containers need the same, even if the RuntimeClass has gone since.
#[derive(Serialize, Deserialize)]
struct Checkpoint {
    version: u32,
    handler: String,
}

fn checkpoint_path(context: &PodContext<'_>) -> PathBuf {
    context.node.pod_dir(context.uid).join("runtime-class.json")
}

fn class<'a>(context: &PodContext<'a>) -> Option<&'a str> {
    context.pod.pod_spec().runtime_class_name.as_deref().filter(|name| !name.is_empty())
}

/// Reads the RuntimeClass afresh, for a new sandbox: a wrong handler is corrected by creating the class again.
pub(crate) async fn resolve(context: &PodContext<'_>) -> Result<String, SpecError> {
    let Some(class) = class(context) else { return Ok(String::new()) };
    let handler = context.objects.runtime_handler(context.pod, class).await?;
    let (path, stored) = (checkpoint_path(context), Checkpoint { version: VERSION, handler });
    let write = || atomic_file::write_unsynced(&path, &serde_json::to_vec(&stored)?, 0o600);
    write().map_err(|cause| SpecError::File { path: path.clone(), cause })?;
    Ok(stored.handler)
}

/// The handler of the pod's newest sandbox. Empty for the runtime's default.
pub(super) async fn handler(context: &PodContext<'_>) -> Result<String, SpecError> {
    let stored = class(context).and_then(|_| serde_json::from_slice(&fs::read(checkpoint_path(context)).ok()?).ok());
    match stored {
        Some(Checkpoint { version: VERSION, handler }) => Ok(handler),
        _ => resolve(context).await,
    }
}

/// `None` if the pod has the host's users.
pub(super) async fn user_namespace(context: &PodContext<'_>, handler: &str) -> Result<Option<IdRange>, SpecError> {
    if context.pod.pod_spec().host_users != Some(false) {
        return Ok(None);
    }
    if !context.runtime.handlers.get(handler).is_some_and(|features| features.user_namespaces) {
        let subject =
            if handler.is_empty() { "runtime".to_owned() } else { format!("RuntimeClass handler {handler:?}") };
        return Err(SpecError::NoUserNamespaces(subject));
    }
    let (node, uid) = (context.node.clone(), context.uid.clone());
    blocking(move || user_namespaces::get_or_allocate(&node, &uid)).await.map(Some).map_err(SpecError::UserNamespace)
}

pub(super) async fn is_recursive_read_only(context: &PodContext<'_>, mount: &VolumeMount) -> Result<bool, SpecError> {
    let Some(mode @ ("IfPossible" | "Enabled")) = mount.recursive_read_only.as_deref() else { return Ok(false) };
    let features = context.runtime.handlers.get(&handler(context).await?).copied().unwrap_or_default();
    if mode == "Enabled" && !features.recursive_read_only_mounts {
        return Err(SpecError::NoRecursiveReadOnly(mount.name.clone()));
    }
    Ok(features.recursive_read_only_mounts)
}
