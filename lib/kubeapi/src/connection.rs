//! Rate-limited clients, on credentials that can come late and be replaced.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::future::OptionFuture;
use futures::{StreamExt, TryFutureExt, stream};
use http::{Method, Request, Response, StatusCode};
use http_body_util::{BodyStream, StreamBody};
use kube::client::Body;
use kube::{Client, Config};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tower::BoxError;

use crate::errors::{CallError, CallFailure};
use crate::reload::Reloader;
use crate::sockets;

/// Covers the response's headers only, since the body of a watch does not end.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// 0 for no limit.
    pub per_second: f64,
    pub burst: u32,
}

impl Rate {
    pub const UNLIMITED: Self = Self { per_second: 0.0, burst: 0 };
}

/// A call that has got its response's headers, or has failed.
pub struct FinishedCall<'a> {
    /// The API server's host and port.
    pub host: &'a str,
    pub method: &'a Method,
    /// `None` if no response came.
    pub status: Option<StatusCode>,
    pub is_watch: bool,
    /// The part of `took` in which it waited for the rate limit.
    pub throttled: Duration,
    pub took: Duration,
}

type Observer = Box<dyn Fn(&FinishedCall<'_>) + Send + Sync>;

/// By default it has no credentials yet, and calls wait for them.
#[derive(Clone, Default)]
pub struct Connection {
    current: watch::Sender<Option<Upstream>>,
    relist: watch::Sender<()>,
    restored: watch::Sender<()>,
    reloader: Option<Arc<tokio::sync::Mutex<Reloader>>>,
    observer: watch::Sender<Option<Observer>>,
}

#[derive(Clone)]
struct Upstream {
    client: Client,
    server: String,
    host: String,
}

impl Connection {
    pub fn new(config: Config) -> Result<Self, kube::Error> {
        let connection = Self::default();
        connection.replace(config)?;
        Ok(connection)
    }

    /// As [`Self::new`], for a `config` that was loaded from `path`. It follows later changes of the credentials.
    pub fn reloading(path: &Path, config: Config) -> Result<Self, kube::Error> {
        let reloader = Some(Arc::new(Reloader::new(path, &config).into()));
        Ok(Self { reloader, ..Self::new(config)? })
    }

    /// Every client uses this configuration from its next call on.
    pub fn replace(&self, config: Config) -> Result<(), kube::Error> {
        let server = config.cluster_url.to_string();
        let host = config.cluster_url.authority().map(ToString::to_string).unwrap_or_default();
        self.current.send_replace(Some(Upstream { client: sockets::client(config)?, server, host }));
        Ok(())
    }

    /// Reports each later call of every client to `observer`, which replaces any earlier one.
    pub fn observe(&self, observer: impl Fn(&FinishedCall<'_>) + Send + Sync + 'static) {
        self.observer.send_replace(Some(Box::new(observer)));
    }

    /// Fails every open watch, so that it lists again. An API server whose etcd was restored accepts a watch from a
    /// version that it has not reached yet, and then sends nothing.
    pub fn relist(&self) {
        self.relist.send_replace(());
    }

    /// Called on finding that etcd was restored. It relists, and notifies [`Self::restores`].
    pub fn report_restore(&self) {
        self.relist();
        self.restored.send_replace(());
    }

    /// Changes at each restore of etcd, for the owners of watches on other connections.
    pub fn restores(&self) -> watch::Receiver<()> {
        self.restored.subscribe()
    }

    /// The client and its clones share one rate limit. As in client-go, watches do not count against it.
    pub fn client(&self, rate: Rate) -> Client {
        let (connection, bucket) = (self.clone(), Arc::new(TokenBucket::new(rate)));
        let service = tower::service_fn(move |request: Request<Body>| {
            let relist = is_watch(&request).then(|| connection.relist.subscribe());
            let interruptible = |body: Body| {
                let frames = stream::unfold((BodyStream::new(body), relist), |(mut frames, mut relist)| async move {
                    let frame = tokio::select! {
                        frame = frames.next() => frame?.map_err(BoxError::from),
                        Some(Ok(())) = OptionFuture::from(relist.as_mut().map(watch::Receiver::changed)) => {
                            Err("the watch may be stale".into())
                        }
                    };
                    Some((frame, (frames, relist)))
                });
                StreamBody::new(frames.fuse())
            };
            connection.clone().send(bucket.clone(), request).map_ok(|response| response.map(interruptible))
        });
        Client::new(service, "default")
    }

    async fn send(self, bucket: Arc<TokenBucket>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let (began, method, is_watch) = (Instant::now(), request.method().clone(), is_watch(&request));
        if !is_watch && let Some(send_at) = bucket.take(began) {
            tokio::time::sleep_until(send_at).await;
        }
        let (call, throttled) = (format!("{method} {}", request.uri().path()), began.elapsed());
        if let Some(mut reloader) = self.reloader.as_ref().and_then(|reloader| reloader.try_lock().ok())
            && let Some(config) = Box::pin(reloader.poll(Instant::now())).await
        {
            self.replace(config)?;
        }
        let mut current = self.current.subscribe();
        let answer = async {
            let upstream = current.wait_for(Option::is_some).await.ok().and_then(|upstream| upstream.clone());
            let Upstream { client, server, .. } = upstream.ok_or(CallFailure::NoCredentials)?;
            match client.send(request).await {
                Ok(answer) if answer.status() == StatusCode::UNAUTHORIZED => Err(CallFailure::Unauthorized { server }),
                answer => answer.map_err(|cause| CallFailure::Transport { server, cause }),
            }
        };
        let answer = timeout(ANSWER_TIMEOUT, answer).await.unwrap_or(Err(CallFailure::Timeout(ANSWER_TIMEOUT)));
        if let (Some(observer), Some(Upstream { host, .. })) = (&*self.observer.borrow(), &*self.current.borrow()) {
            let status = match &answer {
                Ok(answer) => Some(answer.status()),
                Err(failure) => matches!(failure, CallFailure::Unauthorized { .. }).then_some(StatusCode::UNAUTHORIZED),
            };
            observer(&FinishedCall { host, method: &method, status, is_watch, throttled, took: began.elapsed() });
        }
        answer.map_err(|failure| CallError { call, failure }.into())
    }
}

fn is_watch(request: &Request<Body>) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "watch=true"))
}

