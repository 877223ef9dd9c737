//! The node's key and certificates. The key is made here, lasts as long as the executor, and never leaves the node's
//! private directory.

use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use mesolet_contract::identity::{
    CertificatePurpose, CertificateRequests, CertificateResponse, IssuedCertificates, KEY_FILE, NodeNames, fingerprint,
};
use mesolet_daemon::{Backoff, atomic_file};
use mesolet_kubeapi::{Connection, kubeconfig};
use mesolet_kubelet::{CertificateStatus, ServerTls};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair, PublicKeyData};
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{info, warn};

use super::ClusterEvent;
use crate::checkpoint::{Checkpoint, SavedIdentity};

/// Between repeats of a request that is unanswered or refused.
const REQUEST_BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
/// The wall clock may be set, or the machine may sleep, so a long wait rereads the clock this often.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_secs(60);
const PURPOSES: [CertificatePurpose; 2] = [CertificatePurpose::Client, CertificatePurpose::Serving];

pub(super) struct Identity {
    root: PathBuf,
    sandbox: PathBuf,
    api_server: String,
    proxy_uses_kubeconfig: bool,
    key: KeyPair,
    saved: SavedIdentity,
    pub(super) connection: Connection,
    pub(super) tls: watch::Sender<ServerTls>,
    pub(super) proxy_kubeconfig: watch::Sender<Option<PathBuf>>,
    pub(super) status: watch::Sender<CertificateStatus>,
}

impl Identity {
    /// Loads the key, or generates one. Until the node has a certificate, the kubelet's port serves a self-signed one,
    /// so that the scheduler can check that this node holds the key.
    pub(super) fn open(root: &Path, sandbox: &Path, api_server: &str, proxy_uses_kubeconfig: bool) -> io::Result<Self> {
        // An unreadable key is replaced, which costs only another certificate request.
        let found = Checkpoint::identity(root).and_then(|saved| Some((KeyPair::from_pem(&saved.key).ok()?, saved)));
        let (key, saved) = match found {
            Some(found) => found,
            None => {
                let key = KeyPair::generate().map_err(io::Error::other)?;
                let saved = SavedIdentity { key: key.serialize_pem(), grant: None, renew_at: 0 };
                Checkpoint::save_identity(root, &saved)?;
                (key, saved)
            }
        };
        let self_signed = CertificateParams::default().self_signed(&key).map_err(io::Error::other)?;
        Ok(Self {
            root: root.to_owned(),
            api_server: api_server.to_owned(),
            sandbox: sandbox.to_owned(),
            proxy_uses_kubeconfig,
            connection: Connection::default(),
            tls: watch::Sender::new(ServerTls::new(self_signed.pem().as_bytes(), saved.key.as_bytes(), None)?),
            proxy_kubeconfig: watch::Sender::new(None),
            status: watch::Sender::default(),
            key,
            saved,
        })
    }

    /// Gets certificates, and new ones when most of their life has passed. Returns when the channels close.
    pub(super) async fn keep_renewed(
        mut self,
        names: NodeNames,
        mut responses: mpsc::Receiver<CertificateResponse>,
        events: mpsc::Sender<ClusterEvent>,
    ) {
        if let Some(grant) = self.saved.grant.clone() {
            match self.install(&grant).await {
                Ok(_) => _ = events.send(ClusterEvent::BindBlocked(None)).await,
                Err(error) => {
                    warn!("the node's certificates are of no use, so new ones are asked for: {error}");
                    self.saved.renew_at = 0;
                }
            }
        }
        loop {
            while let Some(left) = Duration::from_secs(self.saved.renew_at).checked_sub(since_epoch()) {
                // Late responses are discarded: a repeated request may be granted twice.
                _ = timeout(left.min(CLOCK_CHECK_INTERVAL), async { while responses.recv().await.is_some() {} }).await;
                if responses.is_closed() {
                    return;
                }
            }
            if self.request_certificates(&names, &mut responses, &events).await.is_none() {
                return;
            }
        }
    }

