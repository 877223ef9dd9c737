//! Principals and their secrets, and HTTP basic authentication with them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use headers::authorization::Basic;
use headers::{Authorization, HeaderMapExt};
use http::HeaderMap;
use http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::wire::unauthenticated;
use crate::{Error, flags};

/// Who made a request. `None` where the endpoint asks for no credentials, even if the request has some.
#[derive(Clone, Debug)]
pub(crate) struct Principal(pub Option<String>);

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Credential {
    pub principal: String,
    #[serde(default)]
    secret: String,
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Credential").field("principal", &self.principal).finish_non_exhaustive()
    }
}

/// Each principal's secret.
#[derive(Clone, Default)]
pub(crate) struct Credentials(Arc<BTreeMap<String, String>>);

impl Credentials {
    /// With no file there is no principal, which is an error if `needed`.
    pub(crate) fn read(flag: &'static str, path: Option<&Path>, needed: bool) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct File {
            credentials: Vec<Credential>,
        }
        match path {
            Some(path) => {
                let File { credentials } = flags::json_file(flag, path)?;
                Ok(Self(Arc::new(credentials.into_iter().map(|it| (it.principal, it.secret)).collect())))
            }
            None if needed => Err(Error::flag(flag, "authentication is on, so give a file of credentials")),
            None => Ok(Self::default()),
        }
    }

    /// Compares digests, so that the time taken does not show how much of a guess was right.
    pub(crate) fn accepts(&self, given: &Credential) -> bool {
        self.0.get(&given.principal).is_some_and(|secret| Sha256::digest(secret) == Sha256::digest(&given.secret))
    }

    fn authenticate(&self, headers: &HeaderMap) -> Option<String> {
        let Authorization(basic) = headers.typed_get::<Authorization<Basic>>()?;
        let given = Credential { principal: basic.username().to_owned(), secret: basic.password().to_owned() };
        // Mesos takes only this spelling of the scheme, and no secret with a colon.
        let is_exact = headers.get(AUTHORIZATION)?.as_bytes().starts_with(b"Basic ") && !given.secret.contains(':');
        (is_exact && self.accepts(&given)).then_some(given.principal)
    }
}

/// A group of endpoints for which one flag turns authentication on.
#[derive(Clone)]
pub(crate) struct Realm {
    name: &'static str,
    /// `None` if the realm is open.
    credentials: Option<Credentials>,
}

impl Realm {
    pub(crate) fn new(name: &'static str, authenticates: bool, credentials: &Credentials) -> Self {
        Self { name, credentials: authenticates.then(|| credentials.clone()) }
    }

    /// Puts `routes` in this realm. Their handlers find the [`Principal`] among the request's extensions.
    pub(crate) fn guard<S: Clone + Send + Sync + 'static>(self, routes: Router<S>) -> Router<S> {
        routes.route_layer(from_fn_with_state(self, authenticate))
    }
}

async fn authenticate(State(realm): State<Realm>, mut request: Request, next: Next) -> Response {
    let principal = realm.credentials.as_ref().and_then(|known| known.authenticate(request.headers()));
    if realm.credentials.is_some() && principal.is_none() {
        let challenge = format!("Basic realm=\"{}\"", realm.name);
        return ([(WWW_AUTHENTICATE, challenge)], unauthenticated()).into_response();
    }
    request.extensions_mut().insert(Principal(principal));
    next.run(request).await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Credentials, Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Credentials::read("credentials", Some(file.path()), true)
    }

    #[test]
    fn only_the_exact_header_of_a_listed_principal_is_accepted() {
        let known = read(r#"{"credentials":[{"principal":"a","secret":"b"},{"principal":"c","secret":"d:e"}]}"#);
        let principal = |header: &str| {
            known.as_ref().unwrap().authenticate(&HeaderMap::from_iter([(AUTHORIZATION, header.parse().unwrap())]))
        };
        assert_eq!(principal("Basic YTpi").as_deref(), Some("a"));
        for header in ["basic YTpi", "Basic YTpj", "Basic Yzpi", "Basic YzpkOmU=", "Bearer YTpi"] {
            assert_eq!(principal(header), None, "{header}");
        }
    }

    #[test]
    fn an_error_in_the_file_does_not_show_a_secret() {
        let error = read(r#"{"credentials":[{"principal":"a","secret":123456}]}"#).err().unwrap().to_string();
        assert!(error.contains("wrong type") && !error.contains("123456"), "{error}");
    }
}
