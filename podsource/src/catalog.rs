//! The manifests of one source, each at its last good version, and the pods that they define.

use std::collections::{BTreeMap, BTreeSet};

use mesolet_pod::manifest::{self, Diagnostic, File, Origin, Workload};
use mesolet_pod::support::review;
use mesolet_pod::{NamespacedName, PodBundle, PodExt, Problems, stable_uid, validate};

use crate::Source;

/// Where a source's pods run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ManifestScope {
    /// The scheduler places the pods, and they keep their names.
    Cluster,
    /// The pods are this node's static pods, named `<name>-<node>`.
    Node(String),
}

/// The result of reading one manifest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ManifestRead {
    Bytes(Vec<u8>),
    Failed(String),
    BeingWritten,
}

/// A source's pods and problems at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SourceContents {
    pub pods: Vec<PodBundle>,
    /// Why a manifest or a pod is left out, or is still at an earlier version.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone)]
struct Entry {
    bytes: Vec<u8>,
    file: File,
}

#[derive(Clone)]
pub(crate) struct Catalog {
    pub(crate) source: Source,
    scope: ManifestScope,
    entries: BTreeMap<String, Entry>,
    /// The manifest that each pod comes from. That manifest keeps the name if another one uses it too.
    pub(crate) owners: BTreeMap<NamespacedName, String>,
    /// Why the latest versions of manifests were rejected.
    rejections: Vec<String>,
}

impl Catalog {
    pub(crate) fn new(source: Source, scope: ManifestScope) -> Self {
        Self { source, scope, entries: BTreeMap::new(), owners: BTreeMap::new(), rejections: Vec::new() }
    }

    pub(crate) fn manifests(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.entries.iter().map(|(name, entry)| (name.as_str(), &entry.bytes[..]))
    }

    /// The names that the manifest's pods run under.
    pub(crate) fn pods_of(&self, manifest: &str) -> Vec<String> {
        let owned = self.owners.iter().filter(|(_, owner)| *owner == manifest);
        owned.map(|(name, _)| self.running_name(name.clone()).to_string()).collect()
    }

    /// Manifests that are not in `reads` are removed.
    pub(crate) fn replace(&mut self, reads: BTreeMap<String, ManifestRead>) {
        self.entries.retain(|name, _| reads.contains_key(name));
        self.rejections.clear();
        for (name, read) in reads {
            let errors = match read {
                ManifestRead::Bytes(bytes) => self.put(&name, bytes).err().unwrap_or_default(),
                ManifestRead::Failed(cause) => vec![file_diagnostic(&name, cause)],
                ManifestRead::BeingWritten => Vec::new(),
            };
            let suffix = if self.entries.contains_key(&name) { " (its last good version stays in force)" } else { "" };
            self.rejections.extend(errors.iter().map(|error| format!("{error}{suffix}")));
        }
    }

    /// Records that the whole source cannot be read. Keeps only the manifests whose names start with `prefix`.
    pub(crate) fn mark_unreadable(&mut self, prefix: &str, location: &str, cause: &str) {
        self.entries.retain(|name, _| name.starts_with(prefix));
        let suffix = if self.entries.is_empty() { "" } else { " (its last good pods stay)" };
        self.rejections = vec![format!("{}{suffix}", file_diagnostic(location, cause))];
    }

    /// Changes nothing if the manifest is broken, or would make a running pod one that cannot run.
    pub(crate) fn put(&mut self, name: &str, bytes: Vec<u8>) -> Result<(), Vec<Diagnostic>> {
        if self.entries.get(name).is_some_and(|entry| entry.bytes == bytes) {
            return Ok(());
        }
        let file = File::parse(name, &bytes).map_err(|errors| errors.0)?;
        if file.is_blank() {
            let cause = "has no objects; to have no pods, remove it or make it an empty List";
            return Err(vec![file_diagnostic(name, cause)]);
        }
        if !self.owners.is_empty() {
            let others = self.entries.iter().filter(|(other, _)| *other != name).map(|(_, entry)| &entry.file);
            let workloads = manifest::combine(others.chain([&file])).workloads.into_iter();
            let running = workloads.filter(|workload| self.owns_name(workload));
            let refusals: Vec<_> = running.flat_map(|workload| workload.refusals).collect();
            if !refusals.is_empty() {
                return Err(refusals);
            }
        }
        self.entries.insert(name.to_owned(), Entry { bytes, file });
        Ok(())
    }

