//! The HTTP client of a scheduler's console.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use mesolet_daemon::{http, tls};
use mesolet_pod::{NamespacedName, printable};
use reqwest::{StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::report::{PodReport, StatusReport, VERSION, WhyReport};
use crate::server::Password;

const TIMEOUT: Duration = Duration::from_secs(30);
/// How many bytes of an error response's body are quoted.
const MAX_QUOTED: usize = 300;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("{0:?} is not a scheduler's address; give HOST:PORT, or an http(s):// URL")]
    InvalidAddress(String),
    #[error("give the scheduler's password in --password-file, not in its URL")]
    PasswordInUrl,
    #[error(
        "the password would cross the network to {0} unencrypted; use https://, and give the scheduler \
         --listen-cert-file and --listen-key-file"
    )]
    Plaintext(Url),
    #[error("{0}")]
    Tls(tls::Error),
    #[error("{}", http::cause(.0))]
    Setup(reqwest::Error),
    #[error("no scheduler answers at {}: {}{}", .0, http::cause(.1), tls_hint(.0, .1))]
    Unreachable(Url, reqwest::Error),
    /// The text says what was wrong with the response.
    #[error("{} is no mesolet scheduler: {}", .0, printable(.1))]
    NotAScheduler(Url, String),
    #[error("{0} is a newer mesolet, whose answers this one cannot read; upgrade this one")]
    NewerVersion(Url),
    #[error("{0} refuses this password")]
    WrongPassword(Url),
    #[error("{0} asks for a password; give --password-file")]
    PasswordRequired(Url),
    #[error("{} answers {}: {}", .0, .1, printable(.2))]
    Http(Url, StatusCode, String),
}

fn tls_hint(url: &Url, error: &reqwest::Error) -> &'static str {
    let hint = " (TLS needs --listen-cert-file there, and here its authority in --scheduler-ca-file)";
    if error.is_connect() && url.scheme() == "https" { hint } else { "" }
}

/// The part of a scheduler's `/configz` that `why` and `teardown` use.
#[derive(serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct SchedulerSettings {
    pub master: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub scheduler_name: Option<String>,
    pub namespace: Option<String>,
}

/// The credentials of a client.
#[derive(Clone, Default)]
pub struct Login {
    pub password: Option<Password>,
    /// The authorities to trust for the port's certificate, in place of the system's.
    pub ca_file: Option<PathBuf>,
}

pub struct ConsoleClient {
    client: reqwest::Client,
    base: Url,
    password: Option<Password>,
}

impl ConsoleClient {
    /// `address` is a URL, or `HOST:PORT`, which means TLS if a password would otherwise cross a network. Nothing is
    /// sent yet.
    pub fn new(address: &str, Login { password, ca_file }: Login) -> Result<Self, ClientError> {
        let scheme = if address.contains("://") { "" } else { "http://" };
        let base = Url::parse(&format!("{scheme}{address}")).ok();
        let base = base.filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut base = base.ok_or_else(|| ClientError::InvalidAddress(address.to_owned()))?;
        if base.password().is_some() || !base.username().is_empty() {
            return Err(ClientError::PasswordInUrl);
        }
        if password.is_some() && http::is_plaintext(&base) && (scheme.is_empty() || base.set_scheme("https").is_err()) {
            return Err(ClientError::Plaintext(base));
        }
        let trust = tls::Files { ca: ca_file, ..tls::Files::default() }.client_config().map_err(ClientError::Tls)?;
        let client = http::client_with(trust).timeout(TIMEOUT).build().map_err(ClientError::Setup)?;
        Ok(Self { client, base, password })
    }

    pub async fn status(&self) -> Result<StatusReport, ClientError> {
        self.get_required(self.url(&["api", "v1", "status"])).await
    }

    /// How many executors are in each state of an upgrade. Empty for a scheduler that is too old to say.
    pub async fn rollout(&self) -> Result<BTreeMap<String, usize>, ClientError> {
        Ok(self.get(self.url(&["api", "v1", "rollout"])).await?.unwrap_or_default())
    }

    pub async fn settings(&self) -> Result<SchedulerSettings, ClientError> {
        self.get_required(self.url(&["configz"])).await
    }

    /// All of `/configz`, for the binary to parse as it does its own flags.
    pub async fn flags(&self) -> Result<BTreeMap<String, String>, ClientError> {
        self.get_required(self.url(&["configz"])).await
    }

