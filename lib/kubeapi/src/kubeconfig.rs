//! Reads a kubeconfig.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use tower::BoxError;

use crate::errors::with_sources;

#[derive(Debug, thiserror::Error)]
#[error("cannot use the kubeconfig {}: {}", path.display(), with_sources(cause.as_ref()))]
pub struct Error {
    path: PathBuf,
    cause: BoxError,
}

#[derive(Debug, thiserror::Error)]
#[error("its client certificate, for {0}, expired at {1}; issue a new one")]
struct Expired(String, Timestamp);

/// Takes the current context.
pub async fn load(path: &Path) -> Result<Config, Error> {
    read(path).await.map_err(|cause| Error { path: path.to_owned(), cause })
}

async fn read(path: &Path) -> Result<Config, BoxError> {
    let file = match Kubeconfig::read_from(path) {
        Err(KubeconfigError::ReadConfig(cause, _)) => return Err(cause.into()),
        file => file?,
    };
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    if let Some((subject, expiry)) = client_certificate(&config).filter(|(_, expiry)| *expiry < Timestamp::now()) {
        return Err(Expired(subject, expiry).into());
    }
    kube::Client::try_from(config.clone())?;
    Ok(config)
}

/// The certificate's subject and expiry.
fn client_certificate(config: &Config) -> Option<(String, Timestamp)> {
    let pem = match (&config.auth_info.client_certificate_data, &config.auth_info.client_certificate) {
        (Some(data), _) => BASE64_STANDARD.decode(data).ok()?,
        (None, path) => std::fs::read(path.as_ref()?).ok()?,
    };
    let pem = x509_parser::pem::parse_x509_pem(&pem).ok()?.1;
    let certificate = pem.parse_x509().ok()?;
    let expiry = Timestamp::from_second(certificate.validity().not_after.timestamp()).ok()?;
    Some((certificate.subject().to_string(), expiry))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn refusal(text: &str) -> String {
        mesolet_daemon::tls::install_provider();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let refusal = load(file.path()).await.unwrap_err().to_string();
        assert!(refusal.contains(file.path().to_str().unwrap()), "{refusal}");
        refusal
    }

    #[tokio::test]
    async fn an_expired_certificate_is_named_with_its_date() {
        let mut params = rcgen::CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, "system:node:a");
        params.not_after = rcgen::date_time_ymd(2020, 1, 2);
        let pem = BASE64_STANDARD.encode(params.self_signed(&rcgen::KeyPair::generate().unwrap()).unwrap().pem());
        let text = format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: k, user: u}}}}]\n\
             clusters: [{{name: k, cluster: {{server: 'https://127.0.0.1:1'}}}}]\n\
             users: [{{name: u, user: {{client-certificate-data: {pem}}}}}]"
        );
        assert!(refusal(&text).await.contains("for CN=system:node:a, expired at 2020-01-02"));
    }

    #[tokio::test]
    async fn a_missing_context_is_named() {
        assert!(refusal("current-context: absent").await.contains("absent"));
    }
}
