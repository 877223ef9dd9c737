//! The ConfigMap that holds the framework's ID, and the journal of its static pods, which have no other object.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{explain, status_code};

use crate::Error;
use crate::roster::Journal;

const JOURNAL: &str = "journal.json";

pub(crate) struct Record {
    api: Api<ConfigMap>,
    namespace: String,
    name: String,
    /// As last read or written. Its version keeps two schedulers from both writing.
    stored: Option<ConfigMap>,
    /// Written with the journal.
    pub(crate) annotations: BTreeMap<String, String>,
}

impl Record {
    pub(crate) fn new(client: Client, namespace: &str, name: &str) -> Self {
        Self {
            api: Api::namespaced(client, namespace),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            stored: None,
            annotations: BTreeMap::new(),
        }
    }

    pub(crate) fn describe(&self) -> String {
        format!("the ConfigMap {}/{}", self.namespace, self.name)
    }

    fn text(&self) -> Option<&String> {
        self.stored.as_ref()?.data.as_ref()?.get(JOURNAL)
    }

    pub(crate) async fn load(&mut self) -> Result<Journal, Error> {
        self.stored = self.patiently(|| self.api.get_opt(&self.name)).await.map_err(|it| self.failed(&it))?;
        let journal = self.stored.as_ref().map_or_else(|| Ok(Journal::default()), Self::decode);
        journal.map_err(|cause| Error::Journal { place: self.describe(), cause })
    }

    pub(crate) fn decode(object: &ConfigMap) -> Result<Journal, String> {
        let text = object.data.as_ref().and_then(|data| data.get(JOURNAL));
        Journal::decode(text.ok_or("mesolet did not make it; choose another --framework-name")?.as_bytes())
    }

    pub(crate) async fn save(&mut self, journal: &Journal) -> Result<(), Error> {
        let text = journal.encode();
        let new =
            ConfigMap { metadata: ObjectMeta { name: Some(self.name.clone()), ..<_>::default() }, ..<_>::default() };
        loop {
            let mut object = self.stored.clone().unwrap_or_else(|| new.clone());
            object.data.get_or_insert_default().insert(JOURNAL.to_owned(), text.clone());
            object.metadata.annotations.get_or_insert_default().extend(self.annotations.clone());
            let write = || async {
                match self.stored {
                    Some(_) => self.api.replace(&self.name, &PostParams::default(), &object).await,
                    None => self.api.create(&PostParams::default(), &object).await,
                }
            };
            match self.patiently(write).await {
                Ok(stored) => {
                    self.stored = Some(stored);
                    return Ok(());
                }
                Err(error) if matches!((status_code(&error), &self.stored), (Some(409), _) | (Some(404), Some(_))) => {}
                Err(error) => return Err(self.failed(&error)),
            }
            // An edit of its labels, or an earlier try whose answer was lost, is no rival.
            let before = self.text().cloned();
            self.stored = self.patiently(|| self.api.get_opt(&self.name)).await.map_err(|it| self.failed(&it))?;
            if self.text().is_some_and(|now| *now != text && Some(now) != before.as_ref()) {
                return Err(Error::Api(format!("another scheduler has written {}", self.describe())));
            }
        }
    }

    fn failed(&self, error: &kube::Error) -> Error {
        Error::Api(format!("{}: {}", self.describe(), explain(error)))
    }

    /// Repeats a call until the API server gives an answer that means something.
    async fn patiently<T, F: Future<Output = kube::Result<T>>>(&self, call: impl Fn() -> F) -> kube::Result<T> {
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
        loop {
            match call().await {
                Err(error) if matches!(status_code(&error), None | Some(429 | 500..)) => {
                    tracing::warn!("waiting for {}: {}", self.describe(), explain(&error));
                    tokio::time::sleep(backoff.next_jittered()).await;
                }
                result => return result,
            }
        }
    }
}
