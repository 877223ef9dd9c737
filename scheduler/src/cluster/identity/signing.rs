//! Has the cluster's own signer issue a certificate. The scheduler holds no signing key: it only approves.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{CertificateSigningRequest, CertificateSigningRequestSpec};
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use mesolet_contract::identity::CertificatePurpose;
use mesolet_kubeapi::{Watched, watch};
use serde_json::json;

use super::denial::Denial;

const SIGNING_TIMEOUT: Duration = Duration::from_secs(30);

/// The signers whose requests the scheduler approves. Both sign only for nodes.
pub(crate) const SIGNERS: [&str; 2] = ["kubernetes.io/kube-apiserver-client-kubelet", "kubernetes.io/kubelet-serving"];

pub(super) fn pem(label: &str, der: &[u8]) -> String {
    // 48 bytes make one line.
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

/// Returns the certificate in PEM. The controller manager removes the request an hour later.
pub(super) async fn issue(
    client: &Client,
    purpose: CertificatePurpose,
    request: &[u8],
    node: &str,
    lifetime: Duration,
) -> Result<String, Denial> {
    let (signer, usage) =
        if purpose == CertificatePurpose::Serving { (SIGNERS[1], "server auth") } else { (SIGNERS[0], "client auth") };
    let api = Api::<CertificateSigningRequest>::all(client.clone());
    let request = CertificateSigningRequest {
        metadata: ObjectMeta { generate_name: Some("mesolet-".to_owned()), ..ObjectMeta::default() },
        spec: CertificateSigningRequestSpec {
            request: ByteString(pem("CERTIFICATE REQUEST", request).into()),
            signer_name: signer.to_owned(),
            usages: Some(vec!["digital signature".to_owned(), usage.to_owned()]),
            expiration_seconds: Some(lifetime.as_secs().try_into().unwrap_or(i32::MAX)),
            ..<_>::default()
        },
        status: None,
    };
    let created = api.create(&PostParams::default(), &request).await?;
    let name = created.name_any();
    let message = format!("mesolet found that root on node {node} holds this key");
    let approved = json!({"type": "Approved", "status": "True", "reason": "MesoletApproved", "message": message});
    // The UID is a precondition, so that another request of the same name is not approved.
    let approval = Patch::Merge(json!({"metadata": {"uid": created.uid()}, "status": {"conditions": [approved]}}));
    api.patch_approval(&name, &PatchParams::default(), &approval).await?;

    let mut versions = watch(api, &format!("metadata.name={name}"));
    let signed = async {
        loop {
            let version = match versions.next().await? {
                Watched::Listed(mut all) => all.pop(),
                Watched::Applied(request) => Some(request),
                Watched::Deleted(_) => return None,
                Watched::Failed(_) => None,
            };
            let status = version.and_then(|request| request.status).unwrap_or_default();
            let mut conditions = status.conditions.into_iter().flatten();
            if let Some(refusal) = conditions.find(|found| found.type_ == "Failed" || found.type_ == "Denied") {
                let message = refusal.message.unwrap_or_default();
                return Some(Err(Denial::SignerRefused { signer, request: name.clone(), message }));
            }
            if let Some(certificate) = status.certificate {
                return Some(Ok(String::from_utf8_lossy(&certificate.0).into_owned()));
            }
        }
    };
    let outcome = tokio::time::timeout(SIGNING_TIMEOUT, signed).await.ok().flatten();
    outcome.unwrap_or(Err(Denial::NotSigned { signer, request: name }))
}
