//! Which fields of a pod mesolet carries out. Nothing is silently ignored: any other field is refused if ignoring it
//! would weaken isolation or change the result, and otherwise raises a warning.

mod table;
#[cfg(test)]
mod tests;

use k8s_openapi::api::core::v1::Pod;

use crate::field::{Field, inspect};
use crate::{Problem, Quantity};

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

/// For a pod from an API server, which supplies what some fields need.
pub fn review_admitted(pod: &Pod) -> Review {
    review_with(pod, true)
}

fn review_with(pod: &Pod, api_server: bool) -> Review {
    let [refusals, warnings] = [Verdict::Refused, Verdict::Warned].map(|verdict| {
        inspect(pod, |pod| {
            walk(&table::POD_SPEC, &pod.get("spec"), verdict, api_server);
            if verdict == Verdict::Warned {
                seccomp_annotations(&pod.get("metadata").get("annotations"));
                fractional_bytes(&pod.get("spec"));
            }
        })
    });
    Review { refusals, warnings }
}

/// One type of the Kubernetes API. Each of its fields is in exactly one of the three lists.
#[cfg_attr(not(test), expect(dead_code, reason = "the name and the plain fields are for the manual and its test"))]
struct Section {
    name: &'static str,
    carried_out: &'static [&'static str],
    /// Objects, or lists of them, with fields of their own.
    nested: &'static [(&'static str, &'static Section)],
    /// An exception covers all that is below its fields.
    exceptions: &'static [Exception],
}

struct Exception {
    fields: &'static [&'static str],
    verdict: Verdict,
    when: When,
    reason: &'static str,
    /// The field is carried out for a pod from an API server.
    manifests_only: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Refused,
    Warned,
}

/// The field is carried out with any other value.
#[cfg_attr(not(test), expect(dead_code, reason = "the words are for the manual"))]
enum When {
    Set,
    /// An object with something in it.
    NotEmpty,
    Is(&'static str),
    IsNot(&'static [&'static str]),
    /// The condition in words, and its test.
    Unless(&'static str, fn(&Field) -> bool),
    /// For each key of a mapping that passes the test, unless its amount is zero.
    Keys(&'static str, fn(&str) -> bool),
}

fn walk(section: &Section, object: &Field, verdict: Verdict, api_server: bool) {
    let holds = |exception: &&Exception| exception.verdict == verdict && !(api_server && exception.manifests_only);
    for exception in section.exceptions.iter().filter(holds) {
        for field in exception.fields.iter().filter_map(|name| object.filled(name)) {
            exception.apply(&field);
        }
    }
    for (inner, field) in section.nested.iter().filter_map(|(name, inner)| Some((inner, object.present(name)?))) {
        match field.json().is_array() {
            true => field.items().for_each(|item| walk(inner, &item, verdict, api_server)),
            false => walk(inner, &field, verdict, api_server),
        }
    }
}

impl Exception {
    const fn in_manifests(self) -> Self {
        Self { manifests_only: true, ..self }
    }

    fn apply(&self, field: &Field) {
        let value = field.json();
        let text = || value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let applies = match self.when {
            When::Set => true,
            When::NotEmpty => field.entries().next().is_some(),
            When::Is(refused) => text() == refused,
            When::IsNot(allowed) => !allowed.contains(&text().as_str()),
            When::Unless(_, is_fine) => !is_fine(field),
            When::Keys(_, is_meant) => {
                let meant = field.entries().filter(|(key, value)| is_meant(key) && value.text() != "0");
                return meant.for_each(|(_, value)| value.fail(self.message()));
            }
        };
        if applies {
            field.fail(self.message());
        }
    }

    fn message(&self) -> String {
        format!("{}: {}", if self.verdict == Verdict::Refused { "not supported" } else { "ignored" }, self.reason)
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

/// `128m` is valid, and an eighth of a byte.
fn fractional_bytes(spec: &Field) {
    let resources = spec.each("initContainers").chain(spec.each("containers")).map(|it| it.get("resources"));
    for amount in resources.flat_map(|it| ["limits", "requests"].map(|list| it.get(list).get("memory"))) {
        let is_fraction = amount.text().parse().is_ok_and(|it: Quantity| !it.is_multiple_of(Quantity::from_bytes(1)));
        if let Some(number) = amount.text().strip_suffix('m').filter(|it| is_fraction && it.len() <= 6) {
            amount.fail(format!("\"m\" is a thousandth of a byte; did you mean \"{number}Mi\"?"));
        }
    }
}
