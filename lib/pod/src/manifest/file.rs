//! Reads the objects of one file, and validates each by itself.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use k8s_openapi::api::node::v1::RuntimeClass;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::{ByteString, Resource};
use serde::de::DeserializeOwned;

use super::decode::decode;
use super::kinds::{Category, KINDS, Kind, LONG_RUNNING, Template, decode_runtime_class};
use super::runtime_class::Declared;
use super::tree::{Value, YamlNode};
use super::{Diagnostic, Errors, MAX_ITEMS, MAX_OBJECTS, Origin, Workload, yaml};
use crate::fingerprint::name_suffix;
use crate::problem::{Segment, nearest, quoted};
use crate::{FieldPath, NamespacedName, PodExt, Problem, ReferencedObjects, apply_defaults, support, validate};

/// A file whose pods are all valid. [`combine`](super::combine) adds the ConfigMaps and Secrets that they refer to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct File {
    pub(super) workloads: Vec<Workload>,
    pub(super) config_maps: Vec<Referable<ConfigMap>>,
    pub(super) secrets: Vec<Referable<Secret>>,
    pub(super) runtime_classes: Vec<Declared>,
    pub(super) warnings: Vec<Diagnostic>,
    objects: usize,
}

/// A ConfigMap or a Secret. An invalid one affects only the pods that refer to it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Referable<T> {
    pub(super) name: NamespacedName,
    pub(super) origin: Origin,
    pub(super) object: Result<T, Vec<Diagnostic>>,
}

impl File {
    /// `name` is for messages.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, Errors> {
        let documents = yaml::documents(bytes);
        let documents = documents.map_err(|error| Errors::of_file(name, error.line, error.kind.to_string()))?;
        let mut reader = FileReader { name, file: Self::default(), errors: Vec::new(), generated: BTreeMap::new() };
        documents.iter().for_each(|document| reader.object(document, None));
        if reader.file.objects > MAX_OBJECTS {
            return Err(Errors::of_file(name, None, format!("has more than the limit of {MAX_OBJECTS} objects")));
        }
        if reader.file.is_blank() {
            reader.file.warnings.push(Diagnostic::new(Origin { file: name.to_owned(), line: None }, "has no objects"));
        }
        if reader.errors.is_empty() { Ok(reader.file) } else { Err(Errors(reader.errors)) }
    }

    /// Whether it has nothing but comments and white space, as a file has when its writer has only begun.
    pub fn is_blank(&self) -> bool {
        self.objects == 0
    }
}

struct FileReader<'a> {
    name: &'a str,
    file: File,
    errors: Vec<Diagnostic>,
    /// How often each `generateName` has come up.
    generated: BTreeMap<String, usize>,
}

/// One object of the file, in which to find a problem's line.
#[derive(Clone, Copy)]
struct Object<'a> {
    file: &'a str,
    node: &'a YamlNode,
}

impl Object<'_> {
    fn origin(self) -> Origin {
        Origin { file: self.file.to_owned(), line: Some(self.node.line) }
    }

    fn locate(self, problem: Problem) -> Diagnostic {
        Diagnostic { origin: Origin { line: Some(self.node.line_of(&problem.path)), ..self.origin() }, problem }
    }

    fn at(self, path: &[&'static str], cause: impl Into<String>) -> Diagnostic {
        self.locate(Problem { path: FieldPath::of(path), cause: cause.into() })
    }

    fn locate_all(self, problems: impl IntoIterator<Item = Problem>) -> Vec<Diagnostic> {
        let mut located: Vec<_> = problems.into_iter().take(MAX_PROBLEMS).map(|problem| self.locate(problem)).collect();
        located.sort_by_key(|diagnostic| diagnostic.origin.line);
        located
    }

    fn missing_header(self, key: &'static str) -> Diagnostic {
        let found = nearest(key, self.node.entries().iter().map(|entry| &*entry.key)).filter(|found| *found != key);
        let advice = found.map(|found| format!("; is {} meant to be it?", quoted(found))).unwrap_or_default();
        self.at(&[key], format!("is required, as text, in every Kubernetes object{advice}"))
    }
}

