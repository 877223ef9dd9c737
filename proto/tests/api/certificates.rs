//! Which certificates an executor accepts from its agent, and other clients from a master.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Arc;

use mesolet_daemon::tls;
use mesolet_proto::client::{AgentClient, OwnAgent, Settings};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, GeneralSubtree, IsCa, KeyPair, NameConstraints,
};
use tempfile::TempDir;
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::version::{TLS12, TLS13};
use tokio_rustls::rustls::{ServerConfig, SupportedProtocolVersion};

use crate::mock::Mock;

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority(name: &str, name_constraints: Option<NameConstraints>) -> Authority {
    let mut params = CertificateParams::default();
    (params.is_ca, params.name_constraints) = (IsCa::Ca(BasicConstraints::Unconstrained), name_constraints);
    params.distinguished_name.push(DnType::CommonName, name);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

struct Identity {
    der: Vec<u8>,
    key: KeyPair,
}

impl Identity {
    fn new(issuer: &Authority, common_name: &str, names: &[&str]) -> Self {
        let mut params = CertificateParams::new(Vec::from_iter(names.iter().map(|&name| name.to_owned()))).unwrap();
        params.distinguished_name.push(DnType::CommonName, common_name);
        let key = KeyPair::generate().unwrap();
        Self { der: params.signed_by(&key, issuer).unwrap().der().to_vec(), key }
    }

    /// As `openssl x509 -req` makes it. Its signature is no longer good, which only a check of its chain would notice.
    fn of_version_1(mut self) -> Self {
        let version = self.der.windows(5).position(|bytes| bytes == [0xa0, 3, 2, 1, 2]).unwrap();
        self.der[version + 4] = 0;
        self
    }

    fn pem(&self) -> String {
        let body = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, &self.der);
        format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
    }

    async fn serve(&self, version: &'static SupportedProtocolVersion) -> Mock {
        let provider = tls::insecure().crypto_provider().clone();
        let key = provider.key_provider.load_private_key(self.key.serialize_der().try_into().unwrap()).unwrap();
        let identity = SingleCertAndKey::from(CertifiedKey::new(vec![self.der.clone().into()], key));
        let builder = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[version]).unwrap();
        Mock::start_with(Some(builder.with_no_client_auth().with_cert_resolver(Arc::new(identity)))).await
    }
}

/// The files that an executor's `LIBPROCESS_SSL_*` variables name.
struct Executor {
    folder: TempDir,
    variables: BTreeMap<String, String>,
}

impl Executor {
    fn with(files: &[(&str, String)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut variables = BTreeMap::from([("LIBPROCESS_SSL_ENABLED".to_owned(), "1".to_owned())]);
        for (name, text) in files {
            let path = folder.path().join(name);
            fs::write(&path, text).unwrap();
            let value = if *name == "CA_DIR" { folder.path() } else { &path };
            variables.insert(format!("LIBPROCESS_SSL_{name}"), value.display().to_string());
        }
        Self { folder, variables }
    }

    fn client(&self, agent: &Mock) -> AgentClient {
        let own = OwnAgent::new(&agent.address.to_string(), |name| self.variables.get(name).cloned()).unwrap();
        AgentClient::for_executor(own.endpoint, &own.settings).unwrap()
    }

    /// The result is the same with either version of TLS.
    async fn dial(&self, identity: &Identity) -> Result<(), String> {
        let (mut older, mut newer) = (identity.serve(&TLS12).await, identity.serve(&TLS13).await);
        let result = call(&self.client(&older), &mut older).await;
        assert_eq!(call(&self.client(&newer), &mut newer).await.is_ok(), result.is_ok());
        result
    }
}

async fn call(client: &AgentClient, server: &mut Mock) -> Result<(), String> {
    tokio::select! {
        result = client.date() => result.map(drop).map_err(|error| error.to_string()),
        () = async { loop { server.next().await.answer(200, ""); } } => unreachable!(),
    }
}

fn hostname() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname").unwrap().trim().to_owned()
}

#[track_caller]
fn assert_refused(result: Result<(), String>, cause: &str) {
    assert!(result.as_ref().is_err_and(|error| error.contains(cause)), "{result:?}");
}

#[tokio::test]
async fn the_agents_own_certificate_is_accepted_whatever_it_names() {
    let ca = authority("ca", None);
    for own in [Identity::new(&ca, "x", &["far.example"]), Identity::new(&ca, "mesos", &[]).of_version_1()] {
        let files = [("CERT_FILE", own.pem()), ("KEY_FILE", own.key.serialize_pem())];
        assert_eq!(Executor::with(&files).dial(&own).await, Ok(()));
        assert_eq!(Executor::with(&files[..1]).dial(&own).await, Ok(()));
    }
}

