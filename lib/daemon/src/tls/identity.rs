//! A client certificate that is read from its files for each connection, so that a renewal needs no restart.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::sign::CertifiedKey;

use super::{Error, PROVIDER, certificates, file_error, names, private_key};

#[derive(Debug)]
pub(super) struct ClientIdentity {
    cert: PathBuf,
    key: PathBuf,
    /// Serves while the files are unusable, as they are between the writes of the two.
    last_good: Mutex<Arc<CertifiedKey>>,
}

impl ClientIdentity {
    pub(super) fn open(cert: &Path, key: &Path) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self { last_good: Mutex::new(read(cert, key)?), cert: cert.to_owned(), key: key.to_owned() }))
    }
}

impl ResolvesClientCert for ClientIdentity {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let mut last_good = self.last_good.lock().unwrap_or_else(PoisonError::into_inner);
        match read(&self.cert, &self.key) {
            Ok(current) => *last_good = current,
            Err(error) => tracing::warn!("the earlier client certificate stays in use: {error}"),
        }
        Some(last_good.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// rustls's own check that the two belong together cannot parse a certificate of version 1.
fn read(cert: &Path, key_path: &Path) -> Result<Arc<CertifiedKey>, Error> {
    let chain = certificates("client certificate", cert)?;
    let key = PROVIDER.key_provider.load_private_key(private_key(key_path)?);
    let key = key.map_err(|error| file_error("private key", key_path, error))?;
    let leaf = names::parse(&chain[0]).map_err(|error| file_error("client certificate", cert, error))?;
    if key.public_key().is_some_and(|public| *public != *leaf.public_key().raw) {
        return Err(file_error("private key", key_path, format!("it is not the key of {}", cert.display())));
    }
    Ok(Arc::new(CertifiedKey::new(chain, key)))
}
