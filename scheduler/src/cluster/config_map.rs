//! The framework's ConfigMap. It stores the journal, the saved Nodes and the unpublished volumes.
//!
//! The leading scheduler's memory is authoritative: a ConfigMap that is deleted, edited or restored is written again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{retry_transient, status_code};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Mutex;
use tracing::warn;

use crate::error::{Error, JournalError};
use crate::manifests::Journal;

const JOURNAL_KEY: &str = "journal.json";
pub(super) const NODES_KEY: &str = "nodes.json";
pub(super) const VOLUMES_KEY: &str = "volumes.json";
/// The format of the last two keys. The journal has its own version.
const VERSION: u32 = 1;
/// The API server's limit.
const MAX_BYTES: usize = 1 << 20;
/// The ConfigMap is polled because a watch would need permission to list the namespace's ConfigMaps.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct FrameworkConfigMap {
    api: Api<ConfigMap>,
    namespace: String,
    name: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// The object as last read or written. Its resource version keeps two schedulers from both writing.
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
    /// `object`, with this scheduler's keys and annotations set.
    fn apply_to(&self, mut object: ConfigMap) -> ConfigMap {
        object.annotations_mut().extend(self.annotations.clone());
        let data = object.data.get_or_insert_default();
        data.extend(self.data.clone());
        // Nothing may be launched without the journal, so the saved Nodes are dropped to make it fit.
        if data.iter().map(|(key, text)| key.len() + text.len()).sum::<usize>() > MAX_BYTES {
            data.remove(NODES_KEY);
        }
        object
    }

    /// True for a higher generation, or an equal one before our first write. A lower one comes from a restored backup.
    fn is_from_another_scheduler(&self, found: &ConfigMap) -> bool {
        let is_later = |journal: Journal| {
            journal.generation > self.generation || (journal.generation == self.generation && !self.has_written)
        };
        text(found, JOURNAL_KEY) != self.data.get(JOURNAL_KEY)
            && FrameworkConfigMap::journal_of(found).is_ok_and(is_later)
    }
}

impl FrameworkConfigMap {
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

    /// Reads the journal. `annotations` are set with every later write.
    pub(crate) async fn load(&self, annotations: BTreeMap<String, String>) -> Result<Journal, Error> {
        let stored = self.read().await?;
        let was_emptied = |object: &ConfigMap| {
            text(object, JOURNAL_KEY).is_none() && annotations.keys().any(|key| object.annotations().contains_key(key))
        };
        let journal = stored
            .as_ref()
            .filter(|object| !was_emptied(object))
            .map_or_else(|| Ok(Journal::default()), Self::journal_of);
        let stored_entry = |key: &str| Some((key.to_owned(), text(stored.as_ref()?, key)?.clone()));
        let data = [NODES_KEY, VOLUMES_KEY].into_iter().filter_map(stored_entry).collect();
        *self.state.lock().await = State { stored, data, annotations, ..State::default() };
        journal.map_err(|cause| Error::Journal { place: self.describe(), cause })
    }

    pub(crate) fn journal_of(object: &ConfigMap) -> Result<Journal, JournalError> {
        let text = text(object, JOURNAL_KEY).ok_or(JournalError::ForeignConfigMap)?;
        Journal::decode_with_advice(
            text.as_bytes(),
            "delete it, and the next scheduler takes the framework back from its Nodes",
        )
    }

    pub(crate) async fn save(&self, journal: &Journal) -> Result<(), Error> {
        let mut state = self.state.lock().await;
        state.generation = journal.generation;
        state.data.insert(JOURNAL_KEY.to_owned(), journal.encode());
        self.write(&mut state).await
    }

    /// A key that is absent or damaged reads as the default.
    pub(super) async fn load_key<T: DeserializeOwned + Default>(&self, key: &str) -> Result<T, Error> {
        let Some(text) = self.state.lock().await.data.get(key).cloned() else { return Ok(T::default()) };
        let content = match serde_json::from_str::<Versioned<Value>>(&text) {
            Ok(Versioned { version: VERSION, content }) => serde_json::from_value(content),
            Ok(Versioned { version, .. }) => {
                let cause = JournalError::NewerKeyVersion { key: key.to_owned(), version };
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

    /// Writes the ConfigMap again whenever it differs from this scheduler's memory.
    pub(super) async fn repair_forever(self) {
        let mut last_logged = String::new();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let Ok(found) = self.api.get_opt(&self.name).await else { continue };
            let mut state = self.state.lock().await;
            if !state.has_written || found.is_some_and(|found| state.apply_to(found.clone()) == found) {
                continue;
            }
            let failure = self.write(&mut state).await.err().map(|error| error.to_string()).unwrap_or_default();
            if !failure.is_empty() && failure != last_logged {
                warn!("{failure}");
            }
            last_logged = failure;
        }
    }

    async fn write(&self, state: &mut State) -> Result<(), Error> {
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..<_>::default() };
        let (new, mut stored) = (ConfigMap { metadata, ..<_>::default() }, state.stored.clone());
        loop {
            let (exists, object) = (stored.is_some(), state.apply_to(stored.unwrap_or_else(|| new.clone())));
            let write = || async {
                if exists {
                    self.api.replace(&self.name, &PostParams::default(), &object).await
                } else {
                    self.api.create(&PostParams::default(), &object).await
                }
            };
            match retry_transient(&self.describe(), write).await {
                Ok(written) => {
                    (state.stored, state.has_written) = (Some(written), true);
                    return Ok(());
                }
                Err(error) if matches!((status_code(&error), exists), (Some(409), _) | (Some(404), true)) => {}
                Err(error) => return Err(self.api_error(error)),
            }
            stored = self.read().await?;
            match &stored {
                Some(found) if state.is_from_another_scheduler(found) => {
                    return Err(Error::ConfigMapConflict { name: self.full_name() });
                }
                Some(_) => {}
                None => warn!("{} was deleted, and is written again", self.describe()),
            }
        }
    }

    async fn read(&self) -> Result<Option<ConfigMap>, Error> {
        retry_transient(&self.describe(), || self.api.get_opt(&self.name)).await.map_err(|error| self.api_error(error))
    }

    fn api_error(&self, error: kube::Error) -> Error {
        Error::ConfigMap { name: self.full_name(), cause: error.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_generation_is_another_schedulers_and_a_restored_one_is_not() {
        let found = |generation: u64| {
            let text = format!(r#"{{"version":1,"framework":"f","generation":{generation},"runs":[]}}"#);
            ConfigMap { data: Some([(JOURNAL_KEY.to_owned(), text)].into()), ..<_>::default() }
        };
        for (has_written, expected) in [(true, [false, false, true]), (false, [false, true, true])] {
            let state = State { generation: 5, has_written, ..State::default() };
            assert_eq!([4, 5, 6].map(|generation| state.is_from_another_scheduler(&found(generation))), expected);
        }
    }

    #[test]
    fn a_config_map_written_by_an_earlier_release_is_read_without_loss() {
        let stored: ConfigMap =
            serde_json::from_str(include_str!("../../../integration/fixtures/df55a1e/api/config-map.json")).unwrap();
        assert_eq!(Some(&FrameworkConfigMap::journal_of(&stored).unwrap().encode()), text(&stored, JOURNAL_KEY));
    }
}
