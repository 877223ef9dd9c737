//! The framework's ConfigMap. It stores the journal, the saved Nodes and the unpublished volumes.
//!
//! The leading scheduler's memory is authoritative: a ConfigMap that is deleted, edited or restored is written again.
//! If it is deleted while no scheduler runs, the next one finds the framework's ID on its Nodes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{retry_transient, status_code};
use mesolet_pod::printable;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::master::call::Type::GetFrameworks;
use mesolet_proto::v1::master::response::{self, get_frameworks::Framework};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Mutex;
use tracing::warn;

use super::nodes::object::ObservedNode;
use super::retry_master;
use super::selector::AgentSelector;
use crate::error::{Error, JournalError};
use crate::log::LastWarning;
use crate::manifests::Journal;

const JOURNAL_KEY: &str = "journal.json";
pub(super) const NODES_KEY: &str = "nodes.json";
pub(super) const VOLUMES_KEY: &str = "volumes.json";
/// The format of [`NODES_KEY`] and [`VOLUMES_KEY`]. The journal has its own version.
const VERSION: u32 = 1;
/// The API server's limit.
const MAX_BYTES: usize = 1 << 20;
/// The ConfigMap is polled because a watch would need permission to list the namespace's ConfigMaps.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct FrameworkConfigMap {
    api: Api<ConfigMap>,
    namespace: String,
    /// Also the framework's name.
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

    pub(super) fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub(crate) fn describe(&self) -> String {
        format!("the ConfigMap {}", self.full_name())
    }

    /// Fills in the framework of a journal that has none from the annotations of this scheduler's Nodes, if it has any.
    pub(crate) async fn recover_framework_id(
        &self,
        journal: &mut Journal,
        selector: &AgentSelector,
        master: &MasterClient,
    ) -> Result<(), Error> {
        let (api, all) = (Api::<Node>::all(self.api.clone().into_client()), ListParams::default());
        let nodes = retry_transient("the Nodes", || api.list(&all)).await.map_err(|error| Error::Api(error.into()))?;
        let nodes = Vec::from_iter(nodes.iter().map(|node| *ObservedNode::of(node)));
        if nodes.iter().all(|node| node.framework.is_none()) {
            return Ok(());
        }
        let frameworks = retry_master("its frameworks", || master.call(GetFrameworks)).await?;
        let frameworks = frameworks.get_frameworks.unwrap_or_default();
        (journal.framework, journal.removed_frameworks) =
            choose_framework(&nodes, &frameworks, selector, (&self.full_name(), &self.name));
        if let Some(id) = &journal.framework {
            warn!("{} names no framework; taking back {}, which made the Nodes", self.describe(), printable(id));
        }
        Ok(())
    }

    /// Reads the journal. `annotations` are set with every later write.
    pub(crate) async fn load(&self, annotations: BTreeMap<String, String>) -> Result<Journal, Error> {
        let stored = self.read().await?;
        let was_emptied = |object: &ConfigMap| {
            text(object, JOURNAL_KEY).is_none() && annotations.keys().any(|key| object.annotations().contains_key(key))
        };
        let journal = stored.as_ref().filter(|object| !was_emptied(object)).map(Self::journal_of).transpose();
        let stored_entry = |key: &str| Some((key.to_owned(), text(stored.as_ref()?, key)?.clone()));
        let data = [NODES_KEY, VOLUMES_KEY].into_iter().filter_map(stored_entry).collect();
        *self.state.lock().await = State { stored, data, annotations, ..State::default() };
        journal.map(Option::unwrap_or_default).map_err(|cause| Error::Journal { place: self.describe(), cause })
    }

    /// Adds to the annotations of [`Self::load`].
    pub(crate) async fn annotate(&self, key: &str, value: &str) {
        self.state.lock().await.annotations.insert(key.to_owned(), value.to_owned());
    }

    pub(crate) fn journal_of(object: &ConfigMap) -> Result<Journal, JournalError> {
        let text = text(object, JOURNAL_KEY).ok_or(JournalError::ForeignConfigMap)?;
        let advice = "delete it, and the next scheduler takes the framework back from its Nodes";
        Journal::decode_with_advice(text.as_bytes(), advice)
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
        let mut log = LastWarning::default();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let Ok(found) = self.api.get_opt(&self.name).await else { continue };
            let mut state = self.state.lock().await;
            if !state.has_written || found.is_some_and(|found| state.apply_to(found.clone()) == found) {
                continue;
            }
            match self.write(&mut state).await {
                Ok(()) => log.clear(),
                Err(error) => log.warn(error.to_string()),
            }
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

/// Of the frameworks that own this scheduler's Nodes: the live one with the most, and all that Mesos has removed.
fn choose_framework(
    nodes: &[ObservedNode],
    frameworks: &response::GetFrameworks,
    selector: &AgentSelector,
    (config_map, name): (&str, &str),
) -> (Option<String>, Vec<String>) {
    let mut counts = BTreeMap::<(bool, &String), usize>::new();
    for (node, id) in nodes.iter().filter_map(|node| Some((node, node.framework.as_ref()?))) {
        let has_id = |known: &&Framework| known.framework_info.id.as_ref().is_some_and(|known| known.value == *id);
        let removed = frameworks.completed_frameworks.iter().find(has_id);
        let admitted = selector.admits(&node.node.labels);
        // A Node of version 0.1 does not name its ConfigMap, and several frameworks may share a cluster.
        let is_ours = match (&node.config_map, frameworks.frameworks.iter().find(has_id).or(removed)) {
            (Some(named), _) => named == config_map,
            (None, Some(known)) => known.framework_info.name == name && (admitted || !known.connected),
            (None, None) => admitted,
        };
        if is_ours {
            *counts.entry((removed.is_some(), id)).or_default() += 1;
        }
    }
    let (removed, live): (Vec<_>, Vec<_>) = counts.into_iter().partition(|((removed, _), _)| *removed);
    let largest = live.into_iter().max_by_key(|(_, count)| *count).map(|((_, id), _)| id.clone());
    (largest, removed.into_iter().map(|((_, id), _)| id.clone()).collect())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::cluster::nodes::object::{CONFIG_MAP, FRAMEWORK_ID};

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

    /// For one Node with these annotations: whether its framework is taken back, and how many count as removed.
    fn chosen(id: &str, config_map: Option<&str>) -> (bool, usize) {
        let known = |id: &str, name: &str| {
            let info = json!({"id": {"value": id}, "name": name, "user": "root"});
            json!({"framework_info": info, "active": false, "connected": false, "recovered": false})
        };
        let (live, removed) = ([known("ours", "mesolet"), known("theirs", "batch")], [known("removed", "mesolet")]);
        let frameworks = from_value(json!({"frameworks": live, "completed_frameworks": removed})).unwrap();
        let mut annotations = json!({FRAMEWORK_ID: id});
        if let Some(name) = config_map {
            annotations[CONFIG_MAP] = json!(name);
        }
        let node = ObservedNode::of(&from_value(json!({"metadata": {"annotations": annotations}})).unwrap());
        let (live, removed) =
            choose_framework(&[*node], &frameworks, &AgentSelector::default(), ("ns/mesolet", "mesolet"));
        (live.is_some(), removed.len())
    }

    #[test]
    fn this_schedulers_framework_is_taken_back() {
        assert_eq!([chosen("ours", None), chosen("unknown", None), chosen("ours", Some("ns/mesolet"))], [(true, 0); 3]);
    }

    #[test]
    fn another_schedulers_framework_is_left_alone() {
        assert_eq!([chosen("theirs", None), chosen("ours", Some("other/mesolet"))], [(false, 0); 2]);
    }

    #[test]
    fn a_removed_framework_is_only_recorded_as_removed() {
        assert_eq!(chosen("removed", None), (false, 1));
    }
}
