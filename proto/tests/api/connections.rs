//! Finding the leader, credentials, TLS and the domain socket.

use std::fs;
use std::sync::Arc;

use mesolet_daemon::tls;
use mesolet_proto::client::{AgentClient, Auth, MasterClient, Settings};
use mesolet_proto::v1::{agent, master};
use serde_json::json;
use tokio::join;
use tokio::net::{TcpSocket, UnixListener};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};

use crate::mock::{Mock, Request};

fn list_agents(request: Request) {
    request.reply::<master::Response>(json!({"type": "GET_AGENTS", "get_agents": {}}));
}

#[tokio::test]
async fn the_leader_is_found_past_dead_and_following_masters_and_remembered() {
    let dead = TcpSocket::new_v4().unwrap();
    dead.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let (mut electing, mut follower, mut leader) = join!(Mock::start(), Mock::start(), Mock::start());
    let masters = format!("{},{},{}", dead.local_addr().unwrap(), electing.address, follower.address);
    let auth = Some(Auth::Basic { principal: "user".into(), secret: "hunter2".into() });
    let settings = Settings { auth, ..Settings::default() };
    assert!(!format!("{settings:?}").contains("hunter2"));
    let client = MasterClient::new(masters.parse().unwrap(), &settings).unwrap();
    let (agents, ()) = join!(client.agents(), async {
        electing.next().await.answer(503, "No leader elected");
        follower.next().await.redirect(format!("//{}/api/v1", leader.address));
        let request = leader.next().await;
        assert_eq!(request.headers["authorization"], "Basic dXNlcjpodW50ZXIy");
        list_agents(request);
    });
    agents.unwrap();

    let (refused, ()) = join!(client.agents(), async { leader.next().await.answer(401, "") });
    let error = refused.unwrap_err();
    assert!(error.is_permanent() && error.to_string().contains("give a principal and secret"), "{error}");
}

#[tokio::test]
async fn an_agent_gets_its_own_credentials_and_never_the_frameworks() {
    let basic = |principal: &str| Some(Auth::Basic { principal: principal.into(), secret: "s".into() });
    for (agent_auth, sent) in [(None, None), (basic("reader"), Some("Basic cmVhZGVyOnM="))] {
        let mut agent = Mock::start().await;
        let settings = Settings { auth: basic("framework"), agent_auth, ..Settings::default() };
        let client = AgentClient::new(agent.address.into(), &settings).unwrap();
        let (refused, ()) = join!(client.read_file("stdout", 0, None), async {
            let request = agent.next().await;
            assert_eq!(request.headers.get("authorization").map(|value| value.to_str().unwrap()), sent);
            request.answer(401, "");
        });
        assert!(refused.unwrap_err().to_string().contains("--agent-secret-file"));
    }
}

#[tokio::test]
async fn a_token_file_is_read_for_each_request() {
    let (file, mut master) = (tempfile::NamedTempFile::new().unwrap(), Mock::start().await);
    let auth = Some(Auth::TokenFile { path: file.path().to_owned(), principal: Some("me".into()) });
    let settings = Settings { auth, ..Settings::default() };
    assert_eq!(settings.principal(), Some("me"));
    let client = MasterClient::new(master.address.into(), &settings).unwrap();
    let empty = client.agents().await.unwrap_err();
    assert!(!empty.is_permanent() && empty.to_string().ends_with("it is empty"), "{empty}");
    for token in ["first", "second"] {
        fs::write(&file, format!("{token}\n")).unwrap();
        let (agents, ()) = join!(client.agents(), async {
            let request = master.next().await;
            assert_eq!(request.headers["authorization"], format!("Bearer {token}"));
            list_agents(request);
        });
        agents.unwrap();
        assert!(!format!("{settings:?}").contains(token));
    }
}

