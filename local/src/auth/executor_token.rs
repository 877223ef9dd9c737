//! The token with which an executor proves who it is. Mesos's is a JWT, but an executor only passes it on.

use std::path::Path;

use mesolet_proto::v1::ContainerId;
use sha2::{Digest, Sha256};

use crate::{Error, flags};

/// The digest of `--jwt-secret-key`. A token stays valid across the agent's restart for as long as the key is the same.
#[derive(Clone)]
pub(crate) struct TokenKey([u8; 32]);

impl TokenKey {
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        Ok(Self(Sha256::digest(flags::file("jwt-secret-key", path)?).into()))
    }

    pub(crate) fn token(&self, container: &ContainerId) -> String {
        // With the key last, a token cannot be extended into one for a longer ID.
        let signature = Sha256::new().chain_update(container.as_str()).chain_update(self.0).finalize();
        format!("{container}.{}", hex::encode(signature))
    }

    /// The container that the token was made for, if this key made it.
    pub(crate) fn verify(&self, token: &str) -> Option<ContainerId> {
        let container = ContainerId::from(token.rsplit_once('.')?.0.to_owned());
        (Sha256::digest(self.token(&container)) == Sha256::digest(token)).then_some(container)
    }
}
