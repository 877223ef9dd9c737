//! Whether an executor asks for its own node's certificates, and for nothing more.

use std::net::IpAddr;

use mesolet_contract::identity::{Enrolment, Names, Purpose};
use x509_parser::oid_registry::{OID_X509_COMMON_NAME, OID_X509_ORGANIZATION_NAME};
use x509_parser::prelude::{FromDer, GeneralName, ParsedExtension, X509CertificationRequest};

const LONGEST_REQUEST: usize = 16 << 10;

pub(super) struct Checked {
    /// The `SubjectPublicKeyInfo` of every request.
    pub(super) key: Vec<u8>,
    /// In DER: what was checked is what is signed, whatever else the PEM held.
    pub(super) requests: Vec<(Purpose, Vec<u8>)>,
}

pub(super) fn check(enrolment: &Enrolment, names: &Names) -> Result<Checked, String> {
    let (mut key, mut requests) = (None, Vec::new());
    for (purpose, pem) in &enrolment.0 {
        let about = |cause: &str| format!("the request for the {purpose:?} certificate {cause}");
        if *purpose == Purpose::Proxy {
            return Err(format!("kube-proxy no longer has a certificate of its own; {}", super::root::UPGRADE));
        }
        let pem = Some(pem).filter(|pem| pem.len() <= LONGEST_REQUEST).ok_or_else(|| about("is too long"))?;
        let der = x509_parser::pem::parse_x509_pem(pem.as_bytes()).map_err(|_| about("is not PEM"))?.1.contents;
        let Ok(([], request)) = X509CertificationRequest::from_der(&der) else { return Err(about("is malformed")) };
        request.verify_signature().map_err(|_| about("is not signed by its key"))?;
        check_names(&request, *purpose, names).map_err(|cause| about(&cause))?;
        let own = request.certification_request_info.subject_pki.raw;
        if key.get_or_insert_with(|| own.to_vec()) != own {
            return Err(about("is for another key than the others"));
        }
        requests.push((*purpose, der));
    }
    Ok(Checked { key: key.ok_or("there is no request")?, requests })
}

fn check_names(request: &X509CertificationRequest, purpose: Purpose, names: &Names) -> Result<(), String> {
    let (common_name, organisation) = purpose.subject(names);
    let allowed = organisation.map(|name| (OID_X509_ORGANIZATION_NAME, name));
    let allowed = allowed.into_iter().chain([(OID_X509_COMMON_NAME, common_name.as_str())]);
    let subject = &request.certification_request_info.subject;
    let asked = subject.iter_attributes().map(|part| (part.attr_type().clone(), part.as_str().unwrap_or_default()));
    if !asked.eq(allowed) {
        return Err(format!("is for {:?}, and this agent's executor may be only {common_name}", subject.to_string()));
    }
    // A second set of extensions would be read by the signer, and not here.
    if request.certification_request_info.attributes().len() > 1 {
        return Err("has more than one attribute".to_owned());
    }
    let allowed = purpose.alternative_names(names);
    for extension in request.requested_extensions().into_iter().flatten() {
        let ParsedExtension::SubjectAlternativeName(list) = extension else {
            return Err("asks for an extension other than names".to_owned());
        };
        for name in &list.general_names {
            let text = match *name {
                GeneralName::DNSName(host) => Some(host.to_owned()),
                GeneralName::IPAddress(bytes) => address(bytes).map(|ip| ip.to_string()),
                _ => None,
            };
            if !text.as_ref().is_some_and(|text| allowed.contains(text)) {
                return Err(format!(
                    "names {:?}, and may name only {allowed:?}",
                    text.unwrap_or_else(|| name.to_string())
                ));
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

    fn names() -> Names {
        Names { node: "a-5052".into(), hostname: "A".into(), ip: Some([10, 0, 0, 1].into()) }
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

    #[test]
    fn an_agent_gets_its_own_names_and_no_other() {
        let (key, nodes) = (KeyPair::generate().unwrap(), Some("system:nodes"));
        let own = Enrolment(
            [
                (Purpose::Client, pem(&params(nodes, "system:node:a-5052", &[]), &key)),
                (Purpose::Serving, pem(&params(nodes, "system:node:a-5052", &["a", "a-5052", "10.0.0.1"]), &key)),
            ]
            .into(),
        );
        assert_eq!(check(&own, &names()).unwrap().key, key.subject_public_key_info());

        let mut authority = params(nodes, "system:node:a-5052", &[]);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let asking =
            |organisation, common_name, alternatives| pem(&params(organisation, common_name, alternatives), &key);
        for (purpose, request, cause) in [
            (Purpose::Client, asking(nodes, "system:node:b", &[]), "may be only system:node:a-5052"),
            (Purpose::Client, asking(Some("system:masters"), "system:node:a-5052", &[]), "may be only"),
            (Purpose::Client, asking(nodes, "system:node:a-5052", &["a"]), "may name only []"),
            (Purpose::Serving, asking(nodes, "system:node:a-5052", &["a", "kubernetes"]), "names \"kubernetes\""),
            (Purpose::Serving, asking(nodes, "system:node:a-5052", &["10.0.0.2"]), "names \"10.0.0.2\""),
            (Purpose::Client, asking(None, "system:kube-controller-manager", &[]), "may be only"),
            (Purpose::Client, pem(&authority, &key), "an extension other than names"),
            (
                Purpose::Serving,
                pem(&params(nodes, "system:node:a-5052", &[]), &KeyPair::generate().unwrap()),
                "another key",
            ),
            (Purpose::Client, "words".to_owned(), "not PEM"),
            (Purpose::Proxy, asking(None, "system:kube-proxy", &[]), "no longer has a certificate"),
        ] {
            let mut enrolment = own.clone();
            enrolment.0.insert(purpose, request);
            let refusal = check(&enrolment, &names()).err().unwrap();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
