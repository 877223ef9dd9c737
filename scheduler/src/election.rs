//! Elects one leader among several schedulers, through a Kubernetes Lease.
//!
//! No two machines' clocks are compared. A candidate takes a Lease that it has itself seen unchanged for its whole
//! duration; a leader stops after two thirds of that with no renewal, counted from when it sent the last one.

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
use mesolet_kubeapi::{FORBIDDEN_GRACE, explain, status_code};
use mesolet_pod::printable;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::Error;
use crate::log::LastWarning;

pub(crate) struct Election {
    leases: Api<Lease>,
    name: String,
    identity: String,
    duration: Duration,
}

enum AcquireOutcome {
    Held,
    HeldBy(String),
    /// Another write came between our read and ours.
    Conflict,
}

/// Another holder's Lease, as last read: its version, and when this process first saw that version.
type ObservedLease = Option<(Option<String>, Instant)>;

impl Election {
    pub(crate) fn new(client: Client, namespace: &str, name: &str, duration: Duration) -> Self {
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let identity = format!("{}_{}", host.trim(), uuid::Uuid::new_v4());
        let duration = Duration::from_secs(duration.as_secs().clamp(1, i32::MAX as u64));
        Self { leases: Api::namespaced(client, namespace), name: name.to_owned(), identity, duration }
    }

    /// Waits to be elected, then polls `work` only while the Lease is certain not to have expired.
    pub(crate) async fn lead(
        &self,
        shutdown: &CancellationToken,
        work: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        let Some(elected) = shutdown.run_until_cancelled(self.acquire()).await else { return Ok(()) };
        let renewed = Mutex::new(elected?);
        let deadline = || *renewed.lock().unwrap_or_else(PoisonError::into_inner) + self.duration * 2 / 3;
        info!("elected leader, as {}", self.identity);
        let mut last_failure = None;
        let mut work = pin!(work);
        // After a pause, as by SIGSTOP, a socket may wake this task before the timer does.
        let guarded = poll_fn(|cx| if Instant::now() < deadline() { work.as_mut().poll(cx) } else { Poll::Pending });
        let expired = async {
            while Instant::now() < deadline() {
                sleep_until(deadline()).await;
            }
        };
        let taken_over = async {
            loop {
                sleep(self.retry_period()).await;
                let sent_at = Instant::now();
                match self.try_acquire(&mut None).await {
                    Ok(AcquireOutcome::Held) => *renewed.lock().unwrap_or_else(PoisonError::into_inner) = sent_at,
                    Ok(AcquireOutcome::HeldBy(other)) => return other,
                    Ok(AcquireOutcome::Conflict) => {}
                    Err(error) => last_failure = Some(error.into()),
                }
            }
        };
        let result = tokio::select! {
            biased;
            () = expired => return Err(Error::LeaseExpired { last_failure }),
            holder = taken_over => return Err(Error::LeaseTaken { holder }),
            result = guarded => result,
        };
        _ = timeout(self.retry_period(), self.release()).await;
        result
    }

    /// Waits for the Lease, and returns the time at which the successful request was sent.
    async fn acquire(&self) -> Result<Instant, Error> {
        let (mut observed, mut log, began) = (None, LastWarning::default(), Instant::now());
        let is_final = |error: &kube::Error| match status_code(error) {
            Some(403) => began.elapsed() > FORBIDDEN_GRACE,
            code => matches!(code, Some(404 | 422)),
        };
        loop {
            let sent_at = Instant::now();
            match self.try_acquire(&mut observed).await {
                // A slow answer leaves little of the term, so the Lease is renewed once more before the work starts.
                Ok(AcquireOutcome::Held) if sent_at.elapsed() < self.duration / 3 => return Ok(sent_at),
                Ok(AcquireOutcome::Held | AcquireOutcome::Conflict) => {}
                Ok(AcquireOutcome::HeldBy(other)) => log.warn(format!("standing by: {} leads", printable(&other))),
                Err(error) if observed.is_none() && is_final(&error) => {
                    return Err(Error::Election(error.into()));
                }
                Err(error) => log.warn(format!("cannot stand for election, and will keep trying: {}", explain(&error))),
            }
            sleep(self.retry_period()).await;
        }
    }

    async fn try_acquire(&self, observed: &mut ObservedLease) -> kube::Result<AcquireOutcome> {
        let found = self.leases.get_opt(&self.name).await?;
        let version = found.as_ref().and_then(ResourceExt::resource_version);
        let mut lease = found.unwrap_or_default();
        let spec = lease.spec.get_or_insert_default();
        // The holder of a deleted Lease may still think that it leads.
        let was_deleted = version.is_none() && observed.is_some();
        let since = observed.take().filter(|(old, _)| *old == version).map_or_else(Instant::now, |(_, since)| since);
        let holder = spec.holder_identity.clone().filter(|holder| !holder.is_empty());
        let term =
            spec.lease_duration_seconds.map_or(self.duration, |it| Duration::from_secs(it.unsigned_abs().into()));
        let ours = holder.as_ref() == Some(&self.identity);
        if !ours && (holder.is_some() || was_deleted) {
            *observed = Some((version.clone(), since));
            if since.elapsed() < term {
                return Ok(holder.map_or(AcquireOutcome::Conflict, AcquireOutcome::HeldBy));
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
            Err(error) if status_code(&error) == Some(409) => Ok(AcquireOutcome::Conflict),
            written => written.map(|_| AcquireOutcome::Held),
        }
    }

    /// Releases the Lease, so that the next leader need not wait for it to expire.
    async fn release(&self) -> kube::Result<()> {
        let mut lease = self.leases.get(&self.name).await?;
        if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
            self.leases.replace(&self.name, &PostParams::default(), &lease).await?;
        }
        Ok(())
    }

    fn retry_period(&self) -> Duration {
        self.duration * 2 / 15
    }
}
