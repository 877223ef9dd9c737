//! The framework as a long-running service, fed by pod sources.

mod api;
mod log;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use mesolet_podsource::Update;
use mesolet_proto::v1::FrameworkId;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::api::Api;
use self::log::Log;
use crate::driver::{Driver, Terms, Trouble, sleep_until};
use crate::roster::{Kind, Roster, StateDir};
use crate::{Error, Framework};

const SURVEY_INTERVAL: Duration = Duration::from_secs(60);

pub struct Service {
    pub framework: Framework,
    pub state: StateDir,
    /// For operators.
    pub listen: SocketAddr,
    /// How long Mesos keeps the pods running while no scheduler is subscribed.
    pub failover_timeout: Duration,
    /// How long pods get to stop when Mesos shuts their executor down.
    pub shutdown_grace: Duration,
    /// Each begins with a snapshot. A UID stands for a manifest: under the same one a pod is changed in place.
    pub pods: Option<mpsc::Receiver<Update>>,
    pub static_pods: Option<mpsc::Receiver<Update>>,
}

impl Service {
    /// Returns on `shutdown`, with the pods left running for the next scheduler.
    pub async fn run(self, shutdown: CancellationToken) -> Result<(), Error> {
        let Self { framework, state, listen, failover_timeout, shutdown_grace, mut pods, mut static_pods } = self;
        let mut journal = state.load()?;
        journal.generation += 1;
        let mut api = Api::start(listen).await?;
        let terms = Terms {
            id: journal.framework.clone().map(FrameworkId::new),
            generation: journal.generation,
            failover_timeout,
            shutdown_grace,
            output_to_sandbox: false,
            survey_interval: Some(SURVEY_INTERVAL),
            watch_agents: static_pods.is_some(),
        };
        let (mut driver, core) = Driver::new(framework, terms).await?;
        let mut roster = Roster::new(Instant::now(), core, journal);

        // The end of a task can be judged only beside its manifest, so Mesos is not heard until the sources are.
        for (kind, source) in [(Kind::Ordinary, &mut pods), (Kind::Static, &mut static_pods)] {
            let first = match source {
                Some(source) => shutdown.run_until_cancelled(source.recv()).await.flatten(),
                None => Some(Update::Snapshot(Vec::new())),
            };
            let Some(first) = first else { return Ok(()) };
            roster.update(Instant::now(), kind, first);
        }

        let (mut log, mut subscribed_once) = (Log::default(), false);
        loop {
            for notice in roster.advance(Instant::now()) {
                subscribed_once |= matches!(notice, crate::core::Notice::Subscribed(_));
                log.notice(&notice);
            }
            if let Some(journal) = roster.unsaved() {
                state.save(journal).await?;
            }
            driver.carry_out(&mut roster.core);
            let deadline = roster.deadline();
            tokio::select! {
                () = shutdown.cancelled() => return Ok(()),
                () = sleep_until(deadline) => {}
                Some(update) = next(&mut pods) => roster.update(Instant::now(), Kind::Ordinary, update),
                Some(update) = next(&mut static_pods) => roster.update(Instant::now(), Kind::Static, update),
                Some(reply) = api.next_question() => drop(reply.send(roster.view())),
                trouble = driver.listen(&mut roster.core) => match trouble {
                    Some(Trouble::Fatal(error)) => return Err(advised(error, &state)),
                    // Later, a refusal is more likely the master's passing fault than this command line's.
                    Some(Trouble::Disconnected(error)) if error.is_permanent() && !subscribed_once => {
                        return Err(error.into());
                    }
                    Some(trouble) => log.trouble(&trouble),
                    None => {}
                },
            }
        }
    }
}

async fn next(source: &mut Option<mpsc::Receiver<Update>>) -> Option<Update> {
    source.as_mut()?.recv().await
}

fn advised(error: Error, state: &StateDir) -> Error {
    match error {
        Error::Dismissed { message, .. } if message.contains("removed") => {
            let advice = format!(
                ". It was torn down or its failover timeout passed, and its pods are gone; to begin as a new framework, \
                 which runs completed pods again, remove {}",
                state.path().display()
            );
            Error::Dismissed { message, advice }
        }
        other => other,
    }
}
