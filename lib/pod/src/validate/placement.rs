//! Scheduling fields: node selectors, affinity, tolerations and topology spread.

use std::collections::BTreeSet;

use super::metadata::labels;
use super::syntax::{DNS_LABEL, DNS_SUBDOMAIN, LABEL_VALUE, QUALIFIED_NAME};
use crate::field::{Check, Field};
use crate::toleration::decimal_integer;

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub(super) fn check(spec: &Field) {
    spec.get("nodeName").must_be(&DNS_SUBDOMAIN);
    spec.get("priorityClassName").must_be(&DNS_SUBDOMAIN);
    spec.get("preemptionPolicy").one_of(&["PreemptLowerPriority", "Never"]);
    labels(&spec.get("nodeSelector"));
    spec.get("schedulingGates").unique_by("name");
    spec.each("schedulingGates").for_each(|gate| gate.get("name").must_be(&QUALIFIED_NAME));
    if spec.non_empty("schedulingGates").is_some() {
        spec.forbid("nodeName", "while the pod has schedulingGates");
    }
    spec.each("tolerations").for_each(|each| toleration(&each));
    spread(spec);

    let affinity = spec.get("affinity");
    node_affinity(&affinity.get("nodeAffinity"));
    for rules in [affinity.get("podAffinity"), affinity.get("podAntiAffinity")] {
        rules.each(REQUIRED).for_each(|term| pod_term(&term));
        for weighted in rules.each(PREFERRED) {
            weighted.get("weight").within(1..=100);
            pod_term(&weighted.get("podAffinityTerm"));
        }
    }
}

fn toleration(toleration: &Field) {
    toleration.non_empty("key").must_be(&QUALIFIED_NAME);
    toleration.non_empty("effect").one_of(&["NoSchedule", "PreferNoSchedule", "NoExecute"]);
    let operator = toleration.get("operator");
    operator.one_of(&["", "Equal", "Exists", "Lt", "Gt"]);
    if operator.text() == "Exists" {
        toleration.forbid("value", "when operator is Exists");
    } else if toleration.get("key").is_empty() {
        operator.fail("must be Exists when there is no key");
    } else if matches!(operator.text(), "Lt" | "Gt") {
        let value = toleration.get("value");
        let is_integer = decimal_integer(value.text()).is_some();
        value.fail_if(!is_integer, "must be an integer with no leading zero when operator is Lt or Gt");
    } else {
        toleration.get("value").must_be(&LABEL_VALUE);
    }
    let is_misplaced = toleration.has("tolerationSeconds") && toleration.get("effect").text() != "NoExecute";
    toleration.get("effect").fail_if(is_misplaced, "must be NoExecute when tolerationSeconds is set");
}

fn node_affinity(affinity: &Field) {
    if let Some(selector) = affinity.present(REQUIRED) {
        selector.required("nodeSelectorTerms");
        for term in selector.each("nodeSelectorTerms") {
            node_term(&term);
            let values = term.each("matchExpressions").flat_map(|expression| expression.each("values"));
            values.for_each(|value| value.must_be(&LABEL_VALUE));
        }
    }
    for weighted in affinity.each(PREFERRED) {
        weighted.get("weight").within(1..=100);
        node_term(&weighted.get("preference"));
    }
}

fn node_term(term: &Field) {
    for each in term.each("matchExpressions") {
        expression(&each, &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]);
    }
    for each in term.each("matchFields") {
        each.get("key").one_of(&["metadata.name"]);
        each.get("operator").one_of(&["In", "NotIn"]);
        single_value(&each);
        each.each("values").for_each(|value| value.must_be(&DNS_SUBDOMAIN));
    }
}

fn expression(expression: &Field, operators: &[&str]) {
    expression.get("key").must_be(&QUALIFIED_NAME);
    expression.get("operator").one_of(operators);
    match expression.get("operator").text() {
        "In" | "NotIn" => drop(expression.required("values")),
        "Exists" | "DoesNotExist" => expression.forbid("values", "with this operator"),
        "Gt" | "Lt" => single_value(expression),
        _ => {}
    }
}

fn single_value(expression: &Field) {
    expression.get("values").fail_if(expression.each("values").count() != 1, "must have exactly one value");
}

fn label_selector(selector: &Field) {
    labels(&selector.get("matchLabels"));
    for each in selector.each("matchExpressions") {
        expression(&each, &["In", "NotIn", "Exists", "DoesNotExist"]);
        each.each("values").for_each(|value| value.must_be(&LABEL_VALUE));
    }
}

fn pod_term(term: &Field) {
    term.required("topologyKey").must_be(&QUALIFIED_NAME);
    label_selector(&term.get("labelSelector"));
    label_selector(&term.get("namespaceSelector"));
    term.each("namespaces").for_each(|name| name.must_be(&DNS_LABEL));
    label_keys(term, "matchLabelKeys");
    label_keys(term, "mismatchLabelKeys");
    let mismatched: BTreeSet<_> = term.each("mismatchLabelKeys").map(|key| key.text()).collect();
    for key in term.each("matchLabelKeys").filter(|key| mismatched.contains(key.text())) {
        key.fail("is also in mismatchLabelKeys");
    }
}

fn label_keys(term: &Field, name: &'static str) {
    term.each(name).for_each(|key| key.must_be(&QUALIFIED_NAME));
    if !term.has("labelSelector") {
        term.forbid(name, "without a labelSelector");
    }
}

fn spread(spec: &Field) {
    let mut seen = BTreeSet::new();
    for constraint in spec.each("topologySpreadConstraints") {
        constraint.get("maxSkew").at_least(1);
        constraint.required("topologyKey");
        let when_unsatisfiable = constraint.get("whenUnsatisfiable");
        when_unsatisfiable.one_of(&["DoNotSchedule", "ScheduleAnyway"]);
        let is_repeat = !seen.insert((constraint.get("topologyKey").text(), when_unsatisfiable.text()));
        constraint.fail_if(is_repeat, "has the topologyKey and whenUnsatisfiable of an earlier constraint");
        constraint.get("minDomains").at_least(1);
        if when_unsatisfiable.text() != "DoNotSchedule" {
            constraint.forbid("minDomains", "unless whenUnsatisfiable is DoNotSchedule");
        }
        constraint.get("nodeAffinityPolicy").one_of(&["Honor", "Ignore"]);
        constraint.get("nodeTaintsPolicy").one_of(&["Honor", "Ignore"]);
        label_selector(&constraint.get("labelSelector"));
        label_keys(&constraint, "matchLabelKeys");
    }
}
