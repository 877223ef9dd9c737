//! Who may read the operator's port: this machine, or whoever has the password.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use crate::operator::Password;

pub(super) struct Guard {
    /// Digests are compared, so that the time taken tells nothing of the password.
    password: Option<[u8; 32]>,
    trusted: Vec<IpAddr>,
    /// The one in the dashboard's own URL.
    host: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
enum Denial {
    Password,
    Remote,
    /// A page from elsewhere can point its own name at this address, and so read the port through the browser.
    Host,
}

impl Guard {
    pub(super) fn new(password: Option<Password>, trusted: Vec<IpAddr>, url: &str) -> Self {
        let host = reqwest::Url::parse(url).ok().and_then(|url| Some(url.host_str()?.to_owned()));
        Self { password: password.map(|Password(text)| Sha256::digest(text).into()), trusted, host }
    }

    fn check(&self, peer: IpAddr, headers: &HeaderMap) -> Result<(), Denial> {
        let peer = peer.to_canonical();
        if self.password.is_some() && given_password(headers).map(|text| Sha256::digest(text).into()) == self.password {
            return Ok(());
        }
        let near = self.trusted.contains(&peer) || (peer.is_loopback() && self.password.is_none());
        match (near && self.is_own_name(headers), self.password) {
            (true, _) => Ok(()),
            (false, Some(_)) => Err(Denial::Password),
            (false, None) => Err(if near { Denial::Host } else { Denial::Remote }),
        }
    }

    /// Browsers always send the header.
    fn is_own_name(&self, headers: &HeaderMap) -> bool {
        let Some(host) = headers.get(header::HOST) else { return true };
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let name = authority.host().trim_matches(['[', ']']).to_lowercase();
            name == "localhost" || name.parse::<IpAddr>().is_ok() || self.host == Some(name)
        })
    }
}

/// The user's name does not matter.
fn given_password(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    pair.splitn(2, |byte| *byte == b':').nth(1).map(<[u8]>::to_vec)
}

pub(super) async fn admit(
    State(guard): State<Arc<Guard>>,
    ConnectInfo(peer): ConnectInfo<SocketAddr>,
    request: Request,
    next: Next,
) -> Response {
    let forbidden = |text: &'static str| (StatusCode::FORBIDDEN, text).into_response();
    match guard.check(peer.ip(), request.headers()) {
        Ok(()) => next.run(request).await,
        Err(Denial::Password) => {
            let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="mesolet", charset="UTF-8""#)];
            (StatusCode::UNAUTHORIZED, challenge, "give the password of --listen-password-file, with any user name\n")
                .into_response()
        }
        Err(Denial::Remote) => {
            forbidden("this is served only on loopback, unless the scheduler has --listen-password-file\n")
        }
        Err(Denial::Host) => {
            forbidden("ask by address, as localhost, or by the name in the scheduler's --dashboard-url\n")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(password: Option<&str>, peer: &str, host: &str, given: Option<&str>) -> Result<(), Denial> {
        let password = password.map(|text| Password(text.to_owned()));
        let guard = Guard::new(password, vec!["192.0.2.9".parse().unwrap()], "https://mesolet.example/");
        let mut headers = HeaderMap::from_iter([(header::HOST, host.parse().unwrap())]);
        let basic = |pair| format!("Basic {}", BASE64_STANDARD.encode(pair)).parse().unwrap();
        headers.extend(given.map(|pair| (header::AUTHORIZATION, basic(pair))));
        guard.check(peer.parse().unwrap(), &headers)
    }

    #[test]
    fn with_no_password_only_this_machine_is_served_and_only_under_its_own_names() {
        for (peer, host) in
            [("127.0.0.1", "localhost:1"), ("::ffff:127.0.0.1", "[::1]:1"), ("192.0.2.9", "Mesolet.example")]
        {
            assert_eq!(check(None, peer, host, None), Ok(()), "{peer} {host}");
        }
        assert_eq!(check(None, "192.0.2.1", "localhost", Some("a:")), Err(Denial::Remote));
        assert_eq!(check(None, "127.0.0.1", "localhost.other.example:1", None), Err(Denial::Host));
    }

    #[test]
    fn a_password_is_asked_of_all_but_the_trusted() {
        let check = |peer, given| check(Some("a:b c"), peer, "localhost", given);
        assert_eq!((check("192.0.2.1", Some("me:a:b c")), check("192.0.2.9", None)), (Ok(()), Ok(())));
        for given in [None, Some("a:b c"), Some("me:"), Some("me:a:b c ")] {
            assert_eq!(check("127.0.0.1", given), Err(Denial::Password), "{given:?}");
        }
    }
}