    /// Repeats the request until it is granted. Returns `None` if a channel closes.
    async fn request_certificates(
        &mut self,
        names: &NodeNames,
        responses: &mut mpsc::Receiver<CertificateResponse>,
        events: &mpsc::Sender<ClusterEvent>,
    ) -> Option<()> {
        let (mut backoff, mut last_problem, mut nonce) = (REQUEST_BACKOFF, String::new(), None);
        'asking: loop {
            let due = Instant::now() + backoff.next_jittered();
            let mut problem = match self.publish_key().and_then(|()| self.requests(names).map_err(io::Error::other)) {
                Ok(requests) => {
                    events.send(ClusterEvent::Send(requests.encode_with_challenge(nonce.clone()))).await.ok()?;
                    None
                }
                Err(error) => Some(format!("cannot make a certificate request: {error}")),
            };
            while let Ok(response) = timeout_at(due, responses.recv()).await {
                problem = Some(match response? {
                    CertificateResponse::Refused { challenge, .. } if challenge.is_some() && challenge != nonce => {
                        nonce = challenge;
                        backoff.reset();
                        continue 'asking;
                    }
                    CertificateResponse::Refused { cause, .. } => {
                        format!("the scheduler refuses the node a certificate: {cause}")
                    }
                    CertificateResponse::Granted(grant) => match self.install_and_save(grant).await {
                        Ok(()) => return events.send(ClusterEvent::BindBlocked(None)).await.ok(),
                        Err(error) => format!("the scheduler's certificates are of no use: {error}"),
                    },
                });
            }
            self.status.send_modify(|status| status.failed_requests += u64::from(problem.is_some()));
            if let Some(problem) = problem.filter(|problem| *problem != last_problem) {
                warn!("{}", mesolet_pod::printable(&problem));
                events.send(ClusterEvent::BindBlocked(Some(problem.clone()))).await.ok()?;
                last_problem = problem;
            }
        }
    }

    /// Proves to the scheduler that root holds the key, since only root can write in the sandbox.
    fn publish_key(&self) -> io::Result<()> {
        let text = fingerprint(&self.key.subject_public_key_info());
        atomic_file::write_unsynced(&self.sandbox.join(KEY_FILE), text.as_bytes(), 0o644)
    }

    fn requests(&self, names: &NodeNames) -> Result<CertificateRequests, rcgen::Error> {
        let request = |purpose: &CertificatePurpose| {
            let mut params = CertificateParams::new(purpose.alternative_names(names))?;
            let (common_name, organisation) = purpose.subject(names);
            params.distinguished_name = DistinguishedName::new();
            organisation.into_iter().for_each(|name| params.distinguished_name.push(DnType::OrganizationName, name));
            params.distinguished_name.push(DnType::CommonName, common_name);
            Ok((*purpose, params.serialize_request(&self.key)?.pem()?))
        };
        PURPOSES.iter().map(request).collect::<Result<_, _>>().map(CertificateRequests)
    }

    async fn install_and_save(&mut self, grant: IssuedCertificates) -> io::Result<()> {
        let (from, until) = self.install(&grant).await?;
        let renew_at = renewal_time(from, until, since_epoch().as_secs(), fastrand::f64());
        let left = renew_at.saturating_sub(since_epoch().as_secs());
        info!("the node has its certificates, and will renew them in {left} s");
        (self.saved.grant, self.saved.renew_at) = (Some(grant), renew_at);
        _ = Checkpoint::save_identity(&self.root, &self.saved).inspect_err(|error| warn!("{error}"));
        Ok(())
    }

    /// Starts using the certificates. Returns the period in which all of them are valid, in seconds since the epoch.
    async fn install(&self, grant: &IssuedCertificates) -> io::Result<(u64, u64)> {
        let certificate = |purpose| {
            grant.certificates.get(&purpose).ok_or_else(|| io::Error::other(format!("there is none for {purpose:?}")))
        };
        let (client_from, client_until) = validity(certificate(CertificatePurpose::Client)?, &self.key)?;
        let (serving_from, serving_until) = validity(certificate(CertificatePurpose::Serving)?, &self.key)?;
        let client_authorities = Some(grant.client_authorities.as_bytes()).filter(|pem| !pem.is_empty());
        let serving = certificate(CertificatePurpose::Serving)?;
        let tls = ServerTls::new(serving.as_bytes(), self.saved.key.as_bytes(), client_authorities)?;
        let kubeconfig_path = self.write_kubeconfig(grant, certificate(CertificatePurpose::Client)?)?;
        let config = kubeconfig::load(&kubeconfig_path).await.map_err(io::Error::other)?;
        if self.proxy_uses_kubeconfig {
            self.proxy_kubeconfig.send_replace(Some(kubeconfig_path));
        }
        self.tls.send_replace(tls);
        self.connection.replace(config).map_err(io::Error::other)?;
        let time = |seconds: u64| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds));
        self.status.send_modify(|it| (it.client_expiry, it.serving_expiry) = (time(client_until), time(serving_until)));
        Ok((client_from.max(serving_from), client_until.min(serving_until)))
    }

    fn write_kubeconfig(&self, grant: &IssuedCertificates, certificate: &str) -> io::Result<PathBuf> {
        let data = |pem: &str| (!pem.is_empty()).then(|| BASE64_STANDARD.encode(pem));
        let cluster = json!({"server": self.api_server, "certificate-authority-data": data(&grant.server_authorities)});
        let user = json!({"client-certificate-data": data(certificate), "client-key-data": data(&self.saved.key)});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "node",
            "contexts": [{"name": "node", "context": {"cluster": "cluster", "user": "kubelet"}}],
            "clusters": [{"name": "cluster", "cluster": cluster}],
            "users": [{"name": "kubelet", "user": user}],
        });
        let (path, text) = (Checkpoint::directory(&self.root).join("kubelet.kubeconfig"), config.to_string());
        // A child that restarts on a full disk must still reach the API server, if only to report that.
        if std::fs::read_to_string(&path).is_ok_and(|written| written == text) {
            return Ok(path);
        }
        atomic_file::write_unsynced(&path, text.as_bytes(), 0o600).map(|()| path)
    }
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn validity(pem: &str, key: &KeyPair) -> io::Result<(u64, u64)> {
    let unreadable = || io::Error::other("one is not a certificate");
    let pem = x509_parser::pem::parse_x509_pem(pem.as_bytes()).map_err(|_| unreadable())?.1;
    let certificate = pem.parse_x509().map_err(|_| unreadable())?;
    if certificate.public_key().raw != key.subject_public_key_info() {
        return Err(io::Error::other("one is for another key"));
    }
    let seconds = |time: x509_parser::time::ASN1Time| u64::try_from(time.timestamp()).unwrap_or_default();
    Ok((seconds(certificate.validity().not_before), seconds(certificate.validity().not_after)))
}