    pub(crate) fn remove(&mut self, name: &str) -> bool {
        self.entries.remove(name).is_some()
    }

    fn owns_name(&self, workload: &Workload) -> bool {
        self.owners.get(&workload.pod.full_name()) == Some(&workload.origin.file)
    }

    fn ignores_placement(&self, workload: &Workload) -> bool {
        let (ManifestScope::Node(node), spec) = (&self.scope, workload.pod.pod_spec()) else { return false };
        spec.node_name.as_ref().is_some_and(|name| name != node)
            || spec.topology_spread_constraints.as_ref().is_some_and(|constraints| !constraints.is_empty())
            || spec.affinity.as_ref().is_some_and(|it| it.pod_affinity.is_some() || it.pod_anti_affinity.is_some())
    }

    /// The pods that the manifests define, and their problems. Also updates which manifest owns each pod's name.
    pub(crate) fn contents(&mut self) -> SourceContents {
        let mut manifests = manifest::combine(self.entries.values().map(|entry| &entry.file));
        manifests.workloads.sort_by_cached_key(|workload| !self.owns_name(workload));
        let (mut pods, mut errors, mut warnings) = (Vec::new(), Vec::new(), manifests.warnings);
        let mut refused = Vec::new();
        let mut named: BTreeMap<NamespacedName, Origin> = BTreeMap::new();
        for mut workload in manifests.workloads {
            let (name, origin) = (workload.pod.full_name(), workload.origin.clone());
            warnings.extend(workload.notes.drain(..).chain(workload.warnings.drain(..)));
            if self.ignores_placement(&workload) {
                let cause = "nodeName and rules about other pods are ignored: a static pod runs where it is given";
                warnings.push(Diagnostic::new(origin.clone(), cause));
            }
            if !workload.refusals.is_empty() {
                errors.append(&mut workload.refusals);
                refused.push(workload);
            } else if let Some(owner) = named.get(&name) {
                let cause = format!("pod {name} also comes from {owner}; that one runs, so rename or remove this one");
                errors.push(Diagnostic::new(origin, cause));
            } else {
                match self.bundle(workload) {
                    Ok(bundle) => {
                        pods.push(bundle);
                        named.insert(name, origin);
                    }
                    Err(problems) => {
                        let cause = format!("is invalid with the node's name added: {problems}");
                        errors.push(Diagnostic::new(origin, cause));
                    }
                }
            }
        }
        if self.scope != ManifestScope::Cluster {
            // Pass on the pods with unsupported fields too. The kubelet refuses them and reports them as failed, which
            // is where their authors will look.
            refused.retain(|it| !named.contains_key(&it.pod.full_name()) && !review(&it.pod).refusals.is_empty());
            pods.extend(refused.into_iter().filter_map(|workload| self.bundle(workload).ok()));
        }
        self.owners = named.into_iter().map(|(name, origin)| (name, origin.file)).collect();
        pods.sort_by_cached_key(|bundle| bundle.pod().full_name());
        let errors = self.rejections.iter().cloned().chain(errors.iter().map(ToString::to_string)).collect();
        let warnings: BTreeSet<_> = warnings.iter().map(ToString::to_string).collect();
        SourceContents { pods, errors, warnings: warnings.into_iter().collect() }
    }

    /// The name that a pod of a manifest runs under.
    fn running_name(&self, pod: NamespacedName) -> NamespacedName {
        let ManifestScope::Node(node) = &self.scope else { return pod };
        NamespacedName { name: format!("{}-{node}", pod.name), ..pod }
    }

    fn bundle(&self, mut workload: Workload) -> Result<PodBundle, Problems> {
        let pod = &mut workload.pod;
        if let ManifestScope::Node(node) = &self.scope {
            pod.metadata.name = Some(self.running_name(pod.full_name()).name);
            pod.spec.get_or_insert_default().node_name = Some(node.clone());
            let annotations = pod.metadata.annotations.get_or_insert_default();
            annotations.insert("kubernetes.io/config.source".to_owned(), self.source.to_string());
            validate(pod)?;
        }
        let uid = stable_uid(pod, self.source.name());
        Ok(workload.into_bundle(uid))
    }
}

