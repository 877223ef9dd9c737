//! The Mesos task IDs that encode a pod's name and UID.

#![no_main]

use mesolet_contract::TaskId;
use mesolet_fuzz::with_heap_limit;
use mesolet_pod::{NamespacedName, PodUid};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(id) = with_heap_limit(4096 + 8 * text.len(), || text.parse::<TaskId>()) {
        assert_eq!(id.to_string(), text);
        assert_eq!(id.to_mesos().validate(), Ok(()));
    }

    let [namespace, uid, name] = Vec::from_iter(text.splitn(3, '.'))[..] else { return };
    let Ok(uid) = PodUid::new(uid) else { return };
    let nonce = text.bytes().fold(0_u32, |sum, byte| sum.rotate_left(8) ^ u32::from(byte));
    let id = TaskId::new(uid.clone(), &NamespacedName { namespace: namespace.into(), name: name.into() }, nonce);
    assert_eq!(id.uid(), &uid);
    assert!(id.to_string().ends_with(&format!(".{nonce:08x}.v1")));
    assert_eq!(id.to_mesos().validate(), Ok(()));
    assert_eq!(id.to_string().parse(), Ok(id));
});