#[tokio::test]
async fn the_agents_own_certificate_is_refused_without_its_key() {
    let own = Identity::new(&authority("ca", None), "mesos", &[]);
    let copy = Identity { der: own.der.clone(), key: KeyPair::generate().unwrap() };
    assert_refused(Executor::with(&[("CERT_FILE", own.pem())]).dial(&copy).await, "BadSignature");
}

#[tokio::test]
async fn a_renewed_certificate_is_accepted_before_and_after_the_agent_restarts() {
    let ca = authority("ca", None);
    let (old, new) = (Identity::new(&ca, "mesos", &[]), Identity::new(&ca, "mesos", &[]));
    let executor = Executor::with(&[("CERT_FILE", old.pem())]);
    let (mut before, mut after) = (old.serve(&TLS12).await, new.serve(&TLS12).await);
    let clients = [executor.client(&before), executor.client(&after)];
    fs::write(executor.folder.path().join("CERT_FILE"), new.pem()).unwrap();
    assert_eq!([call(&clients[0], &mut before).await, call(&clients[1], &mut after).await], [Ok(()), Ok(())]);
}

#[tokio::test]
async fn another_certificate_needs_a_good_chain_and_the_address_or_this_machines_name() {
    let (ca, host) = (authority("ca", None), hostname());
    for source in ["CA_FILE", "CA_DIR"] {
        let executor = Executor::with(&[(source, ca.pem())]);
        for (common_name, names) in [("x", &["127.0.0.1"][..]), ("x", &["localhost"]), (&host, &[])] {
            assert_eq!(executor.dial(&Identity::new(&ca, common_name, names)).await, Ok(()), "{source} {names:?}");
        }
    }
}

#[tokio::test]
async fn a_wrong_certificate_is_refused_with_the_cause() {
    let (ca, host) = (authority("ca", None), hostname());
    let executor = Executor::with(&[("CA_FILE", ca.pem()), ("CERT_FILE", Identity::new(&ca, "executor", &[]).pem())]);
    for (identity, cause) in [
        (Identity::new(&authority("other", None), "x", &["127.0.0.1"]), "CERT_FILE, and is not signed by a CA that"),
        (Identity::new(&ca, &host, &["far.example", "10.9.9.9"]), "for far.example, 10.9.9.9, not for 127.0.0.1 or"),
        (Identity::new(&ca, "far.example", &[]), "the common name far.example"),
        (Identity::new(&ca, &host, &[]).of_version_1(), "version 1"),
    ] {
        assert_refused(executor.dial(&identity).await, cause);
    }
    assert_refused(Executor::with(&[]).dial(&Identity::new(&ca, "x", &["127.0.0.1"])).await, "CA");
}

#[tokio::test]
async fn a_common_name_does_not_escape_name_constraints() {
    let permitted_subtrees = vec![GeneralSubtree::DnsName("far.example".to_owned())];
    let ca = authority("ca", Some(NameConstraints { permitted_subtrees, excluded_subtrees: Vec::new() }));
    let executor = Executor::with(&[("CA_FILE", ca.pem())]);
    assert_refused(executor.dial(&Identity::new(&ca, &hostname(), &[])).await, "common name");
}

#[tokio::test]
async fn other_clients_accept_only_the_name_that_they_dialled() {
    let ca = authority("ca", None);
    let own = Identity::new(&ca, "localhost", &[]);
    let files = Executor::with(&[("ca", ca.pem()), ("cert", own.pem()), ("key", own.key.serialize_pem())]);
    let [ca, cert, key] = ["ca", "cert", "key"].map(|name| Some(files.folder.path().join(name)));
    let (settings, mut server) =
        (Settings { tls: tls::Files { ca, cert, key }, ..Settings::default() }, own.serve(&TLS12).await);
    let port = server.address.port();
    let client = |host| AgentClient::new(format!("https://{host}:{port}").parse().unwrap(), &settings).unwrap();
    assert_eq!(call(&client("localhost"), &mut server).await, Ok(()));
    assert_refused(call(&client("127.0.0.1"), &mut server).await, "not for 127.0.0.1;");
}

#[test]
fn a_renewed_client_certificate_is_presented_once_its_key_matches() {
    let dir = TempDir::new().unwrap();
    let (cert, key) = (dir.path().join("cert"), dir.path().join("key"));
    let [old, new] = ["old", "new"].map(|name| rcgen::generate_simple_self_signed([name.to_owned()]).unwrap());
    fs::write(&cert, old.cert.pem()).unwrap();
    fs::write(&key, old.signing_key.serialize_pem()).unwrap();
    let config = tls::Files { ca: None, cert: Some(cert.clone()), key: Some(key.clone()) }.client_config().unwrap();
    let presented = || config.client_auth_cert_resolver.resolve(&[], &[]).unwrap().cert[0].clone();
    fs::write(&cert, new.cert.pem()).unwrap();
    assert_eq!(presented(), *old.cert.der());
    fs::write(&key, new.signing_key.serialize_pem()).unwrap();
    assert_eq!(presented(), *new.cert.der());
}
