//! One request: encoding, credentials, deadlines, and the search for the leading master.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, LOCATION};
use http::{HeaderValue, StatusCode};
use mesolet_daemon::http::cause;
use reqwest::Response;

use super::{Auth, Error, Settings};
use crate::detect::{Endpoint, Masters};
use crate::{Encoding, Message, recordio};

pub(super) const STREAM_ID: &str = "Mesos-Stream-Id";

/// How long an answer may take. A busy master of a large cluster needs tens of seconds for its state.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(75);
const MAX_REDIRECTS: usize = 5;
const MAX_ERROR_BYTES: usize = 1024;

#[derive(Clone)]
pub(super) struct Transport {
    http: reqwest::Client,
    auth: Option<Auth>,
    allow_plaintext: bool,
    path: &'static str,
    /// Whether TLS files were given.
    tls: bool,
    pub(super) encoding: Encoding,
}

impl Transport {
    pub(super) fn new(settings: &Settings, path: &'static str) -> Result<Self, Error> {
        // reqwest would drop the credentials on its way to the leader, and cannot read Mesos's `Location`.
        let mut builder = mesolet_daemon::http::client_with(settings.tls.client_config()?)
            .redirect(reqwest::redirect::Policy::none());
        if let Some(socket) = &settings.domain_socket {
            builder = builder.unix_socket(socket.as_path());
        }
        let http = builder.build().map_err(|error| Error::Setup(cause(&error)))?;
        let tls = settings.tls != mesolet_daemon::tls::Files::default();
        let allow_plaintext = settings.allow_plaintext || settings.domain_socket.is_some();
        Ok(Self { http, auth: settings.auth.clone(), allow_plaintext, path, tls, encoding: settings.encoding })
    }

    /// The same connections, for another API and with no credentials.
    pub(super) fn anonymous(&self, path: &'static str) -> Self {
        Self { auth: None, path, ..self.clone() }
    }

    /// Follows redirects, and tries each listed master once while it is certain that none has acted on the call.
    pub(super) async fn post_to_leader(&self, masters: &Masters, body: Bytes) -> Result<(Endpoint, Response), Error> {
        let mut untried = masters.max_attempts();
        loop {
            untried -= 1;
            let result = self.follow_redirects(masters, &body).await;
            let had_no_effect = |error: &Error| {
                matches!(error, Error::Unreachable { .. }) || error.status() == Some(StatusCode::SERVICE_UNAVAILABLE)
            };
            if untried == 0 || !result.as_ref().is_err_and(had_no_effect) {
                return result;
            }
        }
    }

    async fn follow_redirects(&self, masters: &Masters, body: &Bytes) -> Result<(Endpoint, Response), Error> {
        let located = masters.locate(self.tls).await;
        let mut peer =
            located.map_err(|cause| Error::Unreachable { peer: masters.to_string(), cause: cause.to_string() })?;
        let mut redirects = 0;
        let error = loop {
            let response = match self.send(&peer, body.clone(), None).await {
                Ok(response) => response,
                Err(error) => break error,
            };
            if response.status() != StatusCode::TEMPORARY_REDIRECT {
                match check_status(&peer, response).await {
                    Ok(response) => return Ok((peer, response)),
                    Err(error) => break error,
                }
            }
            redirects += 1;
            if redirects > MAX_REDIRECTS {
                break Error::Unreachable {
                    peer: peer.to_string(),
                    cause: "the masters disagree on who leads".to_owned(),
                };
            }
            let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
            match peer.redirected(location, self.path) {
                Ok(leader) => peer = leader,
                Err(cause) => break protocol_error(&peer, format_args!("its redirect is unusable: {cause}")),
            }
            masters.set_leader(peer.clone());
        };
        if !error.is_permanent() {
            masters.mark_failed(&peer);
        }
        Err(error)
    }

    pub(super) async fn post(
        &self,
        peer: &Endpoint,
        body: Bytes,
        stream: Option<&HeaderValue>,
    ) -> Result<Response, Error> {
        check_status(peer, self.send(peer, body, stream).await?).await
    }

    /// An empty body, which is all that a call with no result gets, is the default message.
    pub(super) async fn read<M: Message>(&self, peer: &Endpoint, mut response: Response) -> Result<M, Error> {
        let mut body = Vec::new();
        while let Some(chunk) = next_chunk(peer, &mut response, Some(ANSWER_TIMEOUT)).await? {
            if body.len() + chunk.len() > recordio::MAX_RECORD_BYTES {
                return Err(protocol_error(
                    peer,
                    format_args!("its answer is over {} bytes", recordio::MAX_RECORD_BYTES),
                ));
            }
            body.extend_from_slice(&chunk);
        }
        if body.is_empty() {
            Ok(M::default())
        } else {
            self.encoding.decode(&body).map_err(|cause| protocol_error(peer, cause))
        }
    }

    async fn send(&self, peer: &Endpoint, body: Bytes, stream: Option<&HeaderValue>) -> Result<Response, Error> {
        let media_type = self.encoding.media_type();
        let mut request =
            self.http.post(peer.url(self.path)).header(CONTENT_TYPE, media_type).header(ACCEPT, media_type).body(body);
        if let Some(id) = stream {
            request = request.header(STREAM_ID, id);
        }
        request = match &self.auth {
            // Checked for each request, since a redirect or ZooKeeper may name any address.
            Some(Auth::Basic { .. }) if peer.is_plaintext() && !self.allow_plaintext => {
                return Err(Error::Plaintext { peer: peer.to_string() });
            }
            Some(Auth::Basic { principal, secret }) => request.basic_auth(principal, Some(secret)),
            Some(Auth::Bearer(token)) => request.bearer_auth(token),
            None => request,
        };
        let peer = || peer.to_string();
        match tokio::time::timeout(ANSWER_TIMEOUT, request.send()).await {
            Ok(Ok(response)) => Ok(response),
            Ok(Err(error)) if error.is_builder() => Err(Error::Setup(cause(&error))),
            Ok(Err(error)) if error.is_connect() => Err(Error::Unreachable { peer: peer(), cause: cause(&error) }),
            Ok(Err(error)) => Err(Error::Lost { peer: peer(), cause: cause(&error) }),
            Err(_) => Err(Error::Silent { peer: peer(), limit: ANSWER_TIMEOUT }),
        }
    }
}

pub(super) async fn next_chunk(
    peer: &Endpoint,
    response: &mut Response,
    limit: Option<Duration>,
) -> Result<Option<Bytes>, Error> {
    let chunk = match limit {
        Some(limit) => tokio::time::timeout(limit, response.chunk())
            .await
            .map_err(|_| Error::Silent { peer: peer.to_string(), limit })?,
        None => response.chunk().await,
    };
    chunk.map_err(|error| Error::Lost { peer: peer.to_string(), cause: cause(&error) })
}

pub(super) fn protocol_error(peer: &Endpoint, cause: impl ToString) -> Error {
    Error::Protocol { peer: peer.to_string(), cause: cause.to_string() }
}

async fn check_status(peer: &Endpoint, mut response: Response) -> Result<Response, Error> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let mut body = Vec::new();
    while body.len() < MAX_ERROR_BYTES
        && let Ok(Some(chunk)) = next_chunk(peer, &mut response, Some(ANSWER_TIMEOUT)).await
    {
        body.extend_from_slice(&chunk);
    }
    body.truncate(MAX_ERROR_BYTES);
    // The text reaches logs and terminals.
    let body = String::from_utf8_lossy(&body).replace(char::is_control, " ").trim().to_owned();
    Err(Error::Status { peer: peer.to_string(), status, body })
}
