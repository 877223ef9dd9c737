//! A task's ID. A status from reconciliation carries nothing else of the task, so the ID must identify the pod.

use std::fmt;
use std::str::FromStr;

use mesolet_pod::{NamespacedName, PodUid};
use mesolet_proto::{MAX_ID_BYTES, v1};
use serde::{Deserialize, Serialize};

const MAX_NAMESPACE_BYTES: usize = 63;

/// Spelt `NAMESPACE.NAME.UID.NONCE.v1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct TaskId {
    uid: PodUid,
    nonce: u32,
    name: NamespacedName,
}

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("{0:?} is not the ID of a mesolet task, which is NAMESPACE.NAME.UID.NONCE.v1")]
pub struct ForeignTaskId(String);

/// The ID of a task that has no pod.
pub(crate) fn podless(name: &str, random: u64) -> v1::TaskId {
    v1::TaskId::new(format!("{name}-{random:016x}"))
}

/// A pod's task ID may begin with the same name, as its namespace, but it always has dots.
pub(crate) fn is_podless(name: &str, id: &v1::TaskId) -> bool {
    id.as_str().starts_with(name) && !id.as_str().contains('.')
}

impl TaskId {
    /// `nonce` is random, so that no two launches of one pod share an ID.
    pub fn new(uid: PodUid, name: &NamespacedName, nonce: u32) -> Self {
        let namespace = sanitize(&name.namespace.replace('.', "-"), MAX_NAMESPACE_BYTES);
        let mut id = Self { uid, nonce, name: NamespacedName { namespace, name: String::new() } };
        id.name.name = sanitize(&name.name, MAX_ID_BYTES - id.to_string().len());
        id
    }

    pub fn uid(&self) -> &PodUid {
        &self.uid
    }

    /// A long name is truncated.
    pub fn name(&self) -> &NamespacedName {
        &self.name
    }

    pub fn to_mesos(&self) -> v1::TaskId {
        v1::TaskId::new(self.to_string())
    }
}

fn sanitize(text: &str, max_bytes: usize) -> String {
    text.chars().map(|c| if c.is_ascii_alphanumeric() || c == '.' { c } else { '-' }).take(max_bytes).collect()
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}.{:08x}.v1", self.name.namespace, self.name.name, self.uid, self.nonce)
    }
}

impl FromStr for TaskId {
    type Err = ForeignTaskId;

    fn from_str(text: &str) -> Result<Self, ForeignTaskId> {
        let parse = || {
            let (rest, nonce) = text.strip_suffix(".v1")?.rsplit_once('.')?;
            let (rest, uid) = rest.rsplit_once('.')?;
            let (namespace, name) = rest.split_once('.')?;
            let name = NamespacedName { namespace: namespace.to_owned(), name: name.to_owned() };
            Some(Self::new(PodUid::new(uid).ok()?, &name, u32::from_str_radix(nonce, 16).ok()?))
        };
        // Only the canonical spelling is accepted, or a status would be sent under an ID that Mesos does not know.
        parse().filter(|id| id.to_string() == text).ok_or_else(|| ForeignTaskId(text.to_owned()))
    }
}

impl TryFrom<String> for TaskId {
    type Error = ForeignTaskId;

    fn try_from(text: String) -> Result<Self, ForeignTaskId> {
        text.parse()
    }
}

impl From<TaskId> for String {
    fn from(id: TaskId) -> Self {
        id.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn version_1_reads_and_is_what_is_written() {
        let name = NamespacedName { namespace: "shop".into(), name: "web.eu-1".into() };
        let id = TaskId::new(PodUid::new("u-1").unwrap(), &name, 0xbeef);
        assert_eq!(id.to_string(), "shop.web.eu-1.u-1.0000beef.v1");
        assert_eq!("shop.web.eu-1.u-1.0000beef.v1".parse(), Ok(id));
    }

    #[test]
    fn other_spellings_are_foreign() {
        for text in ["", "task-1", "a.b.u.beef.v1", "a.b.u.0000BEEF.v1", "a.b.u.0000beef.v2", "a.b/c.u.0000beef.v1"] {
            assert!(text.parse::<TaskId>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_pod_gets_an_id_that_mesos_takes_and_that_names_it(
            namespace in ".{0,80}", name in ".{0,300}", uid in "[a-z0-9-]{1,64}", nonce: u32,
        ) {
            let uid = PodUid::new(uid).unwrap();
            let id = TaskId::new(uid.clone(), &NamespacedName { namespace, name }, nonce).to_mesos();
            prop_assert_eq!(id.validate(), Ok(()));
            let read: TaskId = id.as_str().parse().unwrap();
            prop_assert_eq!((read.uid(), read.nonce), (&uid, nonce));
        }
    }
}
