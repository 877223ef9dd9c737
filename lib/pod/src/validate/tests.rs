use serde_json::{Value, json};

use super::*;
use crate::manifest;

fn everything() -> Pod {
    manifest::parse("everything.yaml", include_bytes!("everything.yaml")).unwrap().workloads.remove(0).pod
}

#[test]
fn what_the_api_server_refuses_is_refused_at_the_right_field() {
    let good = json!(everything());
    for case in include_str!("refused.tsv").lines().filter(|line| !line.starts_with('#')) {
        let columns: Vec<_> = case.split('\t').collect();
        let (parent, key) = columns[0].rsplit_once('/').unwrap();
        let mut pod = good.clone();
        match (pod.pointer_mut(parent).unwrap(), serde_json::from_str(columns[1]).unwrap()) {
            (Value::Array(items), Value::Null) => _ = items.remove(key.parse().unwrap()),
            (Value::Array(items), value) => items[key.parse::<usize>().unwrap()] = value,
            (Value::Object(fields), Value::Null) => _ = fields.remove(&key.replace("~1", "/")),
            (object, value) => object[key.replace("~1", "/")] = value,
        }
        let step = |step: &str| if step.parse::<usize>().is_ok() { format!("[{step}]") } else { format!(".{step}") };
        let edited: String = columns[0].split('/').skip(1).map(step).collect();
        let expected_path = columns.get(2).copied().unwrap_or(&edited[1..]);
        let Err(errors) = manifest::parse("case", pod.to_string().as_bytes()) else { panic!("accepted: {case}") };
        assert!(errors.0.iter().any(|error| error.problem.path.to_string() == expected_path), "{case}: {errors}");
    }
}

#[test]
fn no_name_or_key_can_leave_a_directory() {
    let pod = json!({
        "metadata": {"name": "../a", "namespace": "../b"},
        "spec": {"containers": [{"name": "../c", "image": "a"}], "volumes": [{"name": "../d"}]},
    });
    assert_eq!(validate(&serde_json::from_value(pod).unwrap()).unwrap_err().0.len(), 4);
    let map = json!({"metadata": {"name": "m"}, "data": {"../e": "", "..data": ""}, "binaryData": {"f/g": ""}});
    let referenced_objects =
        ReferencedObjects { config_maps: vec![serde_json::from_value(map).unwrap()], secrets: vec![] };
    assert_eq!(validate_referenced_objects(&referenced_objects).unwrap_err().0.len(), 3);
}
