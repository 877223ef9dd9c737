//! A client for servers whose certificates were made for OpenSSL, which takes more than the Web PKI does: a common name
//! in place of alternative names, and X.509 version 1.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, PeerMisbehaved, RootCertStore, SignatureScheme};
use x509_parser::x509::X509Version;

use super::identity::ClientIdentity;
use super::names::{self, Names};
use super::{Error, Files, NO_SYSTEM_ROOTS, PROVIDER, SYSTEM_ROOTS, Verified};
use super::{builder, certificates, roots};

/// A server on this machine that shares its TLS files with the client.
///
/// It is trusted if it presents the very certificate of [`Files::cert`], and proves that it has the key. Otherwise its
/// chain must be good, and it may name this machine instead of the address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalServer {
    /// More CA certificates, in the files of a directory.
    pub ca_dir: Option<PathBuf>,
}

pub fn client_config(files: &Files, local: Option<&LocalServer>) -> Result<ClientConfig, Error> {
    let mut trusted = files.ca.as_deref().map(roots).transpose()?;
    if let Some(dir) = local.and_then(|server| server.ca_dir.as_deref()) {
        let found = rustls_native_certs::load_certs_from_paths(None, Some(dir)).certs;
        trusted.get_or_insert_with(RootCertStore::empty).add_parsable_certificates(found);
    }
    let shared = files.cert.as_deref().filter(|_| local.is_some()).map(SharedCertificate::read).transpose()?;
    let verifier = Verifier { roots: trusted, shared, is_local: local.is_some() };
    let builder = builder().dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    match (&files.cert, &files.key) {
        (Some(cert), Some(key)) => Ok(builder.with_client_cert_resolver(ClientIdentity::open(cert, key)?)),
        (None, None) => Ok(builder.with_no_client_auth()),
        // The certificate alone is enough to recognize the server.
        _ if local.is_some() => Ok(builder.with_no_client_auth()),
        _ => Err(Error::IncompleteIdentity),
    }
}

#[derive(Debug)]
struct SharedCertificate {
    path: PathBuf,
    at_start: CertificateDer<'static>,
}

impl SharedCertificate {
    fn read(path: &Path) -> Result<Self, Error> {
        Ok(Self { path: path.to_owned(), at_start: certificates("certificate", path)?.swap_remove(0) })
    }

    /// After a renewal the server has the old certificate until it restarts, and the new one from then on.
    fn is(&self, presented: &CertificateDer) -> bool {
        self.at_start == *presented || Self::read(&self.path).is_ok_and(|now| now.at_start == *presented)
    }
}

#[derive(Debug)]
struct Verifier {
    /// `None` for the system's.
    roots: Option<RootCertStore>,
    shared: Option<SharedCertificate>,
    is_local: bool,
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("is of X.509 version 1, whose chain cannot be checked; issue it again with a subjectAltName")]
    Version1,
    #[error("is not signed by a CA that was given")]
    UnknownIssuer,
    #[error("is not signed by a CA that this machine trusts, and no other was given")]
    NotPublic,
    #[error("cannot be checked: {NO_SYSTEM_ROOTS}")]
    NoRoots,
    #[error("is for {has}, not for {}; issue it with that subjectAltName", .wanted.join(" or "))]
    Name { has: String, wanted: Vec<String> },
    #[error("is refused: {0}")]
    Invalid(CertificateError),
    #[error("is refused: {0}")]
    Other(rustls::Error),
}

impl From<rustls::Error> for Refusal {
    fn from(error: rustls::Error) -> Self {
        match error {
            rustls::Error::InvalidCertificate(cause) => Self::Invalid(cause),
            other => Self::Other(other),
        }
    }
}

impl Verifier {
    fn check(&self, leaf: &CertificateDer, chain: &[CertificateDer], host: &str, now: UnixTime) -> Result<(), Refusal> {
        let fields = names::parse(leaf)?;
        if fields.version() == X509Version::V1 {
            return Err(Refusal::Version1);
        }
        let (parsed, algorithms) = (ParsedCertificate::try_from(leaf)?, PROVIDER.signature_verification_algorithms.all);
        let roots = self.roots.as_ref().unwrap_or_else(|| &SYSTEM_ROOTS);
        match verify_server_cert_signed_by_trust_anchor(&parsed, roots, chain, now, algorithms) {
            Err(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
                return Err(match self.roots {
                    Some(_) => Refusal::UnknownIssuer,
                    None if roots.is_empty() => Refusal::NoRoots,
                    None => Refusal::NotPublic,
                });
            }
            other => other?,
        }
        let mut wanted = vec![host.to_owned()];
        wanted.extend(self.is_local.then(|| names::of_this_machine(host)).into_iter().flatten());
        let (has, by_common_name) = (Names::of(&fields), self.takes_common_names(chain));
        let fits = |host: &String| Names::has_alternative(&parsed, host) || by_common_name && has.has_only_common(host);
        if wanted.iter().any(fits) { Ok(()) } else { Err(Refusal::Name { has: has.to_string(), wanted }) }
    }

    /// Public CAs do not vouch for a common name, and a CA's name constraints are not applied to one.
    fn takes_common_names(&self, chain: &[CertificateDer]) -> bool {
        let is_free = |it| names::parse(it).is_ok_and(|fields| matches!(fields.name_constraints(), Ok(None)));
        let has_free_roots = |store: &RootCertStore| store.roots.iter().all(|root| root.name_constraints.is_none());
        self.roots.as_ref().is_some_and(has_free_roots) && chain.iter().all(is_free)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if !self.shared.as_ref().is_some_and(|shared| shared.is(leaf)) {
            self.check(leaf, intermediates, &name.to_str(), now).map_err(|refusal| {
                let shared = self.shared.as_ref().map(|it| format!("is not the one in {}, and ", it.path.display()));
                // The only variant whose text rustls prints as it is.
                rustls::Error::General(format!("its certificate {}{refusal}", shared.unwrap_or_default()))
            })?;
        }
        Ok(ServerCertVerified::assertion())
    }

    /// By the bare key, since rustls cannot take it from a certificate of version 1.
    fn verify_tls12_signature(&self, message: &[u8], cert: &CertificateDer, dss: &DigitallySignedStruct) -> Verified {
        let mapping = PROVIDER.signature_verification_algorithms.mapping;
        let found = mapping.iter().find(|(scheme, _)| *scheme == dss.scheme);
        let (_, algorithms) = found.ok_or(PeerMisbehaved::SignedHandshakeWithUnadvertisedSigScheme)?;
        let fields = names::parse(cert)?;
        let key = &fields.public_key().subject_public_key.data;
        match algorithms.iter().any(|algorithm| algorithm.verify_signature(key, message, dss.signature()).is_ok()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(&self, message: &[u8], cert: &CertificateDer, dss: &DigitallySignedStruct) -> Verified {
        let (fields, algorithms) = (names::parse(cert)?, &PROVIDER.signature_verification_algorithms);
        let key = SubjectPublicKeyInfoDer::from(fields.public_key().raw);
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, dss, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
