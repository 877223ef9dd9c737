//! Where the service keeps its journal, which holds the framework's ID: in a directory, or in a ConfigMap.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mesolet_proto::client::MasterClient;

use crate::cluster::{Record, recover_framework};
use crate::roster::{Journal, StateDir};
use crate::{ClusterOptions, Error};

/// Where the framework's ID is kept.
pub enum Backend {
    Files(StateDir),
    /// In a ConfigMap. The scheduler also runs this API server's pods.
    Cluster(Box<ClusterOptions>),
}

pub(super) enum Store {
    Files(StateDir),
    Cluster(Box<Record>),
}

impl Store {
    /// `annotations` are put on the ConfigMap. The third value is present with an API server.
    pub(super) async fn open(
        backend: Backend,
        name: &str,
        annotations: BTreeMap<String, String>,
        master: &MasterClient,
    ) -> Result<(Self, Journal, Option<(ClusterOptions, Record)>), Error> {
        match backend {
            Backend::Files(state) => state.load().map(|journal| (Self::Files(state), journal, None)),
            Backend::Cluster(options) => {
                let record = options.record(name).await?;
                let mut journal = record.load(annotations).await?;
                if journal.framework.is_none() {
                    recover_framework(&mut journal, (&options, &record), master, name).await?;
                }
                journal.catch_up_with(Timestamp::now());
                Ok((Self::Cluster(Box::new(record.clone())), journal, Some((*options, record))))
            }
        }
    }

    pub(super) async fn save(&mut self, journal: Journal) -> Result<(), Error> {
        match self {
            Self::Files(state) => state.save(journal).await,
            Self::Cluster(record) => record.save(&journal).await,
        }
    }

    pub(super) fn describe(&self) -> String {
        match self {
            Self::Files(state) => state.path().display().to_string(),
            Self::Cluster(record) => record.describe(),
        }
    }
}
