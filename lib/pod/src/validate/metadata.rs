//! Names, labels and annotations.

use super::syntax::{ANNOTATION_KEY, DNS_LABEL, DNS_SUBDOMAIN, LABEL_VALUE, NAME_PREFIX, QUALIFIED_NAME};
use crate::field::{Check, Field};

const MAX_ANNOTATION_BYTES: usize = 256 << 10;

pub(super) fn check(metadata: &Field) {
    metadata.required("name").must_be(&DNS_SUBDOMAIN);
    metadata.non_empty("generateName").must_be(&NAME_PREFIX);
    metadata.non_empty("namespace").must_be(&DNS_LABEL);
    labels(&metadata.get("labels"));
    annotations(&metadata.get("annotations"));
    metadata.each("finalizers").for_each(|name| name.must_be(&QUALIFIED_NAME));
    for owner in metadata.each("ownerReferences") {
        for name in ["apiVersion", "kind", "name", "uid"] {
            owner.required(name);
        }
    }
    if let Some(second) = metadata.each("ownerReferences").filter(|owner| owner.get("controller").is_true()).nth(1) {
        second.fail("only one owner may be the controller");
    }
}

pub(super) fn labels(labels: &Field) {
    for (key, value) in labels.entries() {
        value.check_text(key, &QUALIFIED_NAME);
        value.must_be(&LABEL_VALUE);
    }
}

fn annotations(annotations: &Field) {
    for (key, value) in annotations.entries() {
        value.check_text(key, &ANNOTATION_KEY);
        let is_plain_number = || value.text().parse::<i32>().is_ok_and(|cost| cost.to_string() == value.text());
        if key == "controller.kubernetes.io/pod-deletion-cost" && !is_plain_number() {
            value.fail("must be a 32-bit integer");
        }
    }
    if annotations.entries().map(|(key, value)| key.len() + value.text().len()).sum::<usize>() > MAX_ANNOTATION_BYTES {
        annotations.fail("may hold at most 256 KiB in all");
    }
}
