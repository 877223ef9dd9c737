//! Has the cluster's own signer issue a certificate. The scheduler holds no signing key: it only approves.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use futures::future::join_all;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use mesolet_contract::identity::{CertificatePurpose, NodeNames};
use mesolet_kubeapi::{Watched, status_code, watch};
use serde_json::json;

use super::denial::Denial;
use super::request::CheckedRequests;

const SIGNING_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_REFUSED_AFTER: Duration = Duration::from_secs(300);

/// The signers whose requests the scheduler approves. Both sign only for nodes.
pub(crate) const SIGNERS: [&str; 2] = ["kubernetes.io/kube-apiserver-client-kubelet", "kubernetes.io/kubelet-serving"];

pub(super) fn pem(label: &str, der: &[u8]) -> String {
    // 48 bytes make one line.
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

/// A CertificateSigningRequest that the scheduler has created.
#[derive(Clone)]
struct OpenRequest {
    names: NodeNames,
    key: Vec<u8>,
    name: String,
    uid: Option<String>,
    created: Instant,
    is_approved: bool,
}

/// An executor repeats its request every few seconds until it has all of its certificates. Each repeat waits for the
/// objects that the first created, so that a signer that never signs does not fill the API server with them.
#[derive(Clone)]
pub(super) struct Signing {
    api: Api<CertificateSigningRequest>,
    open: Arc<Mutex<BTreeMap<(String, CertificatePurpose), OpenRequest>>>,
}

impl Signing {
    pub(super) fn new(client: Client) -> Self {
        Self { api: Api::all(client), open: Arc::default() }
    }

    /// Returns the certificates in PEM. The controller manager removes the requests an hour later.
    pub(super) async fn issue(
        &self,
        checked: &CheckedRequests,
        names: &NodeNames,
        lifetime: Duration,
    ) -> Result<BTreeMap<CertificatePurpose, String>, Denial> {
        let issue = async |(purpose, request): &(CertificatePurpose, Vec<u8>)| {
            let slot = (names.node.clone(), *purpose);
            let known = self.open().get(&slot).filter(|it| it.key == checked.key && it.names == *names).cloned();
            let mut open = match known {
                Some(open) => open,
                None => {
                    let object = self.api.create(&PostParams::default(), &object(*purpose, request, lifetime)).await?;
                    let (name, uid, created) = (object.name_any(), object.uid(), Instant::now());
                    OpenRequest {
                        names: names.clone(),
                        key: checked.key.clone(),
                        name,
                        uid,
                        created,
                        is_approved: false,
                    }
                }
            };
            let result = self.approve_and_wait(&mut open, signer_and_usage(*purpose).0).await;
            // An operator may have corrected the signer that refused.
            let is_refused = matches!(result, Err(Denial::SignerRefused { .. }));
            if matches!(result, Ok(None)) || (is_refused && open.created.elapsed() > RETRY_REFUSED_AFTER) {
                self.open().remove(&slot);
            } else {
                self.open().insert(slot, open.clone());
            }
            Ok((*purpose, result?.ok_or(Denial::RequestDeleted { request: open.name })?))
        };
        let mut pending = Vec::new();
        for request in &checked.requests {
            pending.push(issue(request));
        }
        // Each runs to its end, so that every created object is remembered.
        let certificates = join_all(pending).await.into_iter().collect::<Result<_, Denial>>()?;
        self.open().retain(|(node, _), _| *node != names.node);
        Ok(certificates)
    }

    fn open(&self) -> MutexGuard<'_, BTreeMap<(String, CertificatePurpose), OpenRequest>> {
        self.open.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if the request has been deleted.
    async fn approve_and_wait(&self, open: &mut OpenRequest, signer: &'static str) -> Result<Option<String>, Denial> {
        if !open.is_approved {
            let message = format!("mesolet found that root on node {} holds this key", open.names.node);
            let approved =
                json!({"type": "Approved", "status": "True", "reason": "MesoletApproved", "message": message});
            // The UID is a precondition, so that another request of the same name is not approved.
            let approval = Patch::Merge(json!({"metadata": {"uid": open.uid}, "status": {"conditions": [approved]}}));
            match self.api.patch_approval(&open.name, &PatchParams::default(), &approval).await {
                Err(error) if matches!(status_code(&error), Some(404 | 409 | 422)) => return Ok(None),
                approved => open.is_approved = approved.map(|_| true)?,
            }
        }
        let (request, mut versions) =
            (open.name.clone(), watch(self.api.clone(), &format!("metadata.name={}", open.name)));
        let signed = async {
            while let Some(change) = versions.next().await {
                let version = match change {
                    Watched::Listed(mut all) => all.pop(),
                    Watched::Applied(request) => Some(request),
                    Watched::Deleted(_) => None,
                    Watched::Failed(_) => continue,
                };
                let Some(version) = version.filter(|version| version.uid() == open.uid) else { break };
                let status = version.status.unwrap_or_default();
                let mut conditions = status.conditions.into_iter().flatten();
                if let Some(refusal) = conditions.find(|found| found.type_ == "Failed" || found.type_ == "Denied") {
                    let message = refusal.message.unwrap_or_default();
                    return Err(Denial::SignerRefused { signer, request: request.clone(), message });
                }
                if let Some(certificate) = status.certificate {
                    return Ok(Some(String::from_utf8_lossy(&certificate.0).into_owned()));
                }
            }
            Ok(None)
        };
        let outcome = tokio::time::timeout(SIGNING_TIMEOUT, signed).await;
        outcome.unwrap_or(Err(Denial::NotSigned { signer, request }))
    }
}

fn signer_and_usage(purpose: CertificatePurpose) -> (&'static str, &'static str) {
    if purpose == CertificatePurpose::Serving { (SIGNERS[1], "server auth") } else { (SIGNERS[0], "client auth") }
}

fn object(purpose: CertificatePurpose, request: &[u8], lifetime: Duration) -> CertificateSigningRequest {
    let (signer, usage) = signer_and_usage(purpose);
    CertificateSigningRequest {
        metadata: ObjectMeta { generate_name: Some("mesolet-".to_owned()), ..ObjectMeta::default() },
        spec: CertificateSigningRequestSpec {
            request: ByteString(pem("CERTIFICATE REQUEST", request).into()),
            signer_name: signer.to_owned(),
            usages: Some(vec!["digital signature".to_owned(), usage.to_owned()]),
            expiration_seconds: Some(lifetime.as_secs().try_into().unwrap_or(i32::MAX)),
            ..<_>::default()
        },
        status: None,
    }
}

#[cfg(test)]
mod tests {
    use axum::Json;
    use axum::http::Method;
    use mesolet_kubeapi::{Connection, Rate};
    use serde_json::Value;

    use super::*;

    /// An API server that counts the requests created in it, and lists the newest with the given status.
    #[derive(Default)]
    struct Signer {
        created: usize,
        status: Option<Value>,
    }

    #[tokio::test]
    async fn a_repeat_reuses_its_request_until_that_is_deleted_or_granted() {
        let signer = Arc::new(Mutex::new(Signer::default()));
        let shared = signer.clone();
        let answer = move |method: Method| async move {
            let mut signer = shared.lock().unwrap();
            signer.created += usize::from(method == Method::POST);
            let object = json!({"metadata": {"name": "r", "uid": signer.created.to_string()}, "status": signer.status});
            let items = Vec::from_iter(signer.status.as_ref().map(|_| &object));
            Json(if method == Method::GET {
                json!({"metadata": {"resourceVersion": "1"}, "items": items})
            } else {
                object
            })
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());

        mesolet_daemon::tls::install_provider();
        let signing = Signing::new(Connection::new(config).unwrap().client(Rate::UNLIMITED));
        let checked = CheckedRequests { key: vec![1], requests: vec![(CertificatePurpose::Client, Vec::new())] };
        let names = NodeNames { node: "a".into(), hostname: "a".into(), ip: None };
        let (refused, signed) = (json!({"conditions": [{"type": "Failed"}]}), json!({"certificate": "YQ=="}));
        for (status, is_granted, created) in [
            (Some(&refused), false, 1),
            (Some(&refused), false, 1),
            (None, false, 1),
            (Some(&signed), true, 2),
            (Some(&signed), true, 3),
        ] {
            signer.lock().unwrap().status = status.cloned();
            let issued = signing.issue(&checked, &names, Duration::from_secs(600)).await;
            assert_eq!((issued.is_ok(), signer.lock().unwrap().created), (is_granted, created));
        }
    }
}
