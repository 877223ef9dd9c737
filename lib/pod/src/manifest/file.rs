//! The objects of one file, each judged by itself.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::de::DeserializeOwned;

use super::decode::decode;
use super::kinds::{ENDLESS, KINDS, Kind, Role, Template};
use super::tree::{Node, Value};
use super::{Diagnostic, Errors, MAX_ITEMS, MAX_OBJECTS, Origin, Workload, text, yaml};
use crate::fingerprint::name_suffix;
use crate::problem::{Step, nearest, quoted};
use crate::{Companions, FieldPath, PodExt, PodName, Problem, apply_defaults, support, validate};

/// A file whose pods are all valid, but do not yet have their companions: see [`combine`](super::combine).
#[derive(Clone, Debug, Default, PartialEq)]
pub struct File {
    pub(super) workloads: Vec<Workload>,
    pub(super) config_maps: Vec<Companion<ConfigMap>>,
    pub(super) secrets: Vec<Companion<Secret>>,
    pub(super) warnings: Vec<Diagnostic>,
    objects: usize,
}

/// An invalid one matters only to the pods that refer to it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Companion<T> {
    pub(super) name: PodName,
    pub(super) origin: Origin,
    pub(super) object: Result<T, Vec<Diagnostic>>,
}

impl File {
    /// `name` is for messages.
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, Errors> {
        let documents = text::decode(bytes).and_then(|text| yaml::documents(&text));
        let documents = documents.map_err(|error| Errors::of_file(name, error.line, error.cause))?;
        let mut reader = Reader { name, file: Self::default(), errors: Vec::new(), generated: BTreeMap::new() };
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

struct Reader<'a> {
    name: &'a str,
    file: File,
    errors: Vec<Diagnostic>,
    /// How often each `generateName` has come up.
    generated: BTreeMap<String, usize>,
}

/// One object of the file, for placing problems.
#[derive(Clone, Copy)]
struct Object<'a> {
    file: &'a str,
    node: &'a Node,
}

impl Object<'_> {
    fn origin(self) -> Origin {
        Origin { file: self.file.to_owned(), line: Some(self.node.line) }
    }

    fn place(self, problem: Problem) -> Diagnostic {
        Diagnostic { origin: Origin { line: Some(self.node.line_of(&problem.path)), ..self.origin() }, problem }
    }

    fn at(self, path: &[&'static str], cause: impl Into<String>) -> Diagnostic {
        self.place(Problem { path: FieldPath::of(path), cause: cause.into() })
    }

    fn place_all(self, problems: impl IntoIterator<Item = Problem>) -> Vec<Diagnostic> {
        let mut placed: Vec<_> = problems.into_iter().take(MAX_PROBLEMS).map(|problem| self.place(problem)).collect();
        placed.sort_by_key(|diagnostic| diagnostic.origin.line);
        placed
    }

    fn header(self, key: &'static str) -> Diagnostic {
        let found = nearest(key, self.node.entries().iter().map(|entry| &*entry.key)).filter(|found| *found != key);
        let advice = found.map(|found| format!("; is {} meant to be it?", quoted(found))).unwrap_or_default();
        self.at(&[key], format!("is required, as text, in every Kubernetes object{advice}"))
    }
}

/// Of one object. Finding a problem's line costs time, and nobody reads this many.
const MAX_PROBLEMS: usize = 200;

