//! Where the service keeps its journal, which holds the framework's ID: in a directory, or in a ConfigMap.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mesolet_proto::client::MasterClient;

use crate::cluster::{FrameworkConfigMap, recover_framework};
use crate::manifests::{Journal, StateDir};
use crate::{ClusterOptions, Error};

/// Where the framework's ID is kept.
pub enum Backend {
    Files(StateDir),
    /// In a ConfigMap. The scheduler also runs this API server's pods.
    Cluster(Box<ClusterOptions>),
}

pub(super) enum Store {
    Files(StateDir),
    Cluster(Box<FrameworkConfigMap>),
}

impl Store {
    /// `annotations` are put on the ConfigMap. The third value is present with an API server.
    pub(super) async fn open(
        backend: Backend,
        name: &str,
        annotations: BTreeMap<String, String>,
        master: &MasterClient,
    ) -> Result<(Self, Journal, Option<(ClusterOptions, FrameworkConfigMap)>), Error> {
        match backend {
            Backend::Files(state) => state.load().map(|journal| (Self::Files(state), journal, None)),
            Backend::Cluster(options) => {
                let config_map = options.config_map(name).await?;
                let mut journal = config_map.load(annotations).await?;
                if journal.framework.is_none() {
                    recover_framework(&mut journal, (&options, &config_map), master, name).await?;
                }
                journal.raise_generation_to(Timestamp::now());
                Ok((Self::Cluster(Box::new(config_map.clone())), journal, Some((*options, config_map))))
            }
        }
    }

    pub(super) async fn save(&mut self, journal: Journal) -> Result<(), Error> {
        match self {
            Self::Files(state) => state.save(journal).await,
            Self::Cluster(config_map) => config_map.save(&journal).await,
        }
    }

    pub(super) fn describe(&self) -> String {
        match self {
            Self::Files(state) => state.path().display().to_string(),
            Self::Cluster(config_map) => config_map.describe(),
        }
    }
}
