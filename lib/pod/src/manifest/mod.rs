//! Reads manifests as kubectl does, with errors that give the file, line and field.
//!
//! | module | job |
//! |---|---|
//! | `disk` | Reads files, directories and standard input. |
//! | `yaml`, `tree` | Parses UTF-8 or UTF-16 into a tree with line numbers. |
//! | `decode`, `kinds` | Decodes a tree into Kubernetes types. |
//! | `file` | Validates the objects of one file. |
//! | `references` | Gives each pod its ConfigMaps and Secrets. |
//! | `runtime_class` | Applies each pod's RuntimeClass to it. |
//! | `diagnostic` | Errors with their file and line. |

mod decode;
mod diagnostic;
mod disk;
mod file;
mod kinds;
mod references;
mod runtime_class;
#[cfg(test)]
mod tests;
mod tree;
mod yaml;

use std::collections::BTreeMap;
use std::path::Path;

use k8s_openapi::api::core::v1::Pod;

pub use self::diagnostic::{Diagnostic, Errors, Origin};
pub use self::disk::{list_directory, read_bounded};
pub use self::file::File;
pub use self::references::combine;
use crate::{PodBundle, PodExt, PodUid, ReferencedObjects};

/// The size of one file, both as it is and with its aliases expanded.
pub const MAX_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 100;
const MAX_VALUES: usize = 1_000_000;
const MAX_OBJECTS: usize = 10_000;
/// The total of all the lists in one workload. The three bytes `{},` can be a container, which takes kilobytes once
/// decoded.
const MAX_ITEMS: usize = 20_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Manifests {
    pub workloads: Vec<Workload>,
    /// Warnings that are not about any one pod.
    pub warnings: Vec<Diagnostic>,
}

/// A Pod, or the pod template of a Job, a Deployment or the like.
#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub kind: String,
    pub origin: Origin,
    /// Defaulted and valid, with the workload's name and no UID.
    pub pod: Pod,
    pub referenced_objects: ReferencedObjects,
    /// What the user should know, though nothing is wrong.
    pub notes: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
    /// Why mesolet cannot run the pod. Empty if it can.
    pub refusals: Vec<Diagnostic>,
}

impl Workload {
    pub fn into_bundle(self, uid: PodUid) -> PodBundle {
        PodBundle::new(uid, self.pod, self.referenced_objects)
    }
}

/// Reads files, directories and, for `-`, standard input. One invalid pod fails them all.
pub fn read(paths: &[impl AsRef<Path>]) -> Result<Manifests, Errors> {
    let (manifests, errors) = read_partial(paths);
    errors.map_or(Ok(manifests), Err)
}

/// Like [`read`], but also returns the contents of the valid files.
pub fn read_partial(paths: &[impl AsRef<Path>]) -> (Manifests, Option<Errors>) {
    let (mut files, mut errors) = (Vec::new(), Vec::new());
    for result in paths.iter().flat_map(|path| disk::files(path.as_ref())) {
        match result {
            Ok(file) => files.push(file),
            Err(more) => errors.extend(more.0),
        }
    }
    (refuse_duplicate_names(combine(&files)), (!errors.is_empty()).then_some(Errors(errors)))
}

/// Reads one manifest. `name` is for messages.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Manifests, Errors> {
    Ok(refuse_duplicate_names(combine([&File::parse(name, bytes)?])))
}

fn refuse_duplicate_names(mut manifests: Manifests) -> Manifests {
    let mut first_origins: BTreeMap<_, Origin> = BTreeMap::new();
    for workload in &mut manifests.workloads {
        let name = workload.pod.full_name();
        if let Some(first) = first_origins.get(&name) {
            let cause = format!("the pod at {first} is also named {name}; rename one of them");
            workload.refusals.push(Diagnostic::new(workload.origin.clone(), cause));
        } else {
            first_origins.insert(name, workload.origin.clone());
        }
    }
    manifests
}
