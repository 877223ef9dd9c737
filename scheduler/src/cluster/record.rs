//! The framework's ConfigMap: the journal, with the framework's ID and its static pods, and what else has no object.
//!
//! While a scheduler leads, its memory is the truth. A ConfigMap that is deleted, edited or restored is written again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{explain, status_code};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Mutex;
use tracing::warn;

use crate::Error;
use crate::roster::Journal;

const JOURNAL: &str = "journal.json";
pub(super) const NODES: &str = "nodes.json";
pub(super) const VOLUMES: &str = "volumes.json";
/// Of the last two. The journal has its own.
const VERSION: u32 = 1;
/// The API server's limit.
const MAX_BYTES: usize = 1 << 20;
/// A watch would need the right to list the namespace's ConfigMaps.
const POLL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Record {
    api: Api<ConfigMap>,
    namespace: String,
    name: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// As last read or written. Its version keeps two schedulers from both writing.
    stored: Option<ConfigMap>,
    data: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    generation: u64,
    has_written: bool,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

fn text<'a>(object: &'a ConfigMap, key: &str) -> Option<&'a String> {
    object.data.as_ref()?.get(key)
}

impl State {
    /// What is stored, with all that this scheduler keeps there.
    fn wanted(&self, mut object: ConfigMap) -> ConfigMap {
        object.annotations_mut().extend(self.annotations.clone());
        let data = object.data.get_or_insert_default();
        data.extend(self.data.clone());
        // Nothing may be launched without the journal, and Nodes can do without their copies.
        if data.iter().map(|(key, text)| key.len() + text.len()).sum::<usize>() > MAX_BYTES {
            data.remove(NODES);
        }
        object
    }

    /// True for a higher generation, or an equal one before our first write. A lower one was restored from a copy.
    fn is_from_another_scheduler(&self, found: &ConfigMap) -> bool {
        let is_later = |journal: Journal| {
            journal.generation > self.generation || (journal.generation == self.generation && !self.has_written)
        };
        text(found, JOURNAL) != self.data.get(JOURNAL) && Record::decode(found).is_ok_and(is_later)
    }
}

impl Record {
    pub(crate) fn new(client: Client, namespace: &str, name: &str) -> Self {
        let api = Api::namespaced(client, namespace);
        Self { api, namespace: namespace.to_owned(), name: name.to_owned(), state: Arc::default() }
    }

    pub(super) fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub(crate) fn describe(&self) -> String {
        format!("the ConfigMap {}", self.full_name())
    }

    /// `annotations` go with every write.
    pub(crate) async fn load(&self, annotations: BTreeMap<String, String>) -> Result<Journal, Error> {
        let stored = self.read().await?;
        let was_emptied = |object: &ConfigMap| {
            text(object, JOURNAL).is_none() && annotations.keys().any(|key| object.annotations().contains_key(key))
        };
        let journal =
            stored.as_ref().filter(|it| !was_emptied(it)).map_or_else(|| Ok(Journal::default()), Self::decode);
        let kept = |key: &str| Some((key.to_owned(), text(stored.as_ref()?, key)?.clone()));
        let data = [NODES, VOLUMES].into_iter().filter_map(kept).collect();
        *self.state.lock().await = State { stored, data, annotations, ..State::default() };
        journal.map_err(|cause| Error::Journal { place: self.describe(), cause })
    }

    pub(crate) fn decode(object: &ConfigMap) -> Result<Journal, String> {
        let text = text(object, JOURNAL).ok_or("mesolet did not make it; choose another --framework-name")?;
        Journal::decode_or(text.as_bytes(), "delete it, and the next scheduler takes the framework back from its Nodes")
    }

    pub(crate) async fn save(&self, journal: &Journal) -> Result<(), Error> {
        let mut state = self.state.lock().await;
        state.generation = journal.generation;
        state.data.insert(JOURNAL.to_owned(), journal.encode());
        self.write(&mut state).await
    }

