//! Gives each pod the ConfigMaps and Secrets that it refers to, from any of the files read together.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;

use super::file::Companion;
use super::{Diagnostic, File, Manifests, Workload};
use crate::problem::quoted;
use crate::{PodExt, PodName};

/// Every pod gets copies of its own, so a small file could otherwise fill the memory.
const MAX_COPIED_BYTES: usize = 256 << 20;

/// Pods of the same name are all kept.
pub fn combine<'a>(files: impl IntoIterator<Item = &'a File>) -> Manifests {
    let files: Vec<_> = files.into_iter().collect();
    let mut warnings: Vec<_> = files.iter().flat_map(|file| file.warnings.clone()).collect();
    let config_maps = Shelf::new("ConfigMap", files.iter().flat_map(|file| &file.config_maps), &mut warnings);
    let secrets = Shelf::new("Secret", files.iter().flat_map(|file| &file.secrets), &mut warnings);
    let mut workloads: Vec<_> = files.iter().flat_map(|file| file.workloads.clone()).collect();
    let mut room = MAX_COPIED_BYTES;
    for workload in &mut workloads {
        let references = References::of(&workload.pod);
        workload.companions.config_maps = config_maps.take(references.config_maps, workload, &mut room);
        workload.companions.secrets = secrets.take(references.secrets, workload, &mut room);
    }
    Manifests { workloads, warnings }
}

struct Shelf<'a, T> {
    kind: &'static str,
    /// Each with its size.
    objects: BTreeMap<&'a PodName, (&'a Companion<T>, usize)>,
}

impl<'a, T: Clone + serde::Serialize> Shelf<'a, T> {
    fn new(kind: &'static str, all: impl Iterator<Item = &'a Companion<T>>, warnings: &mut Vec<Diagnostic>) -> Self {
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

    fn take(&self, wanted: Wanted, workload: &mut Workload, room: &mut usize) -> Vec<T> {
        let (kind, namespace) = (self.kind, workload.pod.full_name().namespace);
        let about_pod = |cause: String| Diagnostic::new(workload.origin.clone(), cause);
        let mut taken = Vec::new();
        for (name, need) in wanted {
            let shown = quoted(&name);
            match (self.objects.get(&PodName { namespace: namespace.clone(), name }), need) {
                (Some((Companion { object: Ok(object), .. }, size)), _) if size <= room => {
                    *room -= size;
                    taken.push(object.clone());
                }
                (Some((Companion { object: Ok(_), .. }, _)), _) => workload.refusals.push(about_pod(format!(
                    "the pods read together refer to more than {} MiB of ConfigMaps and Secrets",
                    MAX_COPIED_BYTES >> 20
                ))),
                (Some((invalid, _)), _) => {
                    workload.refusals.push(about_pod(format!("its {kind} {shown}, at {}, is invalid", invalid.origin)));
                }
                (None, Need::Optional) => {}
                (None, need) => {
                    let effect = if need == Need::Required { "the pod waits for it" } else { "pulls go without it" };
                    let cause = format!("no {kind} {shown} of namespace {namespace} is among the manifests; {effect}");
                    workload.warnings.push(about_pod(cause));
                }
            }
        }
        taken
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Optional,
    ForPulls,
    Required,
}

type Wanted = BTreeMap<String, Need>;

#[derive(Default)]
struct References {
    config_maps: Wanted,
    secrets: Wanted,
}

impl References {
    fn of(pod: &Pod) -> Self {
        let Self { mut config_maps, mut secrets } = Self::default();
        for reference in pod.pod_spec().image_pull_secrets.iter().flatten().filter(|it| !it.name.is_empty()) {
            secrets.insert(reference.name.clone(), Need::ForPulls);
        }
        let want = |wanted: &mut Wanted, reference: Option<(&String, Option<bool>)>| {
            let Some((name, optional)) = reference else { return };
            let need = if optional == Some(true) { Need::Optional } else { Need::Required };
            wanted.entry(name.clone()).and_modify(|known| *known = need.max(*known)).or_insert(need);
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
        Self { config_maps, secrets }
    }
}
