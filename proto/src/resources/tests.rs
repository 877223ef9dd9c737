use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

fn parse(text: &str) -> Resources {
    text.parse().unwrap()
}

fn disk(mebibytes: u64, more: Value) -> Resource {
    let mut all = json!({"name": "disk", "type": "SCALAR", "scalar": {"value": mebibytes}});
    all.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    serde_json::from_value(all).unwrap()
}

fn one(resource: Resource) -> Resources {
    vec![resource].into()
}

#[test]
fn fractions_do_not_drift() {
    let tenth = parse("cpus:0.1");
    let mut all: Resources = std::iter::repeat_n(&tenth, 30).sum();
    assert_eq!(all.to_vec()[0].scalar.unwrap().value, 3.0);
    (0..30).for_each(|_| all = all.checked_sub(&tenth).unwrap());
    assert!(all.is_empty());
    assert_eq!(parse("cpus:0.0004;mem:0.0006").to_string(), "mem:0.001");
}

#[test]
fn only_resources_of_the_same_kind_merge() {
    let all = parse("cpus:1;cpus(a):2;ports:[1-2];os:{x}") + parse("cpus(*):0.5;ports:[3-4,9-9];os:{x,y}");
    assert_eq!(all.to_string(), "cpus:1.5; cpus(a):2; ports:[1-4, 9-9]; os:{x, y}");
    assert_eq!(parse(&all.to_string()), all);
    assert_eq!(all.scalar(CPUS), Scalar::from_milli(3500));
    assert!(all.contains(&parse("cpus(a):2;ports:[2-3];os:{y}")));
    for missing in ["cpus:2", "cpus(b):1", "ports:[4-5]", "os:{z}", "mem:1"] {
        assert!(!all.contains(&parse(missing)), "{missing}");
    }
    assert!(!all.allocated_to("a").contains(&parse("cpus:1")));
    assert_eq!((all.allocated_to("a") + all.allocated_to("b")).unallocated(), all.clone() + &all);
    assert_eq!(all - parse("cpus:9;ports:[2-9];os:{x}"), parse("os:{y};ports:[1-1];cpus(a):2"));
}

#[test]
fn both_formats_of_a_reservation_are_the_same_resource() {
    let labels = |keys: [&str; 2]| json!({"labels": keys.map(|key| json!({"key": key}))});
    let old = disk(5, json!({"role": "a", "reservation": {"principal": "p", "labels": labels(["x", "y"])}}));
    let stack = |principal| json!({"reservations": [{"type": "DYNAMIC", "role": "a", "principal": principal, "labels": labels(["y", "x"])}]});
    assert_eq!(one(old.clone()), one(disk(5, stack("p"))));
    assert_ne!(one(old), one(disk(5, stack("q"))));

    let mut both = disk(5, stack("p"));
    both.add_legacy_fields();
    assert_eq!((both.role(), both.reservation.as_ref().unwrap().principal()), ("a", "p"));
    assert_eq!(both.validate(), Ok(()));
}

#[test]
fn volumes_and_whole_disks_are_never_split_merged_or_taken() {
    let volume = |size, path| {
        disk(size, json!({"disk": {"persistence": {"id": "v"}, "volume": {"mode": "RW", "container_path": path}}}))
    };
    let mount = |size| disk(size, json!({"disk": {"source": {"type": "MOUNT", "mount": {"root": "/m"}}}}));
    let mut all = Resources::from(vec![volume(10, "a"), mount(20), mount(20), disk(5, json!({}))]);
    assert_eq!(all.iter().count(), 4);
    assert!(all.contains(&one(volume(10, "elsewhere"))));
    assert!(!all.contains(&one(volume(9, "a"))) && !all.contains(&one(mount(19))));
    assert!(!all.contains(&vec![volume(10, "a"), volume(10, "a")].into()));
    assert_eq!(all.take_scalar(DISK, Scalar::from_whole(6)), None);
}

