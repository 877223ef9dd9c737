//! Who may read the console: the scheduler's own user and root, or whoever has the password.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

const MIN_LENGTH: usize = 12;

/// The password of the console's port.
#[derive(Clone)]
pub struct Password(pub(crate) String);

#[derive(Debug, thiserror::Error)]
#[error("cannot use the password in {0}: {1}")]
pub struct InvalidPassword(PathBuf, String);

impl Password {
    pub fn read(path: &Path) -> Result<Self, InvalidPassword> {
        let cause = match mesolet_daemon::secret_file::read(path) {
            Err(error) => error.to_string(),
            Ok(text) if text.contains(char::is_control) => "it must be one line of text".to_owned(),
            Ok(text) if text.chars().count() < MIN_LENGTH => format!("it must have at least {MIN_LENGTH} characters"),
            Ok(text) => return Ok(Self(text)),
        };
        Err(InvalidPassword(path.into(), cause))
    }
}

pub(super) struct AccessPolicy {
    /// Digests are compared, so that the time a comparison takes reveals nothing about the password.
    password: Option<[u8; 32]>,
    trusted: Vec<IpAddr>,
    /// The host name in the dashboard's URL.
    host: Option<String>,
}

/// What is known of a connection's other end.
#[derive(Clone, Copy)]
pub(super) struct PeerInfo {
    pub(super) ip: IpAddr,
    pub(super) tls: bool,
    /// The peer is a user of this machine who is admitted if no password is set.
    pub(super) is_local_user: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum Denial {
    WrongPassword,
    /// The connection is not private. The peer gets no challenge, so that no browser sends the password in the clear.
    Plaintext,
    NotAllowed,
    /// Against DNS rebinding: a foreign page could point its own name at this address, and read it through the browser.
    ForeignHost,
}

impl AccessPolicy {
    pub(super) fn new(password: Option<Password>, trusted: Vec<IpAddr>, url: &str) -> Self {
        let host = reqwest::Url::parse(url).ok().and_then(|url| Some(url.host_str()?.to_owned()));
        Self { password: password.map(|Password(text)| Sha256::digest(text).into()), trusted, host }
    }

    fn check(&self, peer: PeerInfo, headers: &HeaderMap) -> Result<(), Denial> {
        let private = peer.tls || peer.ip.is_loopback();
        let given = given_password(headers).map(|text| Sha256::digest(text).into());
        if private && self.password.is_some() && given == self.password {
            return Ok(());
        }
        let is_trusted = self.trusted.contains(&peer.ip) || (peer.is_local_user && self.password.is_none());
        match (is_trusted && self.is_own_host(headers), self.password) {
            (true, _) => Ok(()),
            (false, Some(_)) => Err(if private { Denial::WrongPassword } else { Denial::Plaintext }),
            (false, None) => Err(if is_trusted { Denial::ForeignHost } else { Denial::NotAllowed }),
        }
    }

    /// A request with no `Host` header is not from a browser, and passes.
    fn is_own_host(&self, headers: &HeaderMap) -> bool {
        let Some(host) = headers.get(header::HOST) else { return true };
        Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
            let name = authority.host().trim_matches(['[', ']']).to_lowercase();
            name == "localhost" || name.parse::<IpAddr>().is_ok() || self.host == Some(name)
        })
    }
}

/// The password of HTTP basic authentication. The user name is ignored.
fn given_password(headers: &HeaderMap) -> Option<Vec<u8>> {
    let (scheme, encoded) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair = BASE64_STANDARD.decode(encoded.trim()).ok().filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    pair.splitn(2, |byte| *byte == b':').nth(1).map(<[u8]>::to_vec)
}

type Policy = State<Arc<AccessPolicy>>;

pub(super) async fn authorize(policy: Policy, peer: Extension<PeerInfo>, request: Request, next: Next) -> Response {
    let text = match policy.check(*peer, request.headers()) {
        Ok(()) => return next.run(request).await,
        Err(Denial::WrongPassword) => {
            let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="mesolet", charset="UTF-8""#)];
            let text = "give the password of --listen-password-file, with any user name\n";
            return (StatusCode::UNAUTHORIZED, challenge, text).into_response();
        }
        Err(Denial::Plaintext) => {
            "beyond loopback the password is taken only over TLS, for which the scheduler needs --listen-cert-file; \
             use https:// or --password-file\n"
        }
        Err(Denial::NotAllowed) => {
            "this is served only to root and the scheduler's user, on its machine, unless the scheduler has \
             --listen-users or --listen-password-file\n"
        }
        Err(Denial::ForeignHost) => "ask by address, as localhost, or by the name in the scheduler's --dashboard-url\n",
    };
    (StatusCode::FORBIDDEN, text).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peer(ip: &str) -> PeerInfo {
        PeerInfo { ip: ip.parse().unwrap(), tls: false, is_local_user: false }
    }

    fn check(password: Option<&str>, peer: PeerInfo, host: &str, given: Option<&str>) -> Result<(), Denial> {
        let password = password.map(|text| Password(text.to_owned()));
        let policy = AccessPolicy::new(password, vec!["192.0.2.9".parse().unwrap()], "https://mesolet.example/");
        let mut headers = HeaderMap::from_iter([(header::HOST, host.parse().unwrap())]);
        let basic = |pair| format!("Basic {}", BASE64_STANDARD.encode(pair)).parse().unwrap();
        headers.extend(given.map(|pair| (header::AUTHORIZATION, basic(pair))));
        policy.check(peer, &headers)
    }

    fn local_user() -> PeerInfo {
        PeerInfo { is_local_user: true, ..peer("127.0.0.1") }
    }

    #[test]
    fn with_no_password_only_local_users_and_trusted_addresses_are_served() {
        let trusted = peer("192.0.2.9");
        for (peer, host) in [(local_user(), "localhost:1"), (local_user(), "[::1]:1"), (trusted, "Mesolet.example")] {
            assert_eq!(check(None, peer, host, None), Ok(()), "{host}");
        }
        for ip in ["127.0.0.1", "192.0.2.1"] {
            assert_eq!(check(None, peer(ip), "localhost", Some("a:")), Err(Denial::NotAllowed));
        }
    }

    #[test]
    fn a_foreign_host_name_is_refused() {
        assert_eq!(check(None, local_user(), "localhost.other.example:1", None), Err(Denial::ForeignHost));
    }

    #[test]
    fn a_password_is_required_of_all_but_trusted_addresses() {
        let check = |peer, given| check(Some("a:b c"), peer, "localhost", given);
        assert_eq!(check(PeerInfo { tls: true, ..peer("192.0.2.1") }, Some("me:a:b c")), Ok(()));
        assert_eq!(check(peer("192.0.2.9"), None), Ok(()));
        for given in [None, Some("a:b c"), Some("me:"), Some("me:a:b c ")] {
            assert_eq!(check(local_user(), given), Err(Denial::WrongPassword), "{given:?}");
        }
    }

    #[test]
    fn a_password_is_neither_accepted_nor_asked_for_in_the_clear() {
        for given in [Some("me:a:b c"), None] {
            assert_eq!(check(Some("a:b c"), peer("192.0.2.1"), "localhost", given), Err(Denial::Plaintext));
        }
    }
}