impl Reader<'_> {
    /// The items of a `PodList` and its like take their kind and version from the list.
    fn object(&mut self, node: &Node, implied: Option<(&str, &str)>) {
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
        let header = |key| node.get(key).and_then(Node::text).filter(|text| !text.is_empty());
        let Some(name) = header("kind").or(implied.map(|(kind, _)| kind)) else {
            return self.errors.push(object.header("kind"));
        };
        let Some(version) = header("apiVersion").or(implied.map(|(_, version)| version)) else {
            return self.errors.push(object.header("apiVersion"));
        };
        if !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            let cause = format!("{} is not a kind: a kind is one word of ASCII letters and digits", quoted(name));
            return self.errors.push(object.at(&["kind"], cause));
        }
        // The group of a custom resource has a dot in it, and its kinds may have any name.
        if version.split_once('/').is_some_and(|(group, _)| group.contains('.')) {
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
        match &kind.role {
            Role::Workload(template) => match self.workload(object, kind.name, template) {
                Ok(workload) => self.file.workloads.push(workload),
                Err(errors) => self.errors.extend(errors),
            },
            Role::ConfigMap => {
                let found = self.companion(object, |config_map: &mut ConfigMap| validate::config_map(config_map));
                self.file.config_maps.push(found);
            }
            Role::Secret => {
                let found = self.companion(object, |secret: &mut Secret| {
                    for (key, value) in secret.string_data.take().into_iter().flatten() {
                        secret.data.get_or_insert_default().insert(key, ByteString(value.into_bytes()));
                    }
                    validate::secret(secret)
                });
                self.file.secrets.push(found);
            }
        }
    }

    fn list(&mut self, list: Object, implied: Option<(&str, &str)>) {
        let keys = || list.node.entries().iter().map(|entry| &*entry.key);
        match list.node.get("items") {
            Some(Node { value: Value::List(items), .. }) => items.iter().for_each(|item| self.object(item, implied)),
            None if keys().any(|key| key == "items") => {}
            _ => self.errors.push(list.at(&["items"], "is required, as a list of objects")),
        }
    }

    fn companion<T>(&mut self, object: Object, check: impl FnOnce(&mut T) -> Vec<Problem>) -> Companion<T>
    where
        T: DeserializeOwned + k8s_openapi::Metadata<Ty = ObjectMeta>,
    {
        let field =
            |key| Some(object.node.get("metadata")?.get(key)?.text()?.to_owned()).filter(|text| !text.is_empty());
        let namespace = field("namespace").unwrap_or_else(|| "default".to_owned());
        let name = PodName { namespace, name: field("name").unwrap_or_default() };
        let (mut decoded, findings) = decode::<T>(object.node);
        let is_content = |fault: &Problem| {
            ["data", "binaryData", "stringData"].iter().any(|key| fault.path.starts_with(&FieldPath::of(&[key])))
        };
        let (mut faults, outside): (Vec<_>, _) =
            findings.faults.into_iter().partition(|fault| decoded.is_none() || is_content(fault));
        self.file.warnings.extend(object.place_all(outside.into_iter().chain(findings.surprises)));
        if let Some(decoded) = &mut decoded {
            // Annotations can hold a copy of a Secret, and nothing reads them.
            let (name, namespace) = (Some(name.name.clone()), Some(name.namespace.clone()));
            *decoded.metadata_mut() = ObjectMeta { name, namespace, ..ObjectMeta::default() };
            faults.extend(check(decoded));
        }
        let result = decoded.filter(|_| faults.is_empty()).ok_or_else(|| object.place_all(faults));
        Companion { name, origin: object.origin(), object: result }
    }

    fn workload(&mut self, object: Object, kind: &str, template: &Template) -> Result<Workload, Vec<Diagnostic>> {
        if object.node.items_within() > MAX_ITEMS {
            return Err(vec![object.at(&[], format!("has more than the limit of {MAX_ITEMS} items in its lists"))]);
        }
        let root = FieldPath::of(template.path);
        let (decoded, findings) = (template.decode)(object.node);
        let Some((owner, pod)) = decoded else { return Err(object.place_all(findings.faults)) };
        let Some(spec) = pod.spec else {
            let missing = Problem { path: root.name("spec"), cause: "is required".to_owned() };
            return Err(object.place_all(findings.faults.into_iter().chain([missing])));
        };
        let (faults, outside): (Vec<_>, Vec<_>) =
            findings.faults.into_iter().partition(|fault| shapes_pod(fault, &root));
        if !faults.is_empty() {
            return Err(object.place_all(faults));
        }
        let metadata = self.metadata(owner, pod.metadata.unwrap_or_default());
        let mut pod = Pod { metadata, spec: Some(spec), status: None };
        apply_defaults(&mut pod);

        let in_object =
            |problem: Problem| Problem { path: path_in_object(&problem.path, &root, &pod, object.node), ..problem };
        let mut problems = validate(&pod).err().map(|problems| problems.0).unwrap_or_default();
        problems.extend(template_problems(&pod, kind, template));
        if !problems.is_empty() {
            let errors = object.place_all(problems.into_iter().map(in_object));
            // A misspelling outside the template, as in the object's name, may be the cause.
            return Err([errors, object.place_all(outside)].concat());
        }
        let review = support::review(&pod);
        let warnings = outside.into_iter().chain(findings.surprises).chain(review.warnings.into_iter().map(in_object));
        let note = format!(
            "one replica of this {kind} runs, with restartPolicy {:?}; only its pod template counts",
            pod.restart_policy()
        );
        Ok(Workload {
            kind: kind.to_owned(),
            origin: object.origin(),
            companions: Companions::default(),
            notes: (kind != "Pod").then(|| Diagnostic::new(object.origin(), note)).into_iter().collect(),
            warnings: object.place_all(warnings),
            refusals: object.place_all(review.refusals.into_iter().map(in_object)),
            pod,
        })
    }

    /// The pod takes its workload's name. What an API server wrote is dropped.
    fn metadata(&mut self, owner: ObjectMeta, own: ObjectMeta) -> ObjectMeta {
        let name = owner.name.filter(|name| !name.is_empty());
        let prefix = owner.generate_name.filter(|prefix| !prefix.is_empty() && name.is_none());
        let name = name.or_else(|| {
            let prefix = prefix.as_ref()?;
            let count = self.generated.entry(prefix.clone()).and_modify(|count| *count += 1).or_default();
            let file = self.name.rsplit('/').next().unwrap_or_default();
            let stem: String = prefix.chars().take(58).collect();
            Some(stem + &name_suffix(&format!("{file}/{prefix}/{count}")))
        });
        let ObjectMeta { labels, annotations, .. } = own;
        ObjectMeta {
            name,
            generate_name: prefix,
            namespace: owner.namespace,
            labels,
            annotations,
            ..Default::default()
        }
    }
}

