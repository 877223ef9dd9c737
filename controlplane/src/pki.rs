//! Certificate authorities, the certificates that they sign, and plain key pairs.

use std::fs;
use std::path::{Path, PathBuf};

use mesolet_daemon::atomic_file;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};

use crate::error::Error;

pub(crate) struct Authority {
    /// The path of its two files, without their extensions.
    stem: PathBuf,
    pub(crate) certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

/// A certificate and its private key, both in PEM.
pub(crate) struct CertifiedKey {
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Authority {
    /// Reads `NAME.crt` and `NAME.key`. If there is no certificate, creates both first, with the subject
    /// `CLUSTER-NAME`.
    pub(crate) fn open(dir: &Path, cluster: &str, name: &str) -> Result<Self, Error> {
        let stem = dir.join(name);
        let (certificate_file, key_file) = (stem.with_extension("crt"), stem.with_extension("key"));
        if !certificate_file.exists() {
            let key = generate_key().map_err(damaged(&key_file))?;
            let mut params = CertificateParams::default();
            params.distinguished_name = subject(&format!("{cluster}-{name}"), None);
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
            let certificate = params.self_signed(&key).map_err(damaged(&certificate_file))?.pem();
            CertifiedKey { certificate, key: key.serialize_pem() }.write(&stem)?;
        }
        let read = |path: &Path| fs::read_to_string(path).map_err(|cause| Error::File { path: path.to_owned(), cause });
        let key = KeyPair::from_pem(&read(&key_file)?).map_err(damaged(&key_file))?;
        let certificate = read(&certificate_file)?;
        let issuer = Issuer::from_ca_cert_pem(&certificate, key).map_err(damaged(&certificate_file))?;
        Ok(Self { stem, certificate, issuer })
    }

    /// Signs a client certificate. With `hosts`, it is valid for a server too.
    pub(crate) fn sign(&self, user: &str, group: Option<&str>, hosts: &[&str]) -> Result<CertifiedKey, Error> {
        let sign = || {
            let key = generate_key()?;
            let mut params = CertificateParams::new(Vec::from_iter(hosts.iter().map(|&host| host.to_owned())))?;
            params.distinguished_name = subject(user, group);
            params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
            params.extended_key_usages.extend((!hosts.is_empty()).then_some(ExtendedKeyUsagePurpose::ServerAuth));
            params.use_authority_key_identifier_extension = true;
            Ok(CertifiedKey { certificate: params.signed_by(&key, &self.issuer)?.pem(), key: key.serialize_pem() })
        };
        sign().map_err(damaged(&self.stem.with_extension("key")))
    }

    /// Writes `NAME.crt` and `NAME.key` beside the authority's own files, unless they exist.
    pub(crate) fn sign_if_absent(&self, name: &str, user: &str, hosts: &[&str]) -> Result<(), Error> {
        let stem = self.stem.with_file_name(name);
        if stem.with_extension("crt").exists() { Ok(()) } else { self.sign(user, None, hosts)?.write(&stem) }
    }
}

impl CertifiedKey {
    /// The certificate is written last, so that its presence shows that the key is complete.
    pub(crate) fn write(&self, stem: &Path) -> Result<(), Error> {
        write_secret(&stem.with_extension("key"), &self.key)?;
        write_secret(&stem.with_extension("crt"), &self.certificate)
    }
}

/// Writes a private key and its public half, unless they are there.
pub(crate) fn generate_key_if_absent(stem: &Path) -> Result<(), Error> {
    if stem.with_extension("pub").exists() {
        return Ok(());
    }
    let key = generate_key().map_err(damaged(stem))?;
    write_secret(&stem.with_extension("key"), &key.serialize_pem())?;
    write_secret(&stem.with_extension("pub"), &key.public_key_pem())
}

/// P-256, because busybox's `wget`, with which scripts in pods call the API server, refuses a certificate on rcgen's
/// default curve.
fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

pub(crate) fn write_secret(path: &Path, text: &str) -> Result<(), Error> {
    atomic_file::write(path, text.as_bytes(), 0o600).map_err(Error::Write)
}

fn subject(user: &str, group: Option<&str>) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    if let Some(group) = group {
        name.push(DnType::OrganizationName, group);
    }
    name.push(DnType::CommonName, user);
    name
}

fn damaged(path: &Path) -> impl FnOnce(rcgen::Error) -> Error {
    move |cause| Error::Damaged { path: path.to_owned(), cause }
}
