//! Which fields of a pod mesolet supports. Nothing is silently ignored: an unsupported field is refused if ignoring it
//! would weaken isolation or change the result, and otherwise raises a warning.

mod table;
#[cfg(test)]
mod tests;
mod unknown;

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use k8s_openapi::api::node::v1::RuntimeClass;

pub use self::unknown::record_unknown_fields;
use crate::field::{Field, collect_problems};
use crate::{FieldPath, PodExt, Problem, Quantity};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Review {
    /// Why the pod must not run. Empty if it may.
    pub refusals: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

/// For a pod from a manifest.
pub fn review(pod: &Pod) -> Review {
    review_with(pod, false)
}

/// For a pod from an API server, with which more fields are supported.
pub fn review_from_api_server(pod: &Pod) -> Review {
    let mut review = review_with(pod, true);
    let ephemeral = FieldPath::of(&["spec", "ephemeralContainers"]);
    unknown::review_fields(pod, |path| !path.starts_with(&ephemeral), &mut review);
    review
}

/// For an ephemeral container of the pod. Its refusals concern it alone, since the pod already runs.
pub fn review_ephemeral(pod: &Pod, container: &Container) -> Review {
    let spec = PodSpec { containers: vec![container.clone()], ..PodSpec::default() };
    let mut review = review_with(&Pod { spec: Some(spec), ..Pod::default() }, true);
    if let Some(index) = pod.pod_spec().ephemeral_containers.iter().flatten().position(|it| it.name == container.name) {
        let own = FieldPath::of(&["spec", "ephemeralContainers"]).index(index);
        unknown::review_fields(pod, |path| path.starts_with(&own), &mut review);
    }
    review
}

pub(crate) fn runtime_class_warnings(class: &RuntimeClass) -> Vec<Problem> {
    collect_problems(class, |class| fractional_bytes(&class.get("overhead").get("podFixed").get("memory")))
}

fn review_with(pod: &Pod, api_server: bool) -> Review {
    let [refusals, warnings] = [Severity::Refused, Severity::Warned].map(|severity| {
        collect_problems(pod, |pod| {
            walk(&table::POD_SPEC, &pod.get("spec"), severity, api_server);
            if severity == Severity::Warned {
                seccomp_annotations(&pod.get("metadata").get("annotations"));
                memory_amounts(&pod.get("spec")).for_each(|amount| fractional_bytes(&amount));
            }
        })
    });
    Review { refusals, warnings }
}

/// The names of fields, with spaces between them.
type Names = &'static str;

/// One type of the Kubernetes API. Each of its fields is in exactly one of the three lists.
#[cfg_attr(not(test), expect(dead_code, reason = "the plain fields are for the manual and its test"))]
struct ApiType {
    name: &'static str,
    supported: Names,
    /// Objects, or lists of them, with fields of their own.
    nested: &'static [(&'static str, &'static ApiType)],
    /// Each exception covers everything below its fields too.
    exceptions: &'static [Unsupported],
}

struct Unsupported {
    fields: Names,
    severity: Severity,
    when: When,
    reason: &'static str,
    /// The field is supported in a pod from an API server.
    manifests_only: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Severity {
    Refused,
    Warned,
}

/// For which values a field is unsupported.
#[cfg_attr(not(test), expect(dead_code, reason = "the words are for the manual"))]
enum When {
    Set,
    /// An object with something in it.
    NotEmpty,
    Is(&'static str),
    IsNot(&'static [&'static str]),
    /// The condition in words, and as a function.
    Unless(&'static str, fn(&Field) -> bool),
    /// For each key of a mapping that passes the test, unless its amount is zero.
    Keys(&'static str, fn(&str) -> bool),
}

fn walk(api_type: &ApiType, object: &Field, severity: Severity, api_server: bool) {
    // A manifest's values have been validated already.
    if api_server && severity == Severity::Refused {
        unknown::refuse_values(api_type.name, object);
    }
    let applies = |it: &&Unsupported| it.severity == severity && !(api_server && it.manifests_only);
    for exception in api_type.exceptions.iter().filter(applies) {
        for field in exception.fields.split_whitespace().filter_map(|name| object.non_empty(name)) {
            exception.apply(&field);
        }
    }
    for (inner, field) in api_type.nested.iter().filter_map(|(name, inner)| Some((inner, object.present(name)?))) {
        match field.value.is_array() {
            true => field.items().for_each(|item| walk(inner, &item, severity, api_server)),
            false => walk(inner, &field, severity, api_server),
        }
    }
}

impl Unsupported {
    const fn in_manifests(self) -> Self {
        Self { manifests_only: true, ..self }
    }

    fn apply(&self, field: &Field) {
        let value = field.value;
        let text = || value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let applies = match self.when {
            When::Set => true,
            When::NotEmpty => field.entries().next().is_some(),
            When::Is(refused) => text() == refused,
            When::IsNot(allowed) => !allowed.contains(&text().as_str()),
            When::Unless(_, is_supported) => !is_supported(field),
            When::Keys(_, is_selected) => {
                let selected = field.entries().filter(|(key, value)| is_selected(key) && value.text() != "0");
                return selected.for_each(|(_, value)| value.fail(self.message()));
            }
        };
        if applies {
            field.fail(self.message());
        }
    }

    fn message(&self) -> String {
        format!("{}: {}", if self.severity == Severity::Refused { "not supported" } else { "ignored" }, self.reason)
    }
}

pub(crate) fn is_seccomp_annotation(key: &str) -> bool {
    key == "seccomp.security.alpha.kubernetes.io/pod"
        || key.starts_with("container.seccomp.security.alpha.kubernetes.io/")
}

fn seccomp_annotations(annotations: &Field) {
    for (_, value) in annotations.entries().filter(|(key, _)| is_seccomp_annotation(key)) {
        value.fail("ignored, as Kubernetes ignores it: write securityContext.seccompProfile instead");
    }
}

fn memory_amounts<'a>(spec: &Field<'a>) -> impl Iterator<Item = Field<'a>> + use<'a> {
    let of_containers = spec.each("initContainers").chain(spec.each("containers")).map(|it| it.get("resources"));
    let lists = of_containers.chain([spec.get("resources")]).flat_map(|it| [it.get("limits"), it.get("requests")]);
    lists.chain([spec.get("overhead")]).map(|list| list.get("memory"))
}

/// Warns about a memory amount such as `128m`, which is valid but means an eighth of a byte.
fn fractional_bytes(amount: &Field) {
    let is_fraction = amount.text().parse().is_ok_and(|it: Quantity| !it.is_multiple_of(Quantity::from_bytes(1)));
    if let Some(number) = amount.text().strip_suffix('m').filter(|it| is_fraction && it.len() <= 6) {
        amount.fail(format!("\"m\" is a thousandth of a byte; did you mean \"{number}Mi\"?"));
    }
}
