use mesolet_proto::v1::scheduler::{Call, Event};
use mesolet_proto::v1::{CommandInfo, ContainerId, Label, Resource, TaskInfo, TaskStatus, TimeInfo, value};
use mesolet_proto::{DecodeError, Encoding, Message};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn from_json<M: Message>(value: &Value) -> Result<M, DecodeError> {
    Encoding::Json.decode(value.to_string().as_bytes())
}

fn to_json(message: &impl Message) -> Value {
    serde_json::from_slice(&Encoding::Json.encode(message)).unwrap()
}

fn task() -> Value {
    json!({
        "name": "",
        "task_id": {"value": "t"},
        "agent_id": {"value": "a"},
        "data": "AP8=",
        "resources": [{"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 0, "end": u64::MAX}]}}],
        "max_completion_time": {"nanoseconds": i64::MIN},
        "limits": {"cpus": {"value": "Infinity"}, "mem": {"value": 0.0}, "": {"value": 0.1}},
    })
}

#[test]
fn json_is_written_and_read_as_mesos_does() {
    let message: TaskInfo = from_json(&task()).unwrap();
    assert_eq!((message.data(), message.limits["cpus"].value), (&[0, 255][..], f64::INFINITY));
    assert_eq!(to_json(&message), task());
    assert_eq!(Encoding::Protobuf.decode(&Encoding::Protobuf.encode(&message)), Ok(message));
    assert_eq!(from_json(&json!({"nanoseconds": "-12"})), Ok(TimeInfo { nanoseconds: -12 }));
    assert_eq!(from_json(&json!({"value": 2})), Ok(value::Scalar { value: 2.0 }));
}

#[test]
fn defaults_show_on_the_wire_but_not_in_storage() {
    assert_eq!(to_json(&CommandInfo::default()), json!({"shell": true}));
    assert_eq!(json!(CommandInfo::default()), json!({}));
    assert_eq!((Resource::default().role(), to_json(&Resource::default()).get("role")), ("*", None));
}

#[test]
fn unknown_fields_and_enum_values_are_skipped() {
    let call = json!({"type": "FROM_THE_FUTURE", "frameworkId": {"value": "f"}, "future": [1], "kill": null});
    assert_eq!(from_json(&call), Ok(Call::default()));

    let mut bytes = Encoding::Protobuf.encode(&TaskStatus { reason: Some(999), ..TaskStatus::default() });
    // Fields 100 to 103: a varint, 32 bits, bytes, and an empty group.
    bytes.extend(b"\xa0\x06\x01\xad\x06abcd\xb2\x06\x02ab\xbb\x06\xbc\x06");
    assert_eq!(Encoding::Protobuf.decode(&bytes), Ok(TaskStatus::default()));
}

#[test]
fn a_missing_required_field_is_named_in_both_encodings() {
    let missing = Err(DecodeError::MissingField("kill.task_id".to_owned()));
    assert_eq!(from_json::<Call>(&json!({"type": "KILL", "kill": {}})), missing);
    assert_eq!(Encoding::Protobuf.decode::<Call>(b"\x10\x06\x32\x00"), missing);
    let unknown_state = json!({"task_id": {"value": "t"}, "state": "TASK_FROM_THE_FUTURE"});
    assert_eq!(from_json::<TaskStatus>(&unknown_state), Err(DecodeError::MissingField("state".to_owned())));
}

#[test]
fn a_value_of_the_wrong_type_is_refused_by_name() {
    for (field, value) in [("name", json!(1)), ("data", json!("!")), ("task_id", json!("t")), ("name", json!(["a"]))] {
        let mut task = task();
        task[field] = value;
        assert!(from_json::<TaskInfo>(&task).unwrap_err().to_string().contains(field), "{task}");
    }
}

#[test]
fn a_string_that_is_not_utf8_is_read_with_replacement_characters() {
    assert_eq!(Encoding::Protobuf.decode::<Label>(b"\x0a\x02a\xff").unwrap().key, "a\u{fffd}");
}

#[test]
fn endless_nesting_is_refused() {
    let nested = (0..150)
        .fold(ContainerId::new("c"), |parent, _| ContainerId { value: "c".into(), parent: Some(parent.into()) });
    for encoding in [Encoding::Protobuf, Encoding::Json] {
        assert!(matches!(encoding.decode::<ContainerId>(&encoding.encode(&nested)), Err(DecodeError::Malformed(_))));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_message_is_refused_or_read_consistently(at: prop::sample::Index, byte: u8) {
        let status = json!({"task_id": {"value": "t"}, "state": "TASK_FAILED", "reason": "REASON_GC_ERROR", "data": "AP8="});
        let mut bytes = Encoding::Protobuf.encode(&from_json::<Event>(&json!({"update": {"status": status}})).unwrap());
        *at.get_mut(&mut bytes) = byte;
        if let Ok(event) = Encoding::Protobuf.decode::<Event>(&bytes) {
            prop_assert_eq!(serde_json::from_value::<Event>(json!(event)).unwrap(), event);
        }
    }
}
