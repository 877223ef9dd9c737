//! The server's certificate, and the user that a client's certificate names.

use std::io;
use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig, SignatureScheme};
use x509_parser::x509::AttributeTypeAndValue;

use crate::LocalNode;

#[derive(Debug, thiserror::Error)]
pub(super) enum ClientCertError {
    #[error("there is no client certificate")]
    Missing,
    #[error("this node trusts no client certificates")]
    NoClientCa,
    #[error(transparent)]
    Untrusted(#[from] rustls::Error),
    #[error(transparent)]
    Malformed(#[from] x509_parser::nom::Err<x509_parser::error::X509Error>),
    #[error("the client certificate has no common name")]
    NoCommonName,
}

/// The server's certificate, and the verification of clients' certificates.
#[derive(Clone)]
pub struct ServerTls {
    pub(super) config: Arc<ServerConfig>,
    client_verifier: Option<Arc<dyn ClientCertVerifier>>,
}

impl ServerTls {
    /// All arguments are PEM. With no `client_ca`, clients can authenticate only by token.
    pub fn new(chain: &[u8], key: &[u8], client_ca: Option<&[u8]>) -> io::Result<Self> {
        mesolet_daemon::tls::install_provider();
        let provider = CryptoProvider::get_default().ok_or_else(|| io::Error::other("no TLS provider is installed"))?;
        let client_verifier = client_ca.map(|pem| {
            let mut roots = RootCertStore::empty();
            for authority in certificates("the client CA", pem)? {
                roots.add(authority).map_err(unusable("the client CA"))?;
            }
            let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone());
            verifier.build().map_err(unusable("the client CA"))
        });
        let chain = certificates("the serving certificate", chain)?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(unusable("the private key"))?;
        let handshake_verifier = Arc::new(KeyPossessionVerifier(provider.signature_verification_algorithms));
        let config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_client_cert_verifier(handshake_verifier).with_single_cert(chain, key))
            .map_err(unusable("the serving certificate with its key"))?;
        Ok(Self { config: Arc::new(config), client_verifier: client_verifier.transpose()? })
    }

    /// Generates a key and a certificate for the node's name and address.
    pub fn self_signed(node: &LocalNode, client_ca: Option<&[u8]>) -> io::Result<Self> {
        let generated = rcgen::generate_simple_self_signed([node.name.clone(), node.ip.to_string()]);
        let generated = generated.map_err(unusable("the node's name for a certificate"))?;
        Self::new(generated.cert.pem().as_bytes(), generated.signing_key.serialize_pem().as_bytes(), client_ca)
    }

    /// Verifies a client's chain, and returns its user name and groups. It is called for each request, so that an open
    /// connection loses access when its certificate expires or the client CA changes.
    pub(super) fn identify(&self, chain: &[CertificateDer<'_>]) -> Result<(String, Vec<String>), ClientCertError> {
        let (leaf, intermediates) = chain.split_first().ok_or(ClientCertError::Missing)?;
        let verifier = self.client_verifier.as_ref().ok_or(ClientCertError::NoClientCa)?;
        verifier.verify_client_cert(leaf, intermediates, UnixTime::now())?;
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf)?;
        let text = |attribute: &AttributeTypeAndValue<'_>| attribute.as_str().ok().map(str::to_owned);
        let name = certificate.subject().iter_common_name().last().and_then(text).filter(|name| !name.is_empty());
        let groups = certificate.subject().iter_organization().filter_map(text).collect();
        Ok((name.ok_or(ClientCertError::NoCommonName)?, groups))
    }
}

fn certificates(what: &'static str, pem: &[u8]) -> io::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(unusable(what))?;
    if found.is_empty() { Err(unusable(what)("it holds no certificate in PEM form")) } else { Ok(found) }
}

fn unusable<E: std::fmt::Display>(what: &'static str) -> impl Fn(E) -> io::Error {
    move |cause| io::Error::other(format!("cannot use {what}: {cause}"))
}

/// Checks only that the client holds its certificate's key. [`ServerTls::identify`] checks the trust later, so that an
/// untrusted client gets a 401 with the reason instead of a failed handshake.
#[derive(Debug)]
struct KeyPossessionVerifier(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for KeyPossessionVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _leaf: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