    /// `None` if the scheduler has no such pod, and remembers none.
    pub(crate) async fn why(&self, pod: &NamespacedName) -> Result<Option<WhyReport>, ClientError> {
        self.get(self.url(&["api", "v1", "pods", &pod.namespace, &pod.name])).await
    }

    pub(crate) async fn search(&self, words: &str, limit: usize) -> Result<Vec<PodReport>, ClientError> {
        #[derive(serde::Deserialize)]
        struct Page {
            rows: Vec<PodReport>,
        }
        let mut url = self.url(&["api", "v1", "search", "pods"]);
        url.query_pairs_mut().append_pair("q", words).append_pair("limit", &limit.to_string());
        Ok(self.get_required::<Page>(url).await?.rows)
    }

    fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    async fn get_required<T: DeserializeOwned>(&self, url: Url) -> Result<T, ClientError> {
        let missing = format!("it has no {}", url.path());
        self.get(url).await?.ok_or_else(|| ClientError::NotAScheduler(self.base.clone(), missing))
    }

    /// `None` if the answer is 404.
    async fn get<T: DeserializeOwned>(&self, url: Url) -> Result<Option<T>, ClientError> {
        let mut request = self.client.get(url);
        if let Some(Password(password)) = &self.password {
            request = request.basic_auth("mesolet", Some(password));
        }
        let base = || self.base.clone();
        let unreachable = |error| ClientError::Unreachable(base(), error);
        let reply = request.send().await.map_err(unreachable)?;
        let (status, text) = (reply.status(), reply.text().await.map_err(unreachable)?);
        match status {
            StatusCode::OK => self.decode(&text).map(Some),
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::METHOD_NOT_ALLOWED => {
                Err(ClientError::NotAScheduler(base(), "it refuses GET, as Mesos does".into()))
            }
            StatusCode::UNAUTHORIZED if self.password.is_some() => Err(ClientError::WrongPassword(base())),
            StatusCode::UNAUTHORIZED => Err(ClientError::PasswordRequired(base())),
            _ => Err(ClientError::Http(base(), status, text[..text.floor_char_boundary(MAX_QUOTED)].trim().into())),
        }
    }

    fn decode<T: DeserializeOwned>(&self, text: &str) -> Result<T, ClientError> {
        let invalid = |error: serde_json::Error| ClientError::NotAScheduler(self.base.clone(), error.to_string());
        let value: Value = serde_json::from_str(text).map_err(invalid)?;
        if value["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
            return Err(ClientError::NewerVersion(self.base.clone()));
        }
        serde_json::from_value(value).map_err(invalid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_segment_below_the_given_path() {
        let client = ConsoleClient::new("https://proxy/mesolet/", Login::default()).unwrap();
        assert_eq!(client.url(&["pods", "a/../b?c#d"]).as_str(), "https://proxy/mesolet/pods/a%2F..%2Fb%3Fc%23d");
    }

    #[test]
    fn a_password_leaves_this_machine_only_in_tls() {
        let login = Login { password: Some(Password("a password".into())), ca_file: None };
        let base = |address| ConsoleClient::new(address, login.clone()).map(|it| it.base.to_string());
        assert_eq!(base("host:1").unwrap(), "https://host:1/");
        assert_eq!(base("[::1]:1").unwrap(), "http://[::1]:1/");
        assert!(base("http://host:1").unwrap_err().to_string().contains("unencrypted"));
    }

    #[test]
    fn a_bad_address_is_refused_without_its_password() {
        for address in ["", "zk://a:2181/mesos", "a:port", "http://me:hunter2@a"] {
            let refusal = ConsoleClient::new(address, Login::default()).err().unwrap().to_string();
            assert!(!refusal.contains("hunter2"), "{refusal}");
        }
    }

    #[test]
    fn unknown_fields_and_states_are_ignored_but_a_newer_version_is_refused() {
        let client = ConsoleClient::new("a:1", Login::default()).unwrap();
        let why = r#"{"version":1,"more":1,"timeline":[],"notes":[],"pod":{"namespace":"n","name":"p","state":"frozen",
            "cause":"c","message":"m","fixes":[],"cpus":0.1,"mem":64,"restarts":0,"start":{}}}"#;
        assert_eq!(client.decode::<WhyReport>(why).unwrap().pod.diagnosis.state, crate::report::PodHealth::Unknown);
        assert!(client.decode::<WhyReport>(r#"{"version":2}"#).unwrap_err().to_string().contains("upgrade"));
    }
}