/// The limit for one object. Finding a problem's line costs time, and nobody reads this many.
const MAX_PROBLEMS: usize = 200;

impl FileReader<'_> {
    /// `implied` is the kind and version that the items of a `PodList` or the like take from the list.
    fn object(&mut self, node: &YamlNode, implied: Option<(&str, &str)>) {
        self.file.objects += 1;
        if self.file.objects > MAX_OBJECTS {
            return;
        }
        let object = Object { file: self.name, node };
        if !matches!(node.value, Value::Map(_)) {
            let cause =
                "is not a Kubernetes object: it needs apiVersion and kind (several go in a List, or between \"---\")";
            return self.errors.push(object.at(&[], cause));
        }
        let header = |key| node.get(key).and_then(YamlNode::text).filter(|text| !text.is_empty());
        let Some(name) = header("kind").or(implied.map(|(kind, _)| kind)) else {
            return self.errors.push(object.missing_header("kind"));
        };
        let Some(version) = header("apiVersion").or(implied.map(|(_, version)| version)) else {
            return self.errors.push(object.missing_header("apiVersion"));
        };
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            let cause = format!("{} is not a kind: a kind is one word of ASCII letters and digits", quoted(name));
            return self.errors.push(object.at(&["kind"], cause));
        }
        // The group of a custom resource has a dot in it, and its kinds may have any name.
        if version.split_once('/').is_some_and(|(group, _)| group.contains('.') && group != RuntimeClass::GROUP) {
            return;
        }
        if let Some(item_kind) = name.strip_suffix("List") {
            return self.list(object, Some((item_kind, version)).filter(|_| !item_kind.is_empty()));
        }
        let is_close = |kind: &&Kind| strsim::osa_distance(&kind.name.to_lowercase(), &name.to_lowercase()) <= 1;
        let Some(kind) = KINDS.iter().filter(|_| name.len() < 32).find(is_close) else { return };
        let current = kind.versions[0];
        if kind.name != name {
            let cause = format!("{} is not a kind; did you mean {:?}?", quoted(name), kind.name);
            return self.errors.push(object.at(&["kind"], cause));
        } else if !kind.versions.contains(&version) {
            let cause = format!("{} has no {name}; write {current:?}", quoted(version));
            return self.errors.push(object.at(&["apiVersion"], cause));
        } else if version != current {
            let cause = format!("Kubernetes no longer serves {version:?}; this is read as {current:?}");
            self.file.warnings.push(object.at(&["apiVersion"], cause));
        }
        match &kind.category {
            Category::Workload(template) => match self.workload(object, kind.name, template) {
                Ok(workload) => self.file.workloads.push(workload),
                Err(errors) => self.errors.extend(errors),
            },
            Category::ConfigMap => {
                let found = self.referable(object, |config_map: &mut ConfigMap| validate::config_map(config_map));
                self.file.config_maps.push(found);
            }
            Category::Secret => {
                let found = self.referable(object, |secret: &mut Secret| {
                    for (key, value) in secret.string_data.take().into_iter().flatten() {
                        secret.data.get_or_insert_default().insert(key, ByteString(value.into_bytes()));
                    }
                    validate::secret(secret)
                });
                self.file.secrets.push(found);
            }
            Category::RuntimeClass => self.runtime_class(object),
        }
    }

    fn list(&mut self, list: Object, implied: Option<(&str, &str)>) {
        match list.node.get("items") {
            Some(YamlNode { value: Value::List(items), .. }) => items.iter().for_each(|it| self.object(it, implied)),
            None if list.node.entry("items").is_some() => {}
            _ => self.errors.push(list.at(&["items"], "is required, as a list of objects")),
        }
    }

    fn runtime_class(&mut self, object: Object) {
        let name = object.node.get("metadata").and_then(|metadata| metadata.get("name")?.text()).unwrap_or_default();
        let (decoded, mut report) = decode_runtime_class(object.node);
        report.errors.extend(decoded.iter().flat_map(validate::runtime_class));
        report.warnings.extend(decoded.iter().flat_map(support::runtime_class_warnings));
        self.file.warnings.extend(object.locate_all(report.warnings));
        let class = decoded.filter(|_| report.errors.is_empty()).ok_or_else(|| object.locate_all(report.errors));
        self.file.runtime_classes.push(Declared { name: name.to_owned(), origin: object.origin(), class });
    }

    fn referable<T>(&mut self, object: Object, check: impl FnOnce(&mut T) -> Vec<Problem>) -> Referable<T>
    where
        T: DeserializeOwned + k8s_openapi::Metadata<Ty = ObjectMeta>,
    {
        let field = |key| object.node.get("metadata")?.get(key)?.text().filter(|text| !text.is_empty());
        let (namespace, name) = (field("namespace").unwrap_or("default"), field("name").unwrap_or_default());
        let name = NamespacedName { namespace: namespace.to_owned(), name: name.to_owned() };
        let (mut decoded, report) = decode::<T>(object.node);
        let content = ["data", "binaryData", "stringData"].map(|key| FieldPath::of(&[key]));
        let is_content = |error: &Problem| content.iter().any(|key| error.path.starts_with(key));
        let (mut decode_errors, outside): (Vec<_>, _) =
            report.errors.into_iter().partition(|error| decoded.is_none() || is_content(error));
        self.file.warnings.extend(object.locate_all(outside.into_iter().chain(report.warnings)));
        if let Some(decoded) = &mut decoded {
            // Annotations can hold a copy of a Secret, and nothing reads them.
            let (name, namespace) = (Some(name.name.clone()), Some(name.namespace.clone()));
            *decoded.metadata_mut() = ObjectMeta { name, namespace, ..ObjectMeta::default() };
            decode_errors.extend(check(decoded));
        }
        let result = decoded.filter(|_| decode_errors.is_empty()).ok_or_else(|| object.locate_all(decode_errors));
        Referable { name, origin: object.origin(), object: result }
    }

    fn workload(&mut self, object: Object, kind: &str, template: &Template) -> Result<Workload, Vec<Diagnostic>> {
        if object.node.count_items() > MAX_ITEMS {
            return Err(vec![object.at(&[], format!("has more than the limit of {MAX_ITEMS} items in its lists"))]);
        }
        let root = FieldPath::of(template.path);
        let (decoded, report) = (template.decode)(object.node);
        let Some((owner, pod)) = decoded else { return Err(object.locate_all(report.errors)) };
        let Some(spec) = pod.spec else {
            let missing = Problem { path: root.name("spec"), cause: "is required".to_owned() };
            return Err(object.locate_all(report.errors.into_iter().chain([missing])));
        };
        let (decode_errors, outside): (Vec<_>, Vec<_>) =
            report.errors.into_iter().partition(|error| affects_pod(error, &root));
        if !decode_errors.is_empty() {
            return Err(object.locate_all(decode_errors));
        }
        let metadata = self.metadata(owner, pod.metadata.unwrap_or_default());
        let mut pod = Pod { metadata, spec: Some(spec), status: None };
        apply_defaults(&mut pod);

        let in_object =
            |problem: Problem| Problem { path: path_in_object(&problem.path, &root, &pod, object.node), ..problem };
        let mut problems = validate(&pod).err().map(|problems| problems.0).unwrap_or_default();
        problems.extend(template_problems(&pod, kind, template));
        if !problems.is_empty() {
            let errors = object.locate_all(problems.into_iter().map(in_object));
            // A misspelling outside the template, as in the object's name, may be the cause.
            return Err([errors, object.locate_all(outside)].concat());
        }
        let review = support::review(&pod);
        let warnings = outside.into_iter().chain(report.warnings).chain(review.warnings.into_iter().map(in_object));
        let policy = pod.restart_policy();
        let note =
            format!("one replica of this {kind} runs, with restartPolicy {policy:?}; only its pod template counts");
        Ok(Workload {
            kind: kind.to_owned(),
            origin: object.origin(),
            referenced_objects: ReferencedObjects::default(),
            notes: (kind != "Pod").then(|| Diagnostic::new(object.origin(), note)).into_iter().collect(),
            warnings: object.locate_all(warnings),
            refusals: object.locate_all(review.refusals.into_iter().map(in_object)),
            pod,
        })
    }

    /// The pod takes its workload's name. Fields that an API server sets are dropped.
    fn metadata(&mut self, owner: ObjectMeta, own: ObjectMeta) -> ObjectMeta {
        let name = owner.name.filter(|name| !name.is_empty());
        let generate_name = owner.generate_name.filter(|prefix| !prefix.is_empty() && name.is_none());
        let name = name.or_else(|| {
            let prefix = generate_name.as_ref()?;
            let count = self.generated.entry(prefix.clone()).and_modify(|count| *count += 1).or_default();
            let file = self.name.rsplit('/').next().unwrap_or_default();
            let stem: String = prefix.chars().take(58).collect();
            Some(stem + &name_suffix(&format!("{file}/{prefix}/{count}")))
        });
        let ObjectMeta { labels, annotations, .. } = own;
        ObjectMeta { name, generate_name, namespace: owner.namespace, labels, annotations, ..Default::default() }
    }
}

