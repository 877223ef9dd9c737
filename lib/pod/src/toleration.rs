//! Whether a toleration matches a taint.

use k8s_openapi::api::core::v1;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Toleration {
    /// An empty key or effect matches any.
    key: Box<str>,
    effect: Box<str>,
    values: Values,
}

/// The taint values that a toleration's operator accepts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Values {
    Any,
    Equal(Box<str>),
    LessThan(i64),
    GreaterThan(i64),
    /// The operator is unknown, or compares with something that is not an integer.
    None,
}

impl Toleration {
    pub fn new(toleration: &v1::Toleration) -> Self {
        let text = |field: &Option<String>| Box::<str>::from(field.as_deref().unwrap_or_default());
        let value = text(&toleration.value);
        let values = match toleration.operator.as_deref().unwrap_or_default() {
            "" | "Equal" => Values::Equal(value),
            "Exists" => Values::Any,
            "Lt" => decimal_integer(&value).map_or(Values::None, Values::LessThan),
            "Gt" => decimal_integer(&value).map_or(Values::None, Values::GreaterThan),
            _ => Values::None,
        };
        Self { key: text(&toleration.key), effect: text(&toleration.effect), values }
    }

    pub fn tolerates(&self, key: &str, value: &str, effect: &str) -> bool {
        (self.key.is_empty() || *self.key == *key)
            && (self.effect.is_empty() || *self.effect == *effect)
            && match &self.values {
                Values::Any => true,
                Values::Equal(own) => **own == *value,
                Values::LessThan(bound) => decimal_integer(value).is_some_and(|value| value < *bound),
                Values::GreaterThan(bound) => decimal_integer(value).is_some_and(|value| value > *bound),
                Values::None => false,
            }
    }
}

/// Whether any of the pod's tolerations matches the taint.
pub fn tolerates(spec: &v1::PodSpec, key: &str, value: &str, effect: &str) -> bool {
    spec.tolerations.iter().flatten().any(|it| Toleration::new(it).tolerates(key, value, effect))
}

/// Kubernetes takes only the canonical spelling: no plus sign, and no leading zero.
pub(crate) fn decimal_integer(text: &str) -> Option<i64> {
    text.parse().ok().filter(|number: &i64| number.to_string() == text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn tolerated<const N: usize>(operator: &str, own: &str, values: [&str; N]) -> [bool; N] {
        let toleration = serde_json::from_value(json!({"key": "k", "operator": operator, "value": own})).unwrap();
        values.map(|value| Toleration::new(&toleration).tolerates("k", value, "NoSchedule"))
    }

    #[test]
    fn lt_and_gt_compare_the_taints_value_with_the_tolerations() {
        assert_eq!(tolerated("Gt", "900", ["950", "900", "1000", "99"]), [true, false, true, false]);
        assert_eq!(tolerated("Lt", "900", ["950", "900", "99", "-1"]), [false, false, true, true]);
    }

    #[test]
    fn only_canonical_integers_are_compared() {
        assert_eq!(tolerated("Gt", "1", ["", "x", "2.5", "02", "+2", "9223372036854775808"]), [false; 6]);
        assert_eq!(tolerated("Gt", "01", ["2", "01"]), [false; 2]);
    }

    #[test]
    fn an_unknown_operator_tolerates_nothing() {
        assert_eq!(tolerated("Matches", "a", ["a", ""]), [false; 2]);
        assert_eq!(tolerated("", "a", ["a", ""]), [true, false]);
    }
}
