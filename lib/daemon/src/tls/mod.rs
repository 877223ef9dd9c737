//! Configurations for rustls, all on the `ring` provider.

mod identity;
mod names;
pub mod openssl_peer;

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, WebPkiServerVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme, WantsVerifier,
};

use self::identity::ClientIdentity;
pub use self::openssl_peer::LocalServer;

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is the one provider of the workspace")]
static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| Arc::new(crypto::ring::default_provider()));

/// Reading and parsing a CA bundle takes longer than the rest of start-up, so it waits for a handshake.
static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});
static SYSTEM_VERIFIER: LazyLock<Option<Arc<WebPkiServerVerifier>>> =
    LazyLock::new(|| WebPkiServerVerifier::builder_with_provider(SYSTEM_ROOTS.clone(), PROVIDER.clone()).build().ok());
const NO_SYSTEM_ROOTS: &str = "this machine has no CA certificates; install ca-certificates, or name a CA file";

type Cause = Box<dyn std::error::Error + Send + Sync>;
type Verified = Result<HandshakeSignatureValid, rustls::Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use the {what} in {path}: {cause}")]
    File { what: &'static str, path: PathBuf, cause: Cause },
    #[error("a client certificate and its key go together; give both files or neither")]
    IncompleteIdentity,
}

/// PEM files. With no `ca` the system's CA certificates are trusted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Files {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

impl Files {
    pub fn client_config(&self) -> Result<ClientConfig, Error> {
        let builder = match &self.ca {
            None => with_verifier(Verifier::System),
            Some(path) => builder().with_root_certificates(roots(path)?),
        };
        match (&self.cert, &self.key) {
            (None, None) => Ok(builder.with_no_client_auth()),
            (Some(cert), Some(key)) => Ok(builder.with_client_cert_resolver(ClientIdentity::open(cert, key)?)),
            _ => Err(Error::IncompleteIdentity),
        }
    }
}

/// For a server that asks for no client certificate. Both files are PEM.
pub fn server_config(cert: &Path, key: &Path) -> Result<ServerConfig, Error> {
    let chain = certificates("certificate", cert)?;
    let private = private_key(key)?;
    ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(chain, private))
        .map_err(|error| file_error("certificate", cert, error))
}

/// For libraries that build their own TLS settings from the process-wide provider. Harmless to repeat.
pub fn install_provider() {
    let _ = CryptoProvider::clone(&PROVIDER).install_default();
}

/// Accepts any server. For probes, which check that a server responds and not its identity.
pub fn insecure() -> ClientConfig {
    with_verifier(Verifier::AcceptAny).with_no_client_auth()
}

pub(crate) fn system() -> ClientConfig {
    with_verifier(Verifier::System).with_no_client_auth()
}

fn builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default protocol versions")
}

fn with_verifier(verifier: Verifier) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    builder().dangerous().with_custom_certificate_verifier(Arc::new(verifier))
}

fn roots(path: &Path) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates("CA certificate", path)? {
        roots.add(certificate).map_err(|error| file_error("CA certificate", path, error))?;
    }
    Ok(roots)
}

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, Error> {
    PrivateKeyDer::from_pem_file(path).map_err(|error| pem_error("private key", path, error))
}

/// Never empty.
fn certificates(what: &'static str, path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|error| pem_error(what, path, error))
}

fn pem_error(what: &'static str, path: &Path, error: pem::Error) -> Error {
    match error {
        pem::Error::NoItemsFound => file_error(what, path, "the file holds none in PEM form"),
        pem::Error::Io(cause) => file_error(what, path, cause),
        other => file_error(what, path, other),
    }
}

fn file_error(what: &'static str, path: &Path, cause: impl Into<Cause>) -> Error {
    Error::File { what, path: path.to_owned(), cause: cause.into() }
}

#[derive(Debug)]
enum Verifier {
    System,
    AcceptAny,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Self::System = self else { return Ok(ServerCertVerified::assertion()) };
        let verifier = SYSTEM_VERIFIER.as_ref().ok_or_else(|| rustls::Error::General(NO_SYSTEM_ROOTS.to_owned()))?;
        verifier.verify_server_cert(leaf, intermediates, name, ocsp, now)
    }

    fn verify_tls12_signature(&self, message: &[u8], cert: &CertificateDer, dss: &DigitallySignedStruct) -> Verified {
        let algorithms = &PROVIDER.signature_verification_algorithms;
        match self {
            // Checking would mean parsing the certificate, and the X.509 v1 ones that pods often make do not parse.
            Self::AcceptAny => Ok(HandshakeSignatureValid::assertion()),
            Self::System => crypto::verify_tls12_signature(message, cert, dss, algorithms),
        }
    }

    fn verify_tls13_signature(&self, message: &[u8], cert: &CertificateDer, dss: &DigitallySignedStruct) -> Verified {
        let algorithms = &PROVIDER.signature_verification_algorithms;
        match self {
            Self::AcceptAny => Ok(HandshakeSignatureValid::assertion()),
            Self::System => crypto::verify_tls13_signature(message, cert, dss, algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_file_is_named_with_the_cause() {
        let empty = tempfile::NamedTempFile::new().unwrap();
        let message = |files: Files| files.client_config().unwrap_err().to_string();
        let no_pem = message(Files { ca: Some(empty.path().to_owned()), ..Files::default() });
        assert!(no_pem.contains(empty.path().to_str().unwrap()) && no_pem.contains("none in PEM form"), "{no_pem}");
        assert!(message(Files { ca: Some("/nonexistent/ca.pem".into()), ..Files::default() }).contains("No such file"));
        assert!(message(Files { key: Some("key.pem".into()), ..Files::default() }).contains("both files"));
    }
}
