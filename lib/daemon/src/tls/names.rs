//! Whether a certificate is for a host, by the rules of OpenSSL: one with no alternative names goes by its common name.

use rustls::client::verify_server_name;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use x509_parser::extensions::GeneralName;
use x509_parser::prelude::{FromDer, X509Certificate};

pub(super) fn parse<'a>(certificate: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, rustls::Error> {
    let parsed = X509Certificate::from_der(certificate).or(Err(rustls::CertificateError::BadEncoding))?;
    Ok(parsed.1)
}

pub(super) struct Names {
    alternative: Vec<String>,
    common: Option<String>,
}

impl Names {
    pub(super) fn of(certificate: &X509Certificate) -> Self {
        let extension = certificate.subject_alternative_name().ok().flatten();
        let alternative = extension.iter().flat_map(|it| &it.value.general_names).filter_map(|name| match *name {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(&[a, b, c, d]) => Some(std::net::Ipv4Addr::new(a, b, c, d).to_string()),
            GeneralName::IPAddress(bytes) => {
                Some(std::net::Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_string())
            }
            _ => None,
        });
        let common = certificate.subject().iter_common_name().next().and_then(|name| name.as_str().ok());
        Self { alternative: alternative.collect(), common: common.map(str::to_owned) }
    }

    pub(super) fn has_alternative(certificate: &ParsedCertificate, host: &str) -> bool {
        ServerName::try_from(host).is_ok_and(|name| verify_server_name(certificate, &name).is_ok())
    }

    pub(super) fn has_only_common(&self, host: &str) -> bool {
        self.alternative.is_empty() && self.common.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(host))
    }
}

/// Escaped, since the server chooses the text and it reaches logs.
impl std::fmt::Display for Names {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.alternative.as_slice(), &self.common) {
            ([], None) => f.write_str("no host"),
            ([], Some(name)) => write!(f, "the common name {}", name.escape_debug()),
            (names, _) => write!(f, "{}", names.join(", ").escape_debug()),
        }
    }
}

/// This machine's host name, and the names that `/etc/hosts` lists beside it or for `address`. DNS is not asked: a
/// handshake cannot wait for it, and whoever forges an answer would choose the name.
pub(super) fn of_this_machine(address: &str) -> Vec<String> {
    let host = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    aliases(&std::fs::read_to_string("/etc/hosts").unwrap_or_default(), &host, address)
}

fn aliases(hosts_file: &str, host: &str, address: &str) -> Vec<String> {
    let mut names = vec![host.to_owned()];
    for line in hosts_file.lines() {
        let words = Vec::from_iter(line.split('#').next().unwrap_or_default().split_whitespace());
        if words.iter().any(|word| *word == address || word.eq_ignore_ascii_case(host)) {
            for name in &words[1..] {
                if !names.iter().any(|known| known == name) {
                    names.push((*name).to_owned());
                }
            }
        }
    }
    names
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_machine_has_the_names_listed_with_its_own_or_its_address() {
        let file = "127.0.1.1 a.example a\n10.0.0.1 mesos # b\n\n10.0.0.2 b.example b\n# 10.0.0.1 old\n";
        assert_eq!(super::aliases(file, "a", "10.0.0.1"), ["a", "a.example", "mesos"]);
    }
}
