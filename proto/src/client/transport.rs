//! One request: encoding, credentials, deadlines, and the search for the leading master.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, LOCATION};
use http::{HeaderValue, StatusCode};
use mesolet_daemon::Backoff;
use mesolet_daemon::http::cause;
use reqwest::Response;
use tokio::time::{sleep, timeout};

use super::{Auth, Error, Result, Settings};
use crate::detect::{Endpoint, Masters};
use crate::recordio::MAX_RECORD_BYTES;
use crate::{Encoding, Message};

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
    pub(super) fn new(settings: &Settings, path: &'static str) -> Result<Self> {
        let tls = mesolet_daemon::tls::openssl_peer::client_config(&settings.tls, settings.local_server.as_ref())?;
        // reqwest would drop the credentials on its way to the leader, and cannot read Mesos's `Location`.
        let mut builder = mesolet_daemon::http::client_with(tls).redirect(reqwest::redirect::Policy::none());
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
    pub(super) async fn post_to_leader(&self, masters: &Masters, body: Bytes) -> Result<(Endpoint, Response)> {
        for _ in 1..masters.max_attempts() {
            match self.try_leader(masters, &body).await {
                Err(Error::Unreachable { .. } | Error::Status { status: StatusCode::SERVICE_UNAVAILABLE, .. }) => {}
                result => return result,
            }
        }
        self.try_leader(masters, &body).await
    }

    async fn try_leader(&self, masters: &Masters, body: &Bytes) -> Result<(Endpoint, Response)> {
        let unreachable = |cause: String| Error::Unreachable { peer: masters.to_string(), cause };
        let mut master = masters.locate(self.tls).await.map_err(|cause| unreachable(cause.to_string()))?;
        let response = self.follow_redirects(masters, &mut master, body).await;
        if response.as_ref().is_err_and(|error| !error.is_permanent()) {
            masters.mark_failed(&master);
        }
        Ok((master, response?))
    }

    /// Leaves in `master` the last one that was asked.
    async fn follow_redirects(&self, masters: &Masters, master: &mut Endpoint, body: &Bytes) -> Result<Response> {
        for redirects in 0..=MAX_REDIRECTS {
            let response = self.send(master, body.clone(), None).await?;
            if response.status() != StatusCode::TEMPORARY_REDIRECT {
                return check_status(master, response).await;
            } else if redirects < MAX_REDIRECTS {
                let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
                let unusable = |cause| Error::protocol(master, format_args!("its redirect is unusable: {cause}"));
                *master = master.redirected(location.unwrap_or_default(), self.path).map_err(unusable)?;
                masters.set_leader(master.clone());
            }
        }
        Err(Error::Unreachable { peer: master.to_string(), cause: "the masters disagree on who leads".to_owned() })
    }

    pub(super) async fn post(&self, server: &Endpoint, body: Bytes, stream: Option<&HeaderValue>) -> Result<Response> {
        check_status(server, self.send(server, body, stream).await?).await
    }

    /// Posts a call of a subscription. Only a 503, from an agent or master that is still recovering, proves that the
    /// call had no effect. After any other failure a repeat could launch a task twice.
    pub(super) async fn deliver(&self, to: &Endpoint, call: &impl Message, stream: Option<&HeaderValue>) -> Result<()> {
        let body = Bytes::from(self.encoding.encode(call));
        let mut backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(500));
        loop {
            match self.post(to, body.clone(), stream).await {
                Err(Error::Status { status: StatusCode::SERVICE_UNAVAILABLE, .. }) => {}
                result => return result.map(drop),
            }
            sleep(backoff.next_jittered()).await;
        }
    }

    /// An empty body, which is all that a call with no result gets, is the default message.
    pub(super) async fn read<M: Message>(&self, server: &Endpoint, mut response: Response) -> Result<M> {
        let mut body = Vec::new();
        while let Some(chunk) = next_chunk(server, &mut response, ANSWER_TIMEOUT).await? {
            if body.len() + chunk.len() > MAX_RECORD_BYTES {
                return Err(Error::protocol(server, format_args!("its answer is over {MAX_RECORD_BYTES} bytes")));
            }
            body.extend_from_slice(&chunk);
        }
        let message = if body.is_empty() { Ok(M::default()) } else { self.encoding.decode(&body) };
        message.map_err(|cause| Error::protocol(server, cause))
    }

    async fn send(&self, server: &Endpoint, body: Bytes, stream: Option<&HeaderValue>) -> Result<Response> {
        let (url, media_type) = (format!("{server}{}", self.path), self.encoding.media_type());
        let mut request = self.http.post(url).header(CONTENT_TYPE, media_type).header(ACCEPT, media_type).body(body);
        if let Some(id) = stream {
            request = request.header(STREAM_ID, id);
        }
        request = match &self.auth {
            // Checked for each request, since a redirect or ZooKeeper may name any address.
            Some(_) if server.is_plaintext() && !self.allow_plaintext => {
                return Err(Error::Plaintext { peer: server.to_string() });
            }
            Some(Auth::Basic { principal, secret }) => request.basic_auth(principal, Some(secret)),
            Some(Auth::Bearer(token)) => request.bearer_auth(token),
            Some(Auth::TokenFile { path, .. }) => {
                let token = mesolet_daemon::token::read(path);
                request.bearer_auth(token.map_err(|cause| Error::TokenFile { path: path.clone(), cause })?)
            }
            None => request,
        };
        match timeout(ANSWER_TIMEOUT, request.send()).await {
            Ok(Err(error)) if error.is_builder() => Err(Error::Setup(cause(&error))),
            Ok(Err(error)) if error.is_connect() => {
                // rustls calls every refusal that a verifier has worded "unexpected".
                let cause = cause(&error).trim_start_matches("unexpected error: ").to_owned();
                Err(Error::Unreachable { peer: server.to_string(), cause })
            }
            Ok(response) => response.map_err(|error| Error::lost(server, cause(&error))),
            Err(_) => Err(Error::Silent { peer: server.to_string(), limit: ANSWER_TIMEOUT }),
        }
    }
}

pub(super) async fn next_chunk(server: &Endpoint, response: &mut Response, limit: Duration) -> Result<Option<Bytes>> {
    let silent = |_| Error::Silent { peer: server.to_string(), limit };
    timeout(limit, response.chunk()).await.map_err(silent)?.map_err(|error| Error::lost(server, cause(&error)))
}

async fn check_status(server: &Endpoint, mut response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let mut body = Vec::new();
    while body.len() < MAX_ERROR_BYTES
        && let Ok(Some(chunk)) = next_chunk(server, &mut response, ANSWER_TIMEOUT).await
    {
        body.extend_from_slice(&chunk);
    }
    body.truncate(MAX_ERROR_BYTES);
    // The text reaches logs and terminals.
    let body = String::from_utf8_lossy(&body).replace(char::is_control, " ").trim().to_owned();
    Err(Error::Status { peer: server.to_string(), status, body })
}
