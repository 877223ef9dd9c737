//! One leader among several schedulers, through a Kubernetes Lease.
//!
//! No two machines' clocks are compared. A candidate takes a Lease that it has itself seen unchanged for its whole
//! duration; a leader stops after two thirds of that with no renewal, counted from before it asked.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Mutex, PoisonError};
use std::task::Poll;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::PostParams;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{explain, status_code};
use mesolet_pod::printable;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::Error;

pub(crate) struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
    duration: Duration,
}

enum Attempt {
    Held,
    HeldBy(String),
    /// Another write came between our read and ours.
    Raced,
}

/// The Lease's version, and since when this process has seen it.
type Seen = Option<(Option<String>, Instant)>;

impl Election {
    pub(crate) fn new(client: Client, namespace: &str, name: &str, duration: Duration) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        Self {
            leases: Api::namespaced(client, namespace),
            name: name.to_owned(),
            identity: format!("{}_{}", host.trim(), uuid::Uuid::new_v4()),
            duration: Duration::from_secs(duration.as_secs().clamp(1, i32::MAX as u64)),
        }
    }

    /// Waits to be elected, then polls `work` for as long as it is certain that nobody else can be.
    pub(crate) async fn lead(
        &self,
        shutdown: &CancellationToken,
        work: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        let Some(elected) = shutdown.run_until_cancelled(self.campaign()).await else { return Ok(()) };
        let renewed = Mutex::new(elected?);
        let deadline = || *renewed.lock().unwrap_or_else(PoisonError::into_inner) + self.duration * 2 / 3;
        info!("elected leader, as {}", self.identity);
        let mut last_failure = "this process was paused, or the API server gave no answer".to_owned();
        let result = {
            let mut work = pin!(work);
            // After a pause, as by SIGSTOP, a socket may wake this task before the timer does.
            let guarded =
                poll_fn(
                    |context| if Instant::now() < deadline() { work.as_mut().poll(context) } else { Poll::Pending },
                );
            let expired = async {
                while Instant::now() < deadline() {
                    sleep_until(deadline()).await;
                }
            };
            let usurped = async {
                loop {
                    sleep(self.period()).await;
                    let asked = Instant::now();
                    match self.attempt(&mut None).await {
                        Ok(Attempt::Held) => *renewed.lock().unwrap_or_else(PoisonError::into_inner) = asked,
                        Ok(Attempt::HeldBy(other)) => return other,
                        Ok(Attempt::Raced) => {}
                        Err(error) => last_failure = explain(&error),
                    }
                }
            };
            tokio::select! {
                biased;
                () = expired => Err(None),
                other = usurped => Err(Some(other)),
                result = guarded => Ok(result),
            }
        };
        let result = result.map_err(|other| match other {
            Some(other) => Error::Deposed(format!("{} holds it now", printable(&other))),
            None => Error::Deposed(format!("it could not be renewed in time: {last_failure}")),
        })?;
        _ = timeout(self.period(), self.resign()).await;
        result
    }

    /// Returns when the Lease was asked for.
    async fn campaign(&self) -> Result<Instant, Error> {
        let (mut seen, mut reported) = (None, String::new());
        loop {
            let asked = Instant::now();
            let news = match self.attempt(&mut seen).await {
                // An answer that took long leaves little of the term; the next one comes on a Lease that is ours.
                Ok(Attempt::Held) if asked.elapsed() < self.duration / 3 => return Ok(asked),
                Ok(Attempt::Held | Attempt::Raced) => reported.clone(),
                Ok(Attempt::HeldBy(other)) => format!("standing by: {} leads", printable(&other)),
                Err(error) if seen.is_none() && matches!(status_code(&error), Some(403 | 404 | 422)) => {
                    return Err(Error::Election(explain(&error)));
                }
                Err(error) => format!("cannot stand for election, and will keep trying: {}", explain(&error)),
            };
            if news != reported {
                warn!("{news}");
                reported = news;
            }
            sleep(self.period()).await;
        }
    }

    async fn attempt(&self, seen: &mut Seen) -> kube::Result<Attempt> {
        let found = self.leases.get_opt(&self.name).await?;
        let version = found.as_ref().and_then(ResourceExt::resource_version);
        let mut lease = found.unwrap_or_default();
        let spec = lease.spec.get_or_insert_default();
        // Whoever held a Lease that has been deleted may not know yet.
        let vanished = version.is_none() && seen.is_some();
        let since = seen.take().filter(|(old, _)| *old == version).map_or_else(Instant::now, |(_, since)| since);
        let holder = spec.holder_identity.clone().filter(|holder| !holder.is_empty());
        let term = spec
            .lease_duration_seconds
            .map_or(self.duration, |seconds| Duration::from_secs(seconds.unsigned_abs().into()));
        let ours = holder.as_ref() == Some(&self.identity);
        if !ours && (holder.is_some() || vanished) {
            *seen = Some((version.clone(), since));
            if since.elapsed() < term {
                return Ok(holder.map_or(Attempt::Raced, Attempt::HeldBy));
            }
        }
        let now = Some(MicroTime(Timestamp::now()));
        if !ours {
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds = Some(self.duration.as_secs() as i32);
        spec.renew_time = now;
        lease.metadata.name = Some(self.name.clone());
        let written = match version {
            Some(_) => self.leases.replace(&self.name, &PostParams::default(), &lease).await,
            None => self.leases.create(&PostParams::default(), &lease).await,
        };
        match written {
            Err(error) if status_code(&error) == Some(409) => Ok(Attempt::Raced),
            written => written.map(|_| Attempt::Held),
        }
    }

    /// Spares the next leader the wait.
    async fn resign(&self) -> kube::Result<()> {
        let mut lease = self.leases.get(&self.name).await?;
        if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
            self.leases.replace(&self.name, &PostParams::default(), &lease).await?;
        }
        Ok(())
    }

    fn period(&self) -> Duration {
        self.duration * 2 / 15
    }
}
