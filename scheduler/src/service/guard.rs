//! Who may read the operator's port: the scheduler's own user and root, or whoever has the password.

use std::net::IpAddr;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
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

/// What is known of a connection's other end.
#[derive(Clone, Copy)]
pub(super) struct Client {
    pub(super) ip: IpAddr,
    pub(super) tls: bool,
    /// It is a user of this machine who needs no password while the port has none.
    pub(super) is_local_user: bool,
}

#[derive(Debug, PartialEq, Eq)]
enum Denial {
    Password,
    /// It is not asked for the password, so that no browser sends that in the clear.
    Plaintext,
    Stranger,
    /// A page from elsewhere can point its own name at this address, and so read the port through the browser.
    Host,
}

impl Guard {
    pub(super) fn new(password: Option<Password>, trusted: Vec<IpAddr>, url: &str) -> Self {
        let host = reqwest::Url::parse(url).ok().and_then(|url| Some(url.host_str()?.to_owned()));
        Self { password: password.map(|Password(text)| Sha256::digest(text).into()), trusted, host }
    }

    fn check(&self, client: Client, headers: &HeaderMap) -> Result<(), Denial> {
        let private = client.tls || client.ip.is_loopback();
        let given = given_password(headers).map(|text| Sha256::digest(text).into());
        if private && self.password.is_some() && given == self.password {
            return Ok(());
        }
        let near = self.trusted.contains(&client.ip) || (client.is_local_user && self.password.is_none());
        match (near && self.is_own_name(headers), self.password) {
            (true, _) => Ok(()),
            (false, Some(_)) => Err(if private { Denial::Password } else { Denial::Plaintext }),
            (false, None) => Err(if near { Denial::Host } else { Denial::Stranger }),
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
    Extension(client): Extension<Client>,
    request: Request,
    next: Next,
) -> Response {
    let forbidden = |text: &'static str| (StatusCode::FORBIDDEN, text).into_response();
    match guard.check(client, request.headers()) {
        Ok(()) => next.run(request).await,
        Err(Denial::Password) => {
            let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="mesolet", charset="UTF-8""#)];
            (StatusCode::UNAUTHORIZED, challenge, "give the password of --listen-password-file, with any user name\n")
                .into_response()
        }
        Err(Denial::Plaintext) => forbidden(
            "beyond loopback the password is taken only over TLS, for which the scheduler needs --listen-cert-file; \
             use https:// or --password-file\n",
        ),
        Err(Denial::Stranger) => forbidden(
            "this is served only to root and the scheduler's user, on its machine, unless the scheduler has \
             --listen-users or --listen-password-file\n",
        ),
        Err(Denial::Host) => {
            forbidden("ask by address, as localhost, or by the name in the scheduler's --dashboard-url\n")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn client(ip: &str) -> Client {
        Client { ip: ip.parse().unwrap(), tls: false, is_local_user: false }
    }

    fn check(password: Option<&str>, client: Client, host: &str, given: Option<&str>) -> Result<(), Denial> {
        let password = password.map(|text| Password(text.to_owned()));
        let guard = Guard::new(password, vec!["192.0.2.9".parse().unwrap()], "https://mesolet.example/");
        let mut headers = HeaderMap::from_iter([(header::HOST, host.parse().unwrap())]);
        let basic = |pair| format!("Basic {}", BASE64_STANDARD.encode(pair)).parse().unwrap();
        headers.extend(given.map(|pair| (header::AUTHORIZATION, basic(pair))));
        guard.check(client, &headers)
    }

    #[test]
    fn with_no_password_only_the_schedulers_own_user_is_served_and_only_under_its_own_names() {
        let own = Client { is_local_user: true, ..client("127.0.0.1") };
        for (client, host) in [(own, "localhost:1"), (own, "[::1]:1"), (client("192.0.2.9"), "Mesolet.example")] {
            assert_eq!(check(None, client, host, None), Ok(()), "{host}");
        }
        for ip in ["127.0.0.1", "192.0.2.1"] {
            assert_eq!(check(None, client(ip), "localhost", Some("a:")), Err(Denial::Stranger));
        }
        assert_eq!(check(None, own, "localhost.other.example:1", None), Err(Denial::Host));
    }

    #[test]
    fn a_password_is_asked_of_all_but_the_trusted_and_never_in_the_clear() {
        let check = |client, given| check(Some("a:b c"), client, "localhost", given);
        let (right, remote) = (Some("me:a:b c"), client("192.0.2.1"));
        assert_eq!((check(Client { tls: true, ..remote }, right), check(client("192.0.2.9"), None)), (Ok(()), Ok(())));
        assert_eq!((check(remote, right), check(remote, None)), (Err(Denial::Plaintext), Err(Denial::Plaintext)));
        for given in [None, Some("a:b c"), Some("me:"), Some("me:a:b c ")] {
            let own = Client { is_local_user: true, ..client("127.0.0.1") };
            assert_eq!(check(own, given), Err(Denial::Password), "{given:?}");
        }
    }
}