    /// One that is absent or damaged is empty.
    pub(super) async fn load_key<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T, Error> {
        let Some(text) = self.state.lock().await.data.get(key).cloned() else { return Ok(T::default()) };
        let content = match serde_json::from_str::<Versioned<Value>>(&text) {
            Ok(Versioned { version: VERSION, content }) => serde_json::from_value(content),
            Ok(Versioned { version, .. }) => {
                let cause = format!("its {key} has version {version}, which needs a newer mesolet");
                return Err(Error::Journal { place: self.describe(), cause });
            }
            Err(error) => Err(error),
        };
        Ok(content.inspect_err(|error| warn!("{key} in {} is damaged: {error}", self.describe())).unwrap_or_default())
    }

    pub(super) async fn save_key(&self, key: &str, content: &impl Serialize) -> Result<(), Error> {
        let text = serde_json::to_string(&Versioned { version: VERSION, content }).expect("its keys are strings");
        let mut state = self.state.lock().await;
        state.data.insert(key.to_owned(), text);
        self.write(&mut state).await
    }

    /// Writes it again whenever it has lost anything.
    pub(super) async fn keep(self) {
        let mut reported = String::new();
        loop {
            tokio::time::sleep(POLL).await;
            let Ok(found) = self.api.get_opt(&self.name).await else { continue };
            let mut state = self.state.lock().await;
            if !state.has_written || found.is_some_and(|found| state.wanted(found.clone()) == found) {
                continue;
            }
            let failure = self.write(&mut state).await.err().map(|error| error.to_string()).unwrap_or_default();
            if !failure.is_empty() && failure != reported {
                warn!("{failure}");
            }
            reported = failure;
        }
    }

    async fn write(&self, state: &mut State) -> Result<(), Error> {
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..<_>::default() };
        let (new, mut stored) = (ConfigMap { metadata, ..<_>::default() }, state.stored.clone());
        loop {
            let (exists, object) = (stored.is_some(), state.wanted(stored.unwrap_or_else(|| new.clone())));
            let write = || async {
                if exists {
                    self.api.replace(&self.name, &PostParams::default(), &object).await
                } else {
                    self.api.create(&PostParams::default(), &object).await
                }
            };
            match patiently(&self.describe(), write).await {
                Ok(written) => {
                    (state.stored, state.has_written) = (Some(written), true);
                    return Ok(());
                }
                Err(error) if matches!((status_code(&error), exists), (Some(409), _) | (Some(404), true)) => {}
                Err(error) => return Err(self.failed(&error)),
            }
            stored = self.read().await?;
            match &stored {
                Some(found) if state.is_from_another_scheduler(found) => {
                    return Err(Error::Api(format!("another scheduler has written {}", self.describe())));
                }
                Some(_) => {}
                None => warn!("{} was deleted, and is written again", self.describe()),
            }
        }
    }

    async fn read(&self) -> Result<Option<ConfigMap>, Error> {
        patiently(&self.describe(), || self.api.get_opt(&self.name)).await.map_err(|error| self.failed(&error))
    }

    fn failed(&self, error: &kube::Error) -> Error {
        Error::Api(format!("{}: {}", self.describe(), explain(error)))
    }
}

/// Repeats a call until the API server gives an answer that means something.
pub(super) async fn patiently<T, F>(what: &str, call: impl Fn() -> F) -> kube::Result<T>
where
    F: Future<Output = kube::Result<T>>,
{
    let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
    loop {
        match call().await {
            Err(error) if matches!(status_code(&error), None | Some(429 | 500..)) => {
                warn!("waiting for {what}: {}", explain(&error));
                tokio::time::sleep(backoff.next_jittered()).await;
            }
            result => return result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_generation_is_a_rival_and_a_restored_journal_is_not() {
        let found = |generation: u64| {
            let text = format!(r#"{{"version":1,"framework":"f","generation":{generation},"runs":[]}}"#);
            ConfigMap { data: Some([(JOURNAL.to_owned(), text)].into()), ..<_>::default() }
        };
        for (has_written, rivals) in [(true, [false, false, true]), (false, [false, true, true])] {
            let state = State { generation: 5, has_written, ..State::default() };
            assert_eq!([4, 5, 6].map(|generation| state.is_from_another_scheduler(&found(generation))), rivals);
        }
    }

    #[test]
    fn the_released_config_map_opens_whole() {
        let stored: ConfigMap =
            serde_json::from_str(include_str!("../../../integration/fixtures/df55a1e/api/config-map.json")).unwrap();
        assert_eq!(Some(&Record::decode(&stored).unwrap().encode()), text(&stored, JOURNAL));
    }
}
