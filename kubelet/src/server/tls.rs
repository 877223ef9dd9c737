//! The server's certificate, and who a client's certificate says the client is.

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

use super::auth::User;
use crate::Node;

#[derive(Clone)]
pub struct ServerTls {
    pub(super) config: Arc<ServerConfig>,
    clients: Option<Arc<dyn ClientCertVerifier>>,
}

impl ServerTls {
    /// All in PEM. With no `client_ca`, only tokens authenticate.
    pub fn new(chain: &[u8], key: &[u8], client_ca: Option<&[u8]>) -> io::Result<Self> {
        mesolet_daemon::tls::install_provider();
        let provider = CryptoProvider::get_default().ok_or_else(|| io::Error::other("no TLS provider is installed"))?;
        let clients = client_ca.map(|pem| {
            let mut roots = RootCertStore::empty();
            for authority in certificates("the client CA", pem)? {
                roots.add(authority).map_err(unusable("the client CA"))?;
            }
            let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone());
            verifier.build().map_err(unusable("the client CA"))
        });
        let chain = certificates("the serving certificate", chain)?;
        let key = PrivateKeyDer::from_pem_slice(key).map_err(unusable("the private key"))?;
        let anyone = Arc::new(AnyHolder(provider.signature_verification_algorithms));
        let config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .and_then(|config| config.with_client_cert_verifier(anyone).with_single_cert(chain, key))
            .map_err(unusable("the serving certificate with its key"))?;
        Ok(Self { config: Arc::new(config), clients: clients.transpose()? })
    }

    /// With a new key, for the node's name and address.
    pub fn self_signed(node: &Node, client_ca: Option<&[u8]>) -> io::Result<Self> {
        let made = rcgen::generate_simple_self_signed([node.name.clone(), node.ip.to_string()]);
        let made = made.map_err(unusable("the node's name for a certificate"))?;
        Self::new(made.cert.pem().as_bytes(), made.signing_key.serialize_pem().as_bytes(), client_ca)
    }

    /// Asked for each request, so that a connection does not outlive its certificate or its authority.
    pub(super) fn identify(&self, chain: &[CertificateDer<'_>]) -> Result<User, String> {
        let (leaf, intermediates) = chain.split_first().ok_or("there is no client certificate")?;
        let verifier = self.clients.as_ref().ok_or("this node trusts no client certificates")?;
        let verified = verifier.verify_client_cert(leaf, intermediates, UnixTime::now());
        verified.map_err(|error| error.to_string())?;
        let (_, certificate) = x509_parser::parse_x509_certificate(leaf).map_err(|error| error.to_string())?;
        let text = |attribute: &AttributeTypeAndValue<'_>| attribute.as_str().ok().map(str::to_owned);
        let name = certificate.subject().iter_common_name().last().and_then(text).filter(|name| !name.is_empty());
        let groups = certificate.subject().iter_organization().filter_map(text);
        Ok(User {
            name: name.ok_or("the client certificate has no common name")?,
            groups: groups.chain(["system:authenticated".to_owned()]).collect(),
            ..User::default()
        })
    }
}

fn certificates(what: &'static str, pem: &[u8]) -> io::Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(unusable(what))?;
    if found.is_empty() { Err(unusable(what)("it holds no certificate in PEM form")) } else { Ok(found) }
}

fn unusable<E: std::fmt::Display>(what: &'static str) -> impl Fn(E) -> io::Error {
    move |cause| io::Error::other(format!("cannot use {what}: {cause}"))
}

/// The handshake proves only that the client holds its certificate's key. Whether that certificate is trusted is left
/// to [`ServerTls::identify`], so that a wrong one gets a 401 that says why, and not a broken connection.
#[derive(Debug)]
struct AnyHolder(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyHolder {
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
