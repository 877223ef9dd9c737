//! Framework messages. Mesos may drop any, so the scheduler repeats a request until it gets a response, and the
//! executor may get one many times and in any order.

use mesolet_pod::PodBundle;
use serde::{Deserialize, Serialize};

use crate::envelope::{deserialize_bundle, serialize_bundle};
use crate::{EncodedKubeletConfig, Error, SecretPolicy, TaskId, versioned};

/// Write it only with [`Self::encode`], which checks its Secrets and its size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Changes a running pod and its referenced objects in place. The highest revision wins; the envelope's is 0.
    Update {
        task: TaskId,
        revision: u64,
        #[serde(serialize_with = "serialize_bundle", deserialize_with = "deserialize_bundle")]
        bundle: PodBundle,
    },
    /// Replaces the kubelet's settings without an upgrade. Schedulers send [`Self::Upgrade`] instead, but this is part
    /// of the released format.
    Configure(EncodedKubeletConfig),
    /// Asks whether the executor runs this release. With `begin`, it upgrades if it does not.
    Upgrade { release: Release, begin: bool },
}

/// A request that a newer one has superseded is answered as if it had been carried out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExecutorResponse {
    /// Answers [`Request::Update`].
    Updated { task: TaskId, revision: u64, refusal: Option<String> },
    /// Answers [`Request::Configure`].
    Configured { generation: u64, refusal: Option<String> },
    #[serde(rename = "standing")]
    UpgradeStatus(UpgradeStatus),
    /// The request could not be decoded. The scheduler keeps repeating it, since this does not say which one it was.
    NotUnderstood { cause: String },
}

/// Wraps the body in a key, so that a later version can add top-level fields.
#[derive(Serialize, Deserialize)]
struct Message<T> {
    message: T,
}

impl Request {
    pub fn encode(&self, secrets: SecretPolicy) -> Result<Vec<u8>, Error> {
        if let Self::Update { bundle, .. } = self {
            secrets.check(bundle)?;
        }
        versioned::encode_within_limit("the update", &Message { message: self })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        Ok(versioned::decode::<Message<_>>("the scheduler's message", bytes)?.message)
    }
}

impl ExecutorResponse {
    pub fn encode(&self) -> Vec<u8> {
        versioned::encode(&Message { message: self })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        Ok(versioned::decode::<Message<_>>("the executor's message", bytes)?.message)
    }

    /// Whether the scheduler can stop repeating `request`.
    pub fn is_response_to(&self, request: &Request) -> bool {
        match (self, request) {
            (Self::Updated { task, revision, .. }, Request::Update { task: asked, revision: wanted, .. }) => {
                task == asked && revision >= wanted
            }
            (Self::Configured { generation, .. }, Request::Configure(settings)) => *generation >= settings.generation,
            (Self::UpgradeStatus(it), Request::Upgrade { release, .. }) => it.generation >= release.settings.generation,
            _ => false,
        }
    }
}

/// The program, flags and settings that an upgrade can replace under running pods. Its settings' generation identifies
/// it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    pub origin: Origin,
    /// The program must have one of these, in lower-case hex.
    pub sha256: Vec<String>,
    /// The flags of `mesolet executor`. A running one keeps those that cannot change.
    pub args: Vec<String>,
    pub settings: EncodedKubeletConfig,
    /// How long the new child has to pass its trial: the scheduler's `--upgrade-timeout`.
    #[serde(rename = "patience_seconds")]
    pub timeout_seconds: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Url(String),
    /// On the agent.
    Path(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UpgradeStatus {
    /// The generation of the release that the scheduler asked about.
    pub generation: u64,
    /// The version of the program that the executor runs.
    pub version: String,
    pub sha256: String,
    pub state: UpgradeState,
    pub detail: Option<String>,
    /// The program runs [service tasks](crate::service).
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub serves_load_balancers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UpgradeState {
    Current,
    /// It waits to be told to begin.
    Outdated,
    Upgrading,
    /// It could not begin, and has changed nothing. It may be told again.
    Blocked,
    /// The new child did not come up. The executor will not try this generation again.
    RolledBack,
    /// From a later version.
    #[serde(other)]
    Unknown,
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUESTS: [&str; 3] = [
        concat!(
            r#"{"version":1,"message":{"update":{"task":"a.b.u.00000001.v1","revision":5,"#,
            r#""bundle":{"uid":"u","pod":{"apiVersion":"v1","kind":"Pod","metadata":{"name":"b","uid":"u"}}}}}}"#,
        ),
        r#"{"version":1,"message":{"configure":{"generation":5,"flags":{"max-pods":"9"}}}}"#,
        concat!(
            r#"{"version":1,"message":{"upgrade":{"release":{"origin":{"url":"http://s/m"},"sha256":["0a"],"#,
            r#""args":["--a=b"],"settings":{"generation":5,"flags":{}},"patience_seconds":120},"begin":true}}}"#,
        ),
    ];
    const ANSWERS: [&str; 4] = [
        r#"{"version":1,"message":{"updated":{"task":"a.b.u.00000001.v1","revision":5,"refusal":null}}}"#,
        r#"{"version":1,"message":{"configured":{"generation":5,"refusal":"no"}}}"#,
        concat!(
            r#"{"version":1,"message":{"standing":{"generation":5,"version":"0.1.0","sha256":"0a","#,
            r#""state":"rolled_back","detail":"why"}}}"#,
        ),
        r#"{"version":1,"message":{"not_understood":{"cause":"why"}}}"#,
    ];

    #[test]
    fn version_1_reads_and_is_what_is_written() {
        for stored in REQUESTS {
            assert_eq!(
                Request::decode(stored.as_bytes()).unwrap().encode(SecretPolicy::Refuse).unwrap(),
                stored.as_bytes()
            );
        }
        for stored in ANSWERS {
            assert_eq!(ExecutorResponse::decode(stored.as_bytes()).unwrap().encode(), stored.as_bytes());
        }
    }

    #[test]
    fn a_later_executors_state_and_fields_do_not_spoil_its_answer() {
        let later = ANSWERS[2].replace(r#""rolled_back""#, r#""pondering","more":[1]"#);
        let Ok(ExecutorResponse::UpgradeStatus(upgrade_status)) = ExecutorResponse::decode(later.as_bytes()) else {
            panic!("not understood")
        };
        assert_eq!((upgrade_status.state, upgrade_status.version.as_str()), (crate::UpgradeState::Unknown, "0.1.0"));
    }

    #[test]
    fn an_answer_settles_its_own_request_and_no_later_one() {
        for (asked, request) in REQUESTS.iter().enumerate() {
            let later = Request::decode(request.replace(":5", ":6").as_bytes()).unwrap();
            let request = Request::decode(request.as_bytes()).unwrap();
            for (answered, answer) in ANSWERS.iter().enumerate() {
                let answer = ExecutorResponse::decode(answer.as_bytes()).unwrap();
                assert_eq!(answer.is_response_to(&request), asked == answered);
                assert!(!answer.is_response_to(&later));
            }
        }
    }
}