fn file_diagnostic(name: &str, cause: impl Into<String>) -> Diagnostic {
    Diagnostic::new(Origin { file: name.to_owned(), line: None }, cause)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn pod(name: &str, image: &str) -> String {
        format!(
            "apiVersion: v1\nkind: Pod\nmetadata: {{name: {name}}}\nspec:\n  containers: [{{name: c, image: {image}}}]\n"
        )
    }

    /// Each pod as `name=image`.
    pub(crate) fn summary(pods: &[PodBundle]) -> String {
        let describe = |it: &PodBundle| {
            format!("{}={}", it.pod().full_name().name, it.pod().containers()[0].image.as_ref().unwrap())
        };
        pods.iter().map(describe).collect::<Vec<_>>().join(" ")
    }

    fn read(catalog: &mut Catalog, manifests: &[(&str, &str)]) -> SourceContents {
        catalog.replace(
            manifests.iter().map(|(name, text)| (name.to_string(), ManifestRead::Bytes((*text).into()))).collect(),
        );
        catalog.contents()
    }

    #[test]
    fn a_manifest_that_goes_bad_keeps_its_last_good_pods() {
        let mut catalog = Catalog::new(Source::File, ManifestScope::Cluster);
        let good = read(&mut catalog, &[("a", &pod("p", "one"))]);
        let unsupported = pod("p", "two") + "  os: {name: windows}";
        for (bad, cause) in [("# nothing yet", "no objects"), ("kind: [", "not valid YAML"), (&unsupported, "os.name")]
        {
            let contents = read(&mut catalog, &[("a", bad)]);
            assert_eq!(contents.pods, good.pods);
            assert!(contents.errors[0].contains(cause) && contents.errors[0].contains("last good"), "{contents:?}");
        }
        assert_eq!(read(&mut catalog, &[("a", "{apiVersion: v1, kind: List, items: []}")]), SourceContents::default());
    }

    #[test]
    fn a_config_map_in_another_manifest_is_followed_unless_it_turns_invalid() {
        let mut catalog = Catalog::new(Source::File, ManifestScope::Cluster);
        let user = pod("p", "one") + "  volumes: [{name: v, configMap: {name: m}}]";
        let mut keys_after = |key: &str| {
            let map = format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: m}}, data: {{{key}: x}}}}");
            let pods = read(&mut catalog, &[("a", &user), ("b", &map)]).pods;
            pods[0].referenced_objects().config_maps[0].data.clone().unwrap().into_keys().collect::<Vec<_>>()
        };
        assert_eq!([keys_after("one"), keys_after("two"), keys_after("../up")], [["one"], ["two"], ["two"]]);
    }

    #[test]
    fn the_first_manifest_to_name_a_pod_keeps_the_name() {
        let mut catalog = Catalog::new(Source::File, ManifestScope::Cluster);
        read(&mut catalog, &[("z", &pod("p", "first"))]);
        let both = read(&mut catalog, &[("a", &pod("p", "second")), ("z", &pod("p", "edited"))]);
        assert_eq!(summary(&both.pods), "p=edited");
        assert!(both.errors[0].starts_with("a:1: pod default/p also comes from z:1"), "{both:?}");
        assert_eq!(summary(&read(&mut catalog, &[("a", &pod("p", "second"))]).pods), "p=second");
    }

    #[test]
    fn a_static_pod_has_its_nodes_name_and_keeps_its_uid_through_an_image_change() {
        let mut catalog = Catalog::new(Source::File, ManifestScope::Node("n1".into()));
        let [before, after] = ["one", "two:2"].map(|image| read(&mut catalog, &[("a", &pod("p", image))]).pods);
        assert_eq!(summary(&after), "p-n1=two:2");
        assert_eq!(before[0].uid(), after[0].uid());
    }

    #[test]
    fn a_static_pod_that_asks_for_another_node_is_warned_about() {
        let mut catalog = Catalog::new(Source::File, ManifestScope::Node("n1".into()));
        let contents = read(&mut catalog, &[("a", &(pod("p", "one") + "  nodeName: n2"))]);
        assert_eq!(contents.pods[0].pod().pod_spec().node_name.as_deref(), Some("n1"));
        assert!(contents.warnings[0].contains("nodeName"), "{contents:?}");
    }
}