/// A token bucket, kept as the time at which it will be full again.
struct TokenBucket {
    interval: Duration,
    burst: u32,
    full_at: Mutex<Instant>,
}

impl TokenBucket {
    fn new(rate: Rate) -> Self {
        let interval = Duration::try_from_secs_f64(rate.per_second.recip()).unwrap_or_default();
        let interval = interval.min(Duration::from_hours(1));
        Self { interval, burst: rate.burst.max(1), full_at: Mutex::new(Instant::now()) }
    }

    /// When the call may be made, if not now.
    fn take(&self, now: Instant) -> Option<Instant> {
        let mut full_at = self.full_at.lock().unwrap_or_else(PoisonError::into_inner);
        *full_at = now.max(*full_at) + self.interval;
        let wait = (*full_at - now).saturating_sub(self.interval.saturating_mul(self.burst));
        (!wait.is_zero()).then(|| now + wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_goes_at_once_and_the_rest_at_the_rate() {
        let bucket = TokenBucket::new(Rate { per_second: 10.0, burst: 2 });
        let now = Instant::now();
        let waits = |now: Instant| [(); 4].map(|()| bucket.take(now).map_or(0, |send_at| (send_at - now).as_millis()));
        assert_eq!(waits(now), [0, 0, 100, 200]);
        assert_eq!(waits(now + Duration::from_secs(60)), [0, 0, 100, 200]);
    }

    #[test]
    fn an_unlimited_rate_never_waits() {
        let unlimited = TokenBucket::new(Rate::UNLIMITED);
        assert_eq!([(); 3].map(|()| unlimited.take(Instant::now())), [None; 3]);
    }
}
