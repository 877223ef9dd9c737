use std::collections::BTreeMap;
use std::fmt::Write;

use k8s_openapi::api::core::v1::PodSpec;
use serde::de::value::{Error, StrDeserializer};
use serde::de::{Deserialize, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::json;

use super::*;

/// The fields of a type, and theirs.
#[derive(Default)]
struct Shape(BTreeMap<&'static str, Shape>);

/// Records a shape by offering its type every field that it says it has.
struct Recorder<'a>(&'a mut Shape);

impl<'de> Deserializer<'de> for Recorder<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_i32(0)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(false)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_str("")
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(OneItem(Some(self)))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(EveryField(self.0, &[]))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_map(EveryField(self.0, if name == "ObjectMeta" { &[] } else { fields }))
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct
        enum identifier ignored_any
    }
}

struct OneItem<'a>(Option<Recorder<'a>>);

impl<'de> SeqAccess<'de> for OneItem<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.0.take().map(|recorder| seed.deserialize(recorder)).transpose()
    }
}

struct EveryField<'a>(&'a mut Shape, &'static [&'static str]);

impl<'de> MapAccess<'de> for EveryField<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        self.1.first().map(|name| seed.deserialize(StrDeserializer::new(name))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let name = self.1.split_off_first().unwrap();
        seed.deserialize(Recorder(self.0.0.entry(name).or_default()))
    }
}

fn compare(api_type: &ApiType, shape: &Shape) {
    let mut listed = Vec::from_iter(api_type.supported.split_whitespace());
    listed.extend(api_type.nested.iter().map(|(name, _)| name));
    listed.extend(api_type.exceptions.iter().flat_map(|exception| exception.fields.split_whitespace()));
    listed.sort_unstable();
    assert_eq!(listed, shape.0.keys().copied().collect::<Vec<_>>(), "the fields of {}", api_type.name);
    for name in api_type.supported.split_whitespace() {
        assert!(shape.0[name].0.is_empty(), "{}.{name} has fields of its own, which need a section", api_type.name);
    }
    api_type.nested.iter().for_each(|(name, inner)| compare(inner, &shape.0[name]));
}

#[test]
fn the_table_has_every_field_of_the_kubernetes_types_once() {
    let mut shape = Shape::default();
    PodSpec::deserialize(Recorder(&mut shape)).unwrap();
    compare(&table::POD_SPEC, &shape);
}

#[test]
fn each_enumeration_is_a_field_of_the_table() {
    fn has(api_type: &ApiType, name: &str, field: &str) -> bool {
        let exceptions = api_type.exceptions.iter().map(|exception| exception.fields);
        let mut fields = exceptions.chain([api_type.supported]).flat_map(str::split_whitespace);
        (api_type.name == name && fields.any(|it| it == field))
            || api_type.nested.iter().any(|(_, inner)| has(inner, name, field))
    }
    for (name, field, _) in unknown::ENUMERATIONS {
        assert!(has(&table::POD_SPEC, name, field), "{name}.{field}");
    }
}

fn render(api_type: &'static ApiType, seen: &mut Vec<&'static str>, page: &mut String) {
    if seen.contains(&api_type.name) {
        return;
    }
    seen.push(api_type.name);
    let code = |names: &[&str]| names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    let mut row =
        |fields: String, support: &str| writeln!(page, "| {} | {fields} | {support} |", api_type.name).unwrap();
    let nested = api_type.nested.iter().map(|(name, inner)| format!("`{name}` ({})", inner.name));
    let supported: Vec<_> = api_type.supported.split_whitespace().map(|name| code(&[name])).chain(nested).collect();
    if !supported.is_empty() {
        row(supported.join(", "), "carried out");
    }
    for exception in api_type.exceptions {
        let severity = if exception.severity == Severity::Refused { "**refused**" } else { "*warned about*" };
        let when = match exception.when {
            When::Set | When::NotEmpty => String::new(),
            When::Is(value) => format!(" if `{value}`"),
            When::IsNot(values) => format!(" unless {}", code(values).replace(", ", " or ")),
            When::Unless(condition, _) => format!(" unless {condition}"),
            When::Keys(selected, _) => format!(" for {selected}"),
        };
        let place = if exception.manifests_only { " in a manifest (carried out with an API server)" } else { "" };
        row(
            code(&Vec::from_iter(exception.fields.split_whitespace())),
            &format!("{severity}{when}{place}: {}", exception.reason),
        );
    }
    api_type.nested.iter().for_each(|(_, inner)| render(inner, seen, page));
}

#[test]
fn the_manual_shows_the_table() {
    const HEAD: &str = "| type | fields | support |\n|---|---|---|\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/pod-spec.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let mut expected = format!("{}{HEAD}", manual.split(HEAD).next().unwrap());
    render(&table::POD_SPEC, &mut Vec::new(), &mut expected);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, expected).unwrap();
    }
    assert!(manual == expected, "docs/reference/pod-spec.md is out of date; run this test with UPDATE_DOCS=1");
}

fn paths(spec: serde_json::Value) -> [Vec<String>; 2] {
    let mut pod = serde_json::from_value(json!({"spec": spec})).unwrap();
    crate::apply_defaults(&mut pod);
    let Review { refusals, warnings } = review(&pod);
    [refusals, warnings].map(|problems| problems.iter().map(|problem| problem.path.to_string()).collect())
}

#[test]
fn defaults_and_harmless_values_raise_nothing() {
    let container =
        json!({"securityContext": {"seLinuxOptions": {}}, "resources": {"limits": {"nvidia.com/gpu": "0"}}});
    let spec = json!({"containers": [container], "hostUsers": true, "volumes": [{"name": "v"}], "schedulingGates": []});
    assert_eq!(paths(spec), [[""; 0]; 2]);
}

#[test]
fn each_unsupported_field_is_named() {
    let [refusals, warnings] = paths(json!({
        "containers": [{"restartPolicy": "Always", "ports": [{"hostIP": "localhost"}, {"hostIP": "::1"}]}],
        "initContainers": [{"restartPolicy": "Always"}, {"resources": {"requests": {"a.io/gpu": "1", "nvidia.com/gpu": "1"}}}],
        "resourceClaims": [{"name": "a"}],
        "priorityClassName": "high",
        "volumes": [{"name": "a"}, {"name": "b", "nfs": {}}],
    }));
    let gpu = r#"spec.initContainers[1].resources.requests["nvidia.com/gpu"]"#;
    assert_eq!(refusals, ["spec.resourceClaims", "spec.containers[0].ports[0].hostIP", gpu, "spec.volumes[1].nfs"]);
    assert_eq!(warnings, ["spec.priorityClassName"]);
}

#[test]
fn a_relative_host_path_is_refused_and_millibytes_are_warned_about() {
    let [refusals, warnings] = paths(json!({
        "containers": [{"resources": {"requests": {"memory": "128m"}}}, {"resources": {"limits": {"memory": "1.1Gi"}}}],
        "volumes": [{"name": "a", "hostPath": {"path": "./data"}}, {"name": "b", "hostPath": {"path": "/data"}}],
        "resources": {"limits": {"memory": "256m"}},
        "overhead": {"memory": "120m"},
    }));
    assert_eq!(refusals, ["spec.volumes[0].hostPath.path"]);
    assert_eq!(
        warnings,
        ["spec.containers[0].resources.requests.memory", "spec.resources.limits.memory", "spec.overhead.memory"]
    );
}
