//! Gives each pod the ConfigMaps and Secrets that it refers to, from any of the files read together.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;

use super::file::Referable;
use super::{Diagnostic, File, Manifests, Workload, runtime_class};
use crate::problem::quoted;
use crate::{NamespacedName, PodExt};

/// Every pod gets its own copies, so without a limit a small file could fill the memory.
const MAX_COPIED_BYTES: usize = 256 << 20;

/// Pods with the same name are all kept.
pub fn combine<'a>(files: impl IntoIterator<Item = &'a File>) -> Manifests {
    let files: Vec<_> = files.into_iter().collect();
    let mut warnings: Vec<_> = files.iter().flat_map(|file| file.warnings.clone()).collect();
    let config_maps = ObjectIndex::new("ConfigMap", files.iter().flat_map(|file| &file.config_maps), &mut warnings);
    let secrets = ObjectIndex::new("Secret", files.iter().flat_map(|file| &file.secrets), &mut warnings);
    let mut workloads: Vec<_> = files.iter().flat_map(|file| file.workloads.clone()).collect();
    runtime_class::apply(files.iter().flat_map(|file| &file.runtime_classes), &mut workloads, &mut warnings);
    let mut budget = MAX_COPIED_BYTES;
    for workload in &mut workloads {
        let (config_map_names, secret_names) = referenced_names(&workload.pod);
        workload.referenced_objects.config_maps = config_maps.copy_referenced(config_map_names, workload, &mut budget);
        workload.referenced_objects.secrets = secrets.copy_referenced(secret_names, workload, &mut budget);
    }
    Manifests { workloads, warnings }
}

struct ObjectIndex<'a, T> {
    kind: &'static str,
    /// Each with its size.
    objects: BTreeMap<&'a NamespacedName, (&'a Referable<T>, usize)>,
}

impl<'a, T: Clone + serde::Serialize> ObjectIndex<'a, T> {
    fn new(kind: &'static str, all: impl Iterator<Item = &'a Referable<T>>, warnings: &mut Vec<Diagnostic>) -> Self {
        let mut objects = BTreeMap::new();
        for each in all {
            warnings.extend(each.object.as_ref().err().into_iter().flatten().cloned());
            let size = each.object.iter().flat_map(serde_json::to_vec).map(|bytes| bytes.len()).sum();
            if let Some((earlier, _)) = objects.insert(&each.name, (each, size)) {
                let cause = format!("this {kind} {} replaces the one at {}", each.name, earlier.origin);
                warnings.push(Diagnostic::new(each.origin.clone(), cause));
            }
        }
        Self { kind, objects }
    }

    fn copy_referenced(&self, wanted: ReferencedNames, workload: &mut Workload, budget: &mut usize) -> Vec<T> {
        let (kind, namespace) = (self.kind, workload.pod.full_name().namespace);
        let about_pod = |cause: String| Diagnostic::new(workload.origin.clone(), cause);
        let mut copies = Vec::new();
        for (name, necessity) in wanted {
            let shown = quoted(&name);
            match (self.objects.get(&NamespacedName { namespace: namespace.clone(), name }), necessity) {
                (Some((Referable { object: Ok(object), .. }, size)), _) if size <= budget => {
                    *budget -= size;
                    copies.push(object.clone());
                }
                (Some((Referable { object: Ok(_), .. }, _)), _) => workload.refusals.push(about_pod(format!(
                    "the pods read together refer to more than {} MiB of ConfigMaps and Secrets",
                    MAX_COPIED_BYTES >> 20
                ))),
                (Some((invalid, _)), _) => {
                    workload.refusals.push(about_pod(format!("its {kind} {shown}, at {}, is invalid", invalid.origin)));
                }
                (None, Necessity::Optional) => {}
                (None, necessity) => {
                    let effect =
                        if necessity == Necessity::Required { "the pod waits for it" } else { "pulls go without it" };
                    let cause = format!("no {kind} {shown} of namespace {namespace} is among the manifests; {effect}");
                    workload.warnings.push(about_pod(cause));
                }
            }
        }
        copies
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Necessity {
    Optional,
    ForPulls,
    Required,
}

type ReferencedNames = BTreeMap<String, Necessity>;

/// The pod's ConfigMaps, and its Secrets.
fn referenced_names(pod: &Pod) -> (ReferencedNames, ReferencedNames) {
    let (mut config_maps, mut secrets) = (ReferencedNames::new(), ReferencedNames::new());
    for reference in pod.pod_spec().image_pull_secrets.iter().flatten().filter(|it| !it.name.is_empty()) {
        secrets.insert(reference.name.clone(), Necessity::ForPulls);
    }
    let want = |wanted: &mut ReferencedNames, reference: Option<(&String, Option<bool>)>| {
        let Some((name, optional)) = reference else { return };
        let necessity = if optional == Some(true) { Necessity::Optional } else { Necessity::Required };
        wanted.entry(name.clone()).and_modify(|known| *known = necessity.max(*known)).or_insert(necessity);
    };
    for container in pod.all_containers() {
        for source in container.env.iter().flatten().flat_map(|variable| &variable.value_from) {
            want(&mut config_maps, source.config_map_key_ref.as_ref().map(|it| (&it.name, it.optional)));
            want(&mut secrets, source.secret_key_ref.as_ref().map(|it| (&it.name, it.optional)));
        }
        for source in container.env_from.iter().flatten() {
            want(&mut config_maps, source.config_map_ref.as_ref().map(|it| (&it.name, it.optional)));
            want(&mut secrets, source.secret_ref.as_ref().map(|it| (&it.name, it.optional)));
        }
    }
    for volume in pod.pod_spec().volumes.iter().flatten() {
        want(&mut config_maps, volume.config_map.as_ref().map(|it| (&it.name, it.optional)));
        want(&mut secrets, volume.secret.as_ref().and_then(|it| Some((it.secret_name.as_ref()?, it.optional))));
        for source in volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten()) {
            want(&mut config_maps, source.config_map.as_ref().map(|it| (&it.name, it.optional)));
            want(&mut secrets, source.secret.as_ref().map(|it| (&it.name, it.optional)));
        }
    }
    (config_maps, secrets)
}