/// Whether a fault is in the part of the object that becomes the pod.
fn shapes_pod(fault: &Problem, template: &FieldPath) -> bool {
    match fault.path.steps() {
        // The usual home of anchors.
        [Step::Name(key)] if key.starts_with("x-") || key.starts_with('.') => false,
        [Step::Name(first), Step::Name(second)]
            if first == "metadata" && (second == "name" || second == "namespace") =>
        {
            true
        }
        _ => fault.path.starts_with(template),
    }
}

/// Where in the object a field of its pod was written.
fn path_in_object(path: &FieldPath, template: &FieldPath, pod: &Pod, object: &Node) -> FieldPath {
    let claim = |index: usize| {
        let name = &pod.pod_spec().volumes.as_ref()?.get(index)?.name;
        let claims = object.get("spec")?.get("volumeClaimTemplates")?.items();
        let is_it = |claim: &Node| claim.get("metadata").and_then(|it| it.get("name")?.text()) == Some(name);
        Some(FieldPath::of(&["spec", "volumeClaimTemplates"]).index(claims.iter().position(is_it)?))
    };
    match path.steps() {
        [Step::Name(first), Step::Name(second)] if first == "metadata" && second != "annotations" => Some(path.clone()),
        [_, Step::Name(second), Step::Index(index), ..] if second == "volumes" => claim(*index),
        _ => None,
    }
    .unwrap_or_else(|| template.join(path.steps()))
}

/// What holds for a new pod, or for a template of this kind, but not for every pod.
fn template_problems(pod: &Pod, kind: &str, template: &Template) -> Vec<Problem> {
    let spec = pod.pod_spec();
    let policy = format!("{:?}", pod.restart_policy());
    let allowed = template.restart_policies;
    let rules = [
        (!allowed.contains(&policy.as_str()), "restartPolicy", format!("must be {} in a {kind}", allowed.join(" or "))),
        (
            allowed == ENDLESS && spec.active_deadline_seconds.is_some(),
            "activeDeadlineSeconds",
            format!("may not be set in a {kind}"),
        ),
        (
            spec.ephemeral_containers.as_ref().is_some_and(|containers| !containers.is_empty()),
            "ephemeralContainers",
            "may only be added to a running pod".to_owned(),
        ),
    ];
    let broken = rules.into_iter().filter(|(is_broken, ..)| *is_broken);
    broken.map(|(_, field, cause)| Problem { path: FieldPath::of(&["spec", field]), cause }).collect()
}
