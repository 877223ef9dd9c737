//! Asking a scheduler's operator's port.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mesolet_daemon::{http, tls};
use mesolet_pod::{PodName, printable};
use reqwest::{StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{PodReport, Status, VERSION, Why};
use crate::Error;

const PATIENCE: Duration = Duration::from_secs(30);
const SHORTEST_PASSWORD: usize = 12;
const LONGEST_REFUSAL: usize = 300;

/// Of the operator's port.
#[derive(Clone)]
pub struct Password(pub(crate) String);

impl Password {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let failed = |cause| Error::Operator(format!("cannot use the password in {}: {cause}", path.display()));
        match mesolet_daemon::secret_file::read(path).map_err(|error| failed(error.to_string()))? {
            text if text.contains(char::is_control) => Err(failed("it must be one line of text".to_owned())),
            text if text.chars().count() < SHORTEST_PASSWORD => {
                Err(failed(format!("it must have at least {SHORTEST_PASSWORD} characters")))
            }
            text => Ok(Self(text)),
        }
    }
}

/// What a client needs to be let in at the operator's port.
#[derive(Clone, Default)]
pub struct Login {
    pub password: Option<Password>,
    /// The authorities to trust for the port's certificate, in place of the system's.
    pub ca_file: Option<PathBuf>,
}

pub struct Scheduler {
    client: reqwest::Client,
    base: Url,
    password: Option<Password>,
}

impl Scheduler {
    /// `address` is a URL, or `HOST:PORT`, which means TLS if a password would otherwise cross a network. Nothing is
    /// sent yet.
    pub fn new(address: &str, Login { password, ca_file }: Login) -> Result<Self, Error> {
        let scheme = if address.contains("://") { "" } else { "http://" };
        let base = Url::parse(&format!("{scheme}{address}")).ok();
        let mut base = base.filter(|url| matches!(url.scheme(), "http" | "https")).ok_or_else(|| {
            Error::Operator(format!("{address:?} is not a scheduler's address; give HOST:PORT, or an http(s):// URL"))
        })?;
        if base.password().is_some() || !base.username().is_empty() {
            return Err(Error::Operator("give the scheduler's password in --password-file, not in its URL".to_owned()));
        }
        if password.is_some() && http::is_plaintext(&base) && (scheme.is_empty() || base.set_scheme("https").is_err()) {
            return Err(Error::Operator(format!(
                "the password would cross the network to {base} unencrypted; use https://, and give the scheduler \
                 --listen-cert-file and --listen-key-file"
            )));
        }
        let trust = tls::Files { ca: ca_file, ..tls::Files::default() }.client_config();
        let client = http::client_with(trust.map_err(|error| Error::Operator(error.to_string()))?).timeout(PATIENCE);
        let client = client.build().map_err(|error| Error::Operator(http::cause(&error)))?;
        Ok(Self { client, base, password })
    }

    pub async fn status(&self) -> Result<Status, Error> {
        self.expect(self.url(&["api", "v1", "status"])).await
    }

    /// How many executors are in each state of an upgrade. Empty for a scheduler that is too old to say.
    pub async fn rollout(&self) -> Result<BTreeMap<String, usize>, Error> {
        Ok(self.get(self.url(&["api", "v1", "rollout"])).await?.unwrap_or_default())
    }

    /// Its flags, by name.
    pub async fn settings(&self) -> Result<BTreeMap<String, String>, Error> {
        self.expect(self.url(&["configz"])).await
    }

    /// `None` if it has no such pod, and remembers none.
    pub(crate) async fn why(&self, pod: &PodName) -> Result<Option<Why>, Error> {
        self.get(self.url(&["api", "v1", "pods", &pod.namespace, &pod.name])).await
    }

    pub(crate) async fn search(&self, words: &str, limit: usize) -> Result<Vec<PodReport>, Error> {
        #[derive(serde::Deserialize)]
        struct Found {
            rows: Vec<PodReport>,
        }
        let mut url = self.url(&["api", "v1", "search", "pods"]);
        url.query_pairs_mut().append_pair("q", words).append_pair("limit", &limit.to_string());
        Ok(self.expect::<Found>(url).await?.rows)
    }

    fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        url
    }

    async fn expect<T: DeserializeOwned>(&self, url: Url) -> Result<T, Error> {
        let path = url.path().to_owned();
        self.get(url).await?.ok_or_else(|| self.failed(&format!("is no mesolet scheduler: it has no {path}")))
    }

    async fn get<T: DeserializeOwned>(&self, url: Url) -> Result<Option<T>, Error> {
        let mut request = self.client.get(url);
        if let Some(Password(password)) = &self.password {
            request = request.basic_auth("mesolet", Some(password));
        }
        let silent = |error: reqwest::Error| {
            let mut cause = http::cause(&error);
            if error.is_connect() && self.base.scheme() == "https" {
                cause += " (TLS needs --listen-cert-file there, and here its authority in --scheduler-ca-file)";
            }
            Error::Unanswered { address: self.base.to_string(), cause }
        };
        let reply = request.send().await.map_err(silent)?;
        let (status, text) = (reply.status(), reply.text().await.map_err(silent)?);
        match status {
            StatusCode::OK => self.decode(&text).map(Some),
            StatusCode::NOT_FOUND => Ok(None),
            StatusCode::METHOD_NOT_ALLOWED => {
                Err(self.failed("is no mesolet scheduler: it refuses GET, as Mesos does"))
            }
            StatusCode::UNAUTHORIZED if self.password.is_some() => Err(self.failed("refuses this password")),
            StatusCode::UNAUTHORIZED => Err(self.failed("asks for a password; give --password-file")),
            _ => {
                let text = text[..text.floor_char_boundary(LONGEST_REFUSAL)].trim();
                Err(self.failed(&format!("answers {status}: {}", printable(text))))
            }
        }
    }

    fn decode<T: DeserializeOwned>(&self, text: &str) -> Result<T, Error> {
        let foreign = |error: serde_json::Error| {
            self.failed(&format!("is no mesolet scheduler: {}", printable(&error.to_string())))
        };
        let value: Value = serde_json::from_str(text).map_err(foreign)?;
        if value["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
            return Err(self.failed("is a newer mesolet, whose answers this one cannot read; upgrade this one"));
        }
        serde_json::from_value(value).map_err(foreign)
    }

    fn failed(&self, what: &str) -> Error {
        Error::Operator(format!("{} {what}", self.base))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_stays_one_segment_below_the_given_path() {
        let scheduler = Scheduler::new("https://proxy/mesolet/", Login::default()).unwrap();
        assert_eq!(scheduler.url(&["pods", "a/../b?c#d"]).as_str(), "https://proxy/mesolet/pods/a%2F..%2Fb%3Fc%23d");
    }

    #[test]
    fn a_password_leaves_this_machine_only_in_tls() {
        let login = Login { password: Some(Password("a password".into())), ca_file: None };
        let base = |address| Scheduler::new(address, login.clone()).map(|it| it.base.to_string());
        assert_eq!(base("host:1").unwrap(), "https://host:1/");
        assert_eq!(base("[::1]:1").unwrap(), "http://[::1]:1/");
        assert!(base("http://host:1").unwrap_err().to_string().contains("unencrypted"));
    }

    #[test]
    fn a_bad_address_is_refused_without_its_password() {
        for address in ["", "zk://a:2181/mesos", "a:port", "http://me:hunter2@a"] {
            let refusal = Scheduler::new(address, Login::default()).err().unwrap().to_string();
            assert!(!refusal.contains("hunter2"), "{refusal}");
        }
    }

    #[test]
    fn unknown_fields_and_states_are_passed_over_but_a_newer_version_is_not() {
        let scheduler = Scheduler::new("a:1", Login::default()).unwrap();
        let why = r#"{"version":1,"more":1,"timeline":[],"notes":[],"pod":{"namespace":"n","name":"p","state":"frozen",
            "cause":"c","message":"m","fixes":[],"cpus":0.1,"mem":64,"restarts":0,"start":{}}}"#;
        assert_eq!(scheduler.decode::<Why>(why).unwrap().pod.diagnosis.state, super::super::State::Unknown);
        assert!(scheduler.decode::<Why>(r#"{"version":2}"#).unwrap_err().to_string().contains("upgrade"));
    }
}