/// Whether an error is in the part of the object that becomes the pod.
fn affects_pod(error: &Problem, template: &FieldPath) -> bool {
    match error.path.segments() {
        // Such keys are conventionally used to hold YAML anchors.
        [Segment::Name(key)] if key.starts_with("x-") || key.starts_with('.') => false,
        [Segment::Name(top), Segment::Name(key)] if top == "metadata" && (key == "name" || key == "namespace") => true,
        _ => error.path.starts_with(template),
    }
}

/// Where in the object a field of its pod was written.
fn path_in_object(path: &FieldPath, template: &FieldPath, pod: &Pod, object: &YamlNode) -> FieldPath {
    let claim = |index: usize| {
        let name = &pod.pod_spec().volumes.as_ref()?.get(index)?.name;
        let claims = object.get("spec")?.get("volumeClaimTemplates")?.items();
        let has_name = |claim: &YamlNode| claim.get("metadata").and_then(|it| it.get("name")?.text()) == Some(name);
        Some(FieldPath::of(&["spec", "volumeClaimTemplates"]).index(claims.iter().position(has_name)?))
    };
    match path.segments() {
        [Segment::Name(top), Segment::Name(key)] if top == "metadata" && key != "annotations" => Some(path.clone()),
        [_, Segment::Name(key), Segment::Index(index), ..] if key == "volumes" => claim(*index),
        _ => None,
    }
    .unwrap_or_else(|| template.join(path.segments()))
}

/// The rules that apply only to a new pod, or only to the template of this kind of workload.
fn template_problems(pod: &Pod, kind: &str, template: &Template) -> Vec<Problem> {
    let spec = pod.pod_spec();
    let policy = format!("{:?}", pod.restart_policy());
    let allowed = template.restart_policies;
    let has_deadline = allowed == LONG_RUNNING && spec.active_deadline_seconds.is_some();
    let has_ephemeral = spec.ephemeral_containers.as_ref().is_some_and(|containers| !containers.is_empty());
    let rules = [
        (!allowed.contains(&policy.as_str()), "restartPolicy", format!("must be {} in a {kind}", allowed.join(" or "))),
        (has_deadline, "activeDeadlineSeconds", format!("may not be set in a {kind}")),
        (has_ephemeral, "ephemeralContainers", "may only be added to a running pod".to_owned()),
    ];
    let broken = rules.into_iter().filter(|(is_broken, ..)| *is_broken);
    broken.map(|(_, field, cause)| Problem { path: FieldPath::of(&["spec", field]), cause }).collect()
}
