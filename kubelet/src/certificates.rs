//! The state of the node's certificates, for the metrics. The kubelet's caller gets and renews them.

use std::time::SystemTime;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CertificateStatus {
    /// `None` until the node has this certificate.
    pub client_expiry: Option<SystemTime>,
    pub serving_expiry: Option<SystemTime>,
    /// Each request is for both certificates.
    pub failed_requests: u64,
}