#[tokio::test]
async fn only_a_refusal_with_no_reason_names_an_acl() {
    let mut master = Mock::start().await;
    let client = MasterClient::new(master.address.into(), &Settings::default()).unwrap();
    for (body, names_acl) in [("403 Forbidden.", true), ("", true), ("this user is not trusted", false)] {
        let answer = async { master.next().await.answer(403, body) };
        let (refused, ()) = join!(client.call(master::call::Type::GetFlags), answer);
        assert_eq!(refused.unwrap_err().to_string().contains("view_flags"), names_acl, "{body}");
    }
}

#[tokio::test]
async fn a_loop_of_redirects_ends() {
    let mut master = Mock::start().await;
    let client = MasterClient::new(master.address.into(), &Settings::default()).unwrap();
    tokio::select! {
        result = client.agents() => assert!(result.unwrap_err().to_string().contains("disagree on who leads")),
        () = async { for _ in 0..20 { master.next().await.redirect(master.address.to_string()); } } => panic!("no end"),
    }
}

#[tokio::test]
async fn a_file_is_read_through_the_domain_socket_with_a_token() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("agent.sock");
    let mut agent = Mock::on_socket(UnixListener::bind(&socket).unwrap());
    let settings =
        Settings { agent_auth: Some(Auth::Bearer("token".into())), domain_socket: Some(socket), ..Settings::default() };
    let client = AgentClient::new(agent.address.into(), &settings).unwrap();
    let (read, ()) = join!(client.read_file("/log", 7, None), async {
        let request = agent.next().await;
        assert_eq!(request.headers["authorization"], "Bearer token");
        assert_eq!(
            json!(request.call::<agent::Call>()),
            json!({"type": "READ_FILE", "read_file": {"path": "/log", "offset": 7}})
        );
        request.reply::<agent::Response>(json!({"read_file": {"size": 9, "data": "aGk="}}));
    });
    assert_eq!(read.unwrap(), Some(agent::response::ReadFile { size: 9, data: b"hi".to_vec() }));
    let (absent, ()) = join!(client.read_file("/absent", 0, None), async { agent.next().await.answer(404, "") });
    assert_eq!(absent.unwrap(), None);
}

#[tokio::test]
async fn tls_checks_the_server_and_presents_the_client() {
    let provider = tls::insecure().crypto_provider().clone();
    let builder =
        || ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions().unwrap();
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let [cert, key] =
        [("cert", identity.cert.pem()), ("key", identity.signing_key.serialize_pem())].map(|(name, pem)| {
            fs::write(folder.path().join(name), pem).unwrap();
            Some(folder.path().join(name))
        });
    let server = |builder: tokio_rustls::rustls::ConfigBuilder<ServerConfig, _>| {
        let key = identity.signing_key.serialize_der().try_into().unwrap();
        builder.with_single_cert(vec![identity.cert.der().clone()], key).ok()
    };
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone()).build().unwrap();
    let mut master = Mock::start_with(server(builder().with_client_cert_verifier(clients))).await;
    let address = format!("https://{}", master.address);
    let client = |tls| MasterClient::new(address.parse().unwrap(), &Settings { tls, ..Settings::default() }).unwrap();

    let whole = tls::Files { ca: cert.clone(), cert, key };
    let untrusted = client(tls::Files { ca: None, ..whole.clone() }).agents().await.unwrap_err();
    assert!(untrusted.to_string().contains("certificate"), "{untrusted}");
    client(tls::Files { ca: whole.ca.clone(), ..tls::Files::default() }).agents().await.unwrap_err();
    let trusted = client(whole);
    join!(trusted.agents(), async { list_agents(master.next().await) }).0.unwrap();

    let mut pod = Mock::start_with(server(builder().with_no_client_auth())).await;
    let probe =
        mesolet_daemon::http::client_with(tls::insecure()).build().unwrap().get(format!("https://{}", pod.address));
    assert_eq!(join!(probe.send(), async { pod.next().await.answer(204, "") }).0.unwrap().status(), 204);
}