/// Between 70% and 90% of the certificates' life, so that nodes that started together do not renew together. Signers
/// backdate a certificate, so a short one may be past that when it arrives.
fn renewal_time(from: u64, until: u64, now: u64, random: f64) -> u64 {
    const DAY: u64 = 24 * 60 * 60;
    let life = until.saturating_sub(from);
    let mut planned = from + (life as f64 * (0.7 + 0.2 * random)) as u64;
    // The usual alert on a kubelet's certificate fires a week before it expires, so renew 8 to 10 days before.
    if life >= 20 * DAY {
        planned = planned.min(until - 10 * DAY + (2.0 * DAY as f64 * random) as u64);
    }
    planned.max(now + (until.saturating_sub(now) / 2).max(10))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_comes_late_in_a_certificates_life_and_never_at_once() {
        assert_eq!([0.0, 0.5].map(|random| renewal_time(1000, 2001, 1000, random)), [1700, 1800]);
        assert_eq!(renewal_time(0, 360, 300, 0.0), 330);
        assert_eq!(renewal_time(0, 360, 400, 0.0), 410);
    }

    #[test]
    fn a_certificate_for_a_month_is_renewed_with_over_a_week_left() {
        let days_left = |days: u64, random| days - renewal_time(0, days * 86400, 0, random) / 86400;
        assert_eq!([days_left(30, 0.0), days_left(30, 1.0), days_left(360, 0.25)], [10, 8, 90]);
    }

    #[test]
    fn a_restarted_child_keeps_the_key_and_takes_no_certificate_for_another() {
        mesolet_daemon::tls::install_provider();
        let root = tempfile::tempdir().unwrap();
        Checkpoint::open(root.path()).unwrap();
        let open = || Identity::open(root.path(), root.path(), "https://127.0.0.1:1", false).unwrap().key;
        let certificate = |key: &KeyPair| CertificateParams::default().self_signed(key).unwrap().pem();
        validity(&certificate(&open()), &open()).unwrap();
        let error = validity(&certificate(&KeyPair::generate().unwrap()), &open()).unwrap_err();
        assert_eq!(error.to_string(), "one is for another key");
    }

    #[tokio::test]
    async fn a_challenge_comes_back_with_the_next_request() {
        mesolet_daemon::tls::install_provider();
        let root = tempfile::tempdir().unwrap();
        Checkpoint::open(root.path()).unwrap();
        let identity = Identity::open(root.path(), root.path(), "https://127.0.0.1:1", false).unwrap();
        let names = NodeNames { node: "a".into(), hostname: "a".into(), ip: None };
        let ((responses, received), (events, mut sent)) = (mpsc::channel(1), mpsc::channel(1));
        tokio::spawn(identity.keep_renewed(names, received, events));
        let mut next_challenge = async || {
            let Some(ClusterEvent::Send(request)) = sent.recv().await else { panic!("it sent no request") };
            CertificateRequests::decode_with_challenge(&request).unwrap().1
        };
        assert_eq!(next_challenge().await, None);
        responses
            .send(CertificateResponse::Refused { cause: String::new(), challenge: Some("0a".into()) })
            .await
            .unwrap();
        // A request may have been repeated meanwhile.
        assert_eq!([next_challenge().await, next_challenge().await].last().unwrap().as_deref(), Some("0a"));
    }

    #[test]
    fn version_1_reads() {
        let root = tempfile::tempdir().unwrap();
        Checkpoint::open(root.path()).unwrap();
        let grant = r#"{"server_authorities":"a","client_authorities":"b","certificates":{"client":"c"}}"#;
        let stored = format!(r#"{{"version":1,"content":{{"key":"k","grant":{grant},"renew_at":9}}}}"#);
        std::fs::write(root.path().join("executor/identity"), stored).unwrap();
        let saved = Checkpoint::identity(root.path()).unwrap();
        assert_eq!((saved.renew_at, saved.grant.unwrap().certificates[&CertificatePurpose::Client].as_str()), (9, "c"));
    }
}
