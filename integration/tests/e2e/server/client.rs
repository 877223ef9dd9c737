//! Requests straight to the kubelet's port.

use std::path::{Path, PathBuf};

use mesolet_daemon::tls::Files;
use mesolet_integration::{ControlPlane, Machine, NODE_IP};
use serde_json::Value;

/// The files of a certificate and its key.
pub(super) type Identity = (PathBuf, PathBuf);

pub(super) fn self_signed(machine: &Machine, name: &str) -> Identity {
    let (key, mut params) =
        (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::new([NODE_IP.to_owned()]).unwrap());
    params.distinguished_name.push(rcgen::DnType::CommonName, name);
    params.distinguished_name.push(rcgen::DnType::OrganizationName, "system:masters");
    let certificate = machine.write(format!("{name}.crt"), params.self_signed(&key).unwrap().pem());
    (certificate, machine.write(format!("{name}.key"), key.serialize_pem()))
}

pub(super) struct Client {
    http: reqwest::Client,
    token: Option<String>,
    /// On the test's own thread, which is inside the machine.
    runtime: tokio::runtime::Runtime,
}

impl Client {
    pub(super) fn new(authority: &Path, identity: Option<&Identity>, token: Option<&str>) -> Self {
        let (cert, key) = identity.cloned().unzip();
        let tls = Files { ca: Some(authority.to_owned()), cert, key }.client_config().unwrap();
        // Between two calls nothing runs that would see the server close an idle connection.
        let http = mesolet_daemon::http::client_with(tls).no_proxy().pool_max_idle_per_host(0).build().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self { http, token: token.map(str::to_owned), runtime }
    }

    pub(super) fn with_certificate(plane: &ControlPlane, identity: &Identity) -> Self {
        Self::new(&plane.ca_file(), Some(identity), None)
    }

    pub(super) fn send(&self, method: &str, path: &str) -> (u16, Vec<u8>) {
        let mut request = self.http.request(method.parse().unwrap(), format!("https://{NODE_IP}:10250{path}"));
        if let Some(token) = &self.token {
            request = request.bearer_auth(token);
        }
        self.runtime.block_on(async {
            let response = request.send().await.unwrap();
            (response.status().as_u16(), response.bytes().await.unwrap().into())
        })
    }

    pub(super) fn get(&self, path: &str) -> (u16, String) {
        let (status, body) = self.send("GET", path);
        (status, String::from_utf8_lossy(&body).into_owned())
    }

    #[track_caller]
    pub(super) fn text(&self, path: &str) -> String {
        let (status, body) = self.get(path);
        assert_eq!(status, 200, "{path}: {body}");
        body
    }

    #[track_caller]
    pub(super) fn json(&self, path: &str) -> Value {
        serde_json::from_str(&self.text(path)).unwrap()
    }
}
