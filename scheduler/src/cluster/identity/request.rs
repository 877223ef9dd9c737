//! Checks that an executor asks for its own node's certificates, and for nothing more.

use std::net::IpAddr;

use mesolet_contract::identity::{CertificatePurpose, CertificateRequests, NodeNames};
use x509_parser::oid_registry::{OID_X509_COMMON_NAME, OID_X509_ORGANIZATION_NAME};
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509CertificationRequest as Request};

use super::denial::InvalidRequest::Malformed;
use super::denial::{Denial, InvalidRequest};

const MAX_REQUEST_BYTES: usize = 16 << 10;

pub(super) struct CheckedRequests {
    /// The `SubjectPublicKeyInfo` of every request.
    pub(super) key: Vec<u8>,
    /// In DER, so that exactly the bytes that were checked are signed, whatever else the PEM held.
    pub(super) requests: Vec<(CertificatePurpose, Vec<u8>)>,
}

pub(super) fn check(requests: &CertificateRequests, names: &NodeNames) -> Result<CheckedRequests, Denial> {
    let (mut key, mut checked) = (None, Vec::new());
    for (&purpose, pem) in &requests.0 {
        if purpose == CertificatePurpose::Proxy {
            return Err(Denial::ProxyCertificate);
        }
        let (der, own_key) = check_one(pem, purpose, names).map_err(|cause| Denial::InvalidRequest(purpose, cause))?;
        if *key.get_or_insert_with(|| own_key.clone()) != own_key {
            return Err(Denial::InvalidRequest(purpose, Malformed("is for another key than the others")));
        }
        checked.push((purpose, der));
    }
    Ok(CheckedRequests { key: key.ok_or(Denial::NoRequest)?, requests: checked })
}

/// Returns the request in DER, and its key.
fn check_one(pem: &str, purpose: CertificatePurpose, names: &NodeNames) -> Result<(Vec<u8>, Vec<u8>), InvalidRequest> {
    if pem.len() > MAX_REQUEST_BYTES {
        return Err(Malformed("is too long"));
    }
    let der = x509_parser::pem::parse_x509_pem(pem.as_bytes()).map_err(|_| Malformed("is not PEM"))?.1.contents;
    let Ok(([], request)) = Request::from_der(&der) else { return Err(Malformed("is malformed")) };
    request.verify_signature().map_err(|_| Malformed("is not signed by its key"))?;
    check_names(&request, purpose, names)?;
    Ok((der.clone(), request.certification_request_info.subject_pki.raw.to_vec()))
}

fn check_names(request: &Request, purpose: CertificatePurpose, names: &NodeNames) -> Result<(), InvalidRequest> {
    let (common_name, organisation) = purpose.subject(names);
    let allowed = organisation.map(|name| (OID_X509_ORGANIZATION_NAME, name));
    let allowed = allowed.into_iter().chain([(OID_X509_COMMON_NAME, common_name.as_str())]);
    let subject = &request.certification_request_info.subject;
    let requested = subject.iter_attributes().map(|part| (part.attr_type().clone(), part.as_str().unwrap_or_default()));
    if !requested.eq(allowed) {
        return Err(InvalidRequest::Subject { requested: subject.to_string(), allowed: common_name.clone() });
    }
    // The signer would read a second set of extensions, which the loop below would miss.
    if request.certification_request_info.attributes().len() > 1 {
        return Err(Malformed("has more than one attribute"));
    }
    let allowed = purpose.alternative_names(names);
    for extension in request.requested_extensions().into_iter().flatten() {
        let ParsedExtension::SubjectAlternativeName(list) = extension else {
            return Err(Malformed("asks for an extension other than names"));
        };
        for name in &list.general_names {
            let text = match *name {
                GeneralName::DNSName(host) => Some(host.to_owned()),
                GeneralName::IPAddress(bytes) => address(bytes).map(|ip| ip.to_string()),
                _ => None,
            };
            if !text.as_ref().is_some_and(|text| allowed.contains(text)) {
                let requested = text.unwrap_or_else(|| name.to_string());
                return Err(InvalidRequest::AlternativeName { requested, allowed });
            }
        }
    }
    Ok(())
}

fn address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

#[cfg(test)]
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, KeyPair, PublicKeyData};

    use super::*;

    fn names() -> NodeNames {
        NodeNames { node: "a-5052".into(), hostname: "A".into(), ip: Some([10, 0, 0, 1].into()) }
    }

    fn params(organisation: Option<&str>, common_name: &str, alternatives: &[&str]) -> CertificateParams {
        let mut params =
            CertificateParams::new(Vec::from_iter(alternatives.iter().map(|&name| name.to_owned()))).unwrap();
        params.distinguished_name = DistinguishedName::new();
        organisation.into_iter().for_each(|name| params.distinguished_name.push(DnType::OrganizationName, name));
        params.distinguished_name.push(DnType::CommonName, common_name);
        params
    }

    fn pem(params: &CertificateParams, key: &KeyPair) -> String {
        params.serialize_request(key).unwrap().pem().unwrap()
    }

    fn valid_requests(key: &KeyPair) -> CertificateRequests {
        let nodes = Some("system:nodes");
        CertificateRequests(
            [
                (CertificatePurpose::Client, pem(&params(nodes, "system:node:a-5052", &[]), key)),
                (
                    CertificatePurpose::Serving,
                    pem(&params(nodes, "system:node:a-5052", &["a", "a-5052", "10.0.0.1"]), key),
                ),
            ]
            .into(),
        )
    }

    #[test]
    fn a_request_for_the_agents_own_names_passes() {
        let key = KeyPair::generate().unwrap();
        assert_eq!(check(&valid_requests(&key), &names()).unwrap().key, key.subject_public_key_info());
    }

    #[test]
    fn any_other_request_is_denied_with_its_cause() {
        let (key, nodes) = (KeyPair::generate().unwrap(), Some("system:nodes"));
        let mut authority = params(nodes, "system:node:a-5052", &[]);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let request_for =
            |organisation, common_name, alternatives| pem(&params(organisation, common_name, alternatives), &key);
        for (purpose, request, cause) in [
            (CertificatePurpose::Client, request_for(nodes, "system:node:b", &[]), "may be only system:node:a-5052"),
            (CertificatePurpose::Client, request_for(Some("system:masters"), "system:node:a-5052", &[]), "may be only"),
            (CertificatePurpose::Client, request_for(nodes, "system:node:a-5052", &["a"]), "may name only []"),
            (
                CertificatePurpose::Serving,
                request_for(nodes, "system:node:a-5052", &["a", "kubernetes"]),
                "names \"kubernetes\"",
            ),
            (
                CertificatePurpose::Serving,
                request_for(nodes, "system:node:a-5052", &["10.0.0.2"]),
                "names \"10.0.0.2\"",
            ),
            (CertificatePurpose::Client, request_for(None, "system:kube-controller-manager", &[]), "may be only"),
            (CertificatePurpose::Client, pem(&authority, &key), "an extension other than names"),
            (
                CertificatePurpose::Serving,
                pem(&params(nodes, "system:node:a-5052", &[]), &KeyPair::generate().unwrap()),
                "another key",
            ),
            (CertificatePurpose::Client, "words".to_owned(), "not PEM"),
            (CertificatePurpose::Proxy, request_for(None, "system:kube-proxy", &[]), "no longer has a certificate"),
        ] {
            let mut requests = valid_requests(&key);
            requests.0.insert(purpose, request);
            let refusal = check(&requests, &names()).err().unwrap().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