#[test]
fn taking_uses_reservations_first_and_is_all_or_nothing() {
    let mut offer = parse("cpus:2;cpus(a):1;ports:[1-5];ports(a):[6-9]").allocated_to("a");
    assert_eq!(offer.take_scalar(CPUS, Scalar::from_milli(3001)), None);
    assert_eq!(offer.take_ranges(PORTS, &(9..=10).into()), None);
    assert_eq!(offer.take_scalar(CPUS, Scalar::from_milli(1500)), Some(parse("cpus(a):1;cpus:0.5").allocated_to("a")));
    assert_eq!(offer.take_ranges(PORTS, &(5..=6).into()), Some(parse("ports:[5-5];ports(a):[6-6]").allocated_to("a")));
    assert_eq!(offer, parse("cpus:1.5;ports:[1-4];ports(a):[7-9]").allocated_to("a"));
}

#[test]
fn bad_text_is_refused_with_the_entry_and_the_cause() {
    for (text, cause) in [
        ("cpus", "name:value"),
        ("cpus:1;mem:2GB", "\"mem:2GB\": the value must be a number"),
        ("cpus:-1", "value < 0"),
        ("cpus:inf", "must be a number"),
        ("cpus(a:1", "closing"),
        ("cpus(..):1", "not a role"),
        ("ports:[9-1]", "low-high"),
        ("ports:[1-2", "brackets"),
        ("os:{a,a}", "duplicated"),
        ("x:1;x:[1-2]", "different types"),
        ("[{}]", "Missing required fields: name"),
    ] {
        let refusal = parse_resources(text).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{text}: {refusal}");
    }
}

#[test]
fn a_reservation_that_mesos_refuses_is_invalid() {
    let stack = |steps: &[(&str, &str)]| json!({"reservations": Vec::from_iter(steps.iter().map(|(kind, role)| json!({"type": kind, "role": role})))});
    assert_eq!(disk(1, stack(&[("STATIC", "a"), ("DYNAMIC", "a/b")])).validate(), Ok(()));
    for more in [
        stack(&[("DYNAMIC", "*")]),
        stack(&[("UNKNOWN", "a")]),
        stack(&[("STATIC", "a"), ("STATIC", "a/b")]),
        stack(&[("STATIC", "a"), ("DYNAMIC", "ab")]),
        json!({"role": "b", "reservations": [{"type": "STATIC", "role": "a"}]}),
        json!({"reservation": {"principal": "p"}}),
        json!({"shared": {}}),
    ] {
        assert!(disk(1, more.clone()).validate().is_err(), "{more}");
    }
}

#[test]
fn attributes_get_their_type_from_their_text() {
    assert_eq!(
        json!(parse_attributes("rack:r:1;gen:3;slots:[1-4]").unwrap()),
        json!([
            {"name": "rack", "type": "TEXT", "text": {"value": "r:1"}},
            {"name": "gen", "type": "SCALAR", "scalar": {"value": 3.0}},
            {"name": "slots", "type": "RANGES", "ranges": {"range": [{"begin": 1, "end": 4}]}},
        ])
    );
    for text in ["rack", ":x", "rack:", "os:{a}"] {
        assert!(parse_attributes(text).is_err(), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn ranges_agree_with_sets_of_numbers(
        a in prop::collection::vec((0..30u64, 0..30u64), 0..5),
        b in prop::collection::vec((0..30u64, 0..30u64), 0..5),
        base in prop::sample::select(vec![0, u64::MAX - 29]),
    ) {
        let [(a, set_a), (b, set_b)] = [a, b].map(|spans| {
            let spans = spans.iter().map(|(begin, end)| base + begin..=base + end);
            (Ranges::from_iter(spans.clone()), BTreeSet::from_iter(spans.flatten()))
        });
        prop_assert_eq!(BTreeSet::from_iter(a.numbers()), set_a.clone());
        prop_assert_eq!(a.union(&b), Ranges::from_iter(&set_a | &set_b));
        prop_assert_eq!(a.difference(&b), Ranges::from_iter(&set_a - &set_b));
        prop_assert_eq!(a.intersection(&b), Ranges::from_iter(&set_a & &set_b));
        prop_assert!((base..=base + 29).all(|number| a.contains(number) == set_a.contains(&number)));
    }
}
