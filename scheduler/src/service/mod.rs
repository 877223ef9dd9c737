//! The framework as a long-running service, fed by pod sources.
//!
//! | module | job |
//! |---|---|
//! | `log`, `metrics`, `history`, `activity` | What is noted of the loop's news. |
//! | `console`, `listen`, `guard`, `api` | The operator's port: its line to the loop, its connections, who may read it, and its paths. |
//! | `sighting`, `holdings`, `scene` | Reports on pods and agents, from the loop's state and the master's. |
//! | `search`, `dashboard` | Those reports a page at a time, and the pages that show them. |

mod activity;
mod api;
mod console;
mod dashboard;
mod guard;
mod history;
mod holdings;
mod listen;
mod log;
mod metrics;
mod scene;
mod search;
mod sighting;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use jiff::Timestamp;
use mesolet_daemon::heap;
use mesolet_kubeapi::Rate;
use mesolet_podsource::Update;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::FrameworkId;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use self::activity::{Activity, Step};
pub use self::console::{Console, ConsoleOptions, MesosUi};
use self::history::History;
use self::log::Log;
use crate::cluster::{Cluster, Record, recover_framework};
use crate::core::Notice;
use crate::driver::{Driver, Terms, Trouble, sleep_until};
use crate::election::Election;
use crate::roster::{Journal, Kind, Roster, StateDir};
use crate::{ClusterOptions, Error, Framework};

const SURVEY_INTERVAL: Duration = Duration::from_secs(60);

pub struct Service {
    pub framework: Framework,
    pub backend: Backend,
    pub console: Console,
    /// In a cluster, how long a dead leader's Lease holds the others back. `None` holds no election.
    pub lease_duration: Option<Duration>,
    /// In a cluster, how long before a maintenance window its agents' pods are evicted.
    pub maintenance_lead_time: Duration,
    /// How long Mesos keeps the pods running while no scheduler is subscribed.
    pub failover_timeout: Duration,
    /// How long pods get to stop when Mesos shuts their executor down.
    pub shutdown_grace: Duration,
    /// Each begins with a snapshot. A UID stands for a manifest: under the same one a pod is changed in place.
    pub pods: Option<mpsc::Receiver<Update>>,
    pub static_pods: Option<mpsc::Receiver<Update>>,
}

/// Where the framework's ID is kept.
pub enum Backend {
    Files(StateDir),
    /// Its pods are run too.
    Cluster(Box<ClusterOptions>),
}

/// What a question from the operator's port may read.
struct Inside<'a> {
    roster: &'a Roster,
    cluster: Option<&'a Cluster>,
    history: &'a History,
    activity: &'a Activity,
}

enum Store {
    Files(StateDir),
    Cluster(Box<Record>),
}

impl Store {
    async fn open(
        backend: Backend,
        name: &str,
        posting: BTreeMap<String, String>,
        master: &MasterClient,
    ) -> Result<(Self, Journal, Option<(ClusterOptions, Record)>), Error> {
        match backend {
            Backend::Files(state) => state.load().map(|journal| (Self::Files(state), journal, None)),
            Backend::Cluster(options) => {
                let record = options.record(name).await?;
                let mut journal = record.load(posting).await?;
                if journal.framework.is_none() {
                    recover_framework(&mut journal, (&options, &record), master, name).await?;
                }
                journal.catch_up_with(Timestamp::now());
                Ok((Self::Cluster(Box::new(record.clone())), journal, Some((*options, record))))
            }
        }
    }

    async fn save(&mut self, journal: Journal) -> Result<(), Error> {
        match self {
            Self::Files(state) => state.save(journal).await,
            Self::Cluster(record) => record.save(&journal).await,
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::Files(state) => state.path().display().to_string(),
            Self::Cluster(record) => record.describe(),
        }
    }
}

impl Service {
    /// Returns on `shutdown`, with the pods left running for the next scheduler.
    pub async fn run(self, shutdown: CancellationToken) -> Result<(), Error> {
        let Some(election) = shutdown.run_until_cancelled(self.election()).await else { return Ok(()) };
        let work = async { shutdown.run_until_cancelled(self.serve()).await.unwrap_or(Ok(())) };
        match election? {
            Some(election) => election.lead(&shutdown, work).await,
            None => work.await,
        }
    }

    async fn election(&self) -> Result<Option<Election>, Error> {
        let (Backend::Cluster(options), Some(duration)) = (&self.backend, self.lease_duration) else { return Ok(None) };
        let name = &self.framework.name;
        // A standby must not find out that it lacks a permission only when it is needed.
        options.record(name).await?;
        Ok(Some(Election::new(options.connection.client(Rate::UNLIMITED), &options.namespace, name, duration)))
    }

    async fn serve(self) -> Result<(), Error> {
        let Self {
            framework, backend, mut console, failover_timeout, shutdown_grace, mut pods, mut static_pods, ..
        } = self;
        let master = MasterClient::new(framework.masters.clone(), &framework.client)?;
        let (mut store, mut journal, options) =
            Store::open(backend, &framework.name, console.posting(&framework), &master).await?;
        let lookout = console.lookout(&framework, options.is_some())?;
        journal.generation += 1;
        let terms = Terms {
            id: journal.framework.clone().map(FrameworkId::new),
            generation: journal.generation,
            failover_timeout,
            shutdown_grace,
            output_to_sandbox: false,
            webui: Some((console.host.clone(), console.url.clone())),
            survey_interval: Some(SURVEY_INTERVAL),
            watch_agents: static_pods.is_some() || options.is_some(),
            constraints: options
                .as_ref()
                .and_then(|(it, _)| it.agent_selector.offer_constraints(&framework.policy.role)),
        };
        let (mut driver, mut core) = Driver::new(framework, terms).await?;
        if let Some((options, _)) = &options {
            driver.follow_maintenance(options.connection.client(options.rate), self.maintenance_lead_time);
        }
        let start = options.map(|options| Cluster::start(options, master, &journal, &mut core));
        let mut cluster = OptionFuture::from(start).await.transpose()?;
        let mut roster = Roster::new(Instant::now(), core, journal);

        // The end of a task can be judged only beside its manifest, so Mesos is not heard until the sources are.
        for (kind, source) in [(Kind::Ordinary, &mut pods), (Kind::Static, &mut static_pods)] {
            let first = match source {
                Some(source) => source.recv().await,
                None => Some(Update::Snapshot(Vec::new())),
            };
            let Some(first) = first else { return Ok(()) };
            roster.update(Instant::now(), kind, first);
        }

        let (mut log, mut subscribed_once) = (Log::default(), false);
        let (mut history, mut activity) = (History::default(), Activity::default());
        let mut lull = heap::Lull::default();
        console.lead(lookout);
        loop {
            let (began, time) = (Instant::now(), Timestamp::now());
            let mut step = Step { offers: roster.core.take_offer_count(), launches: 0 };
            for notice in advance(&mut roster, cluster.as_mut()) {
                lull.put_off(began);
                subscribed_once |= matches!(notice, Notice::Subscribed(_));
                log.notice(&notice);
                console.metrics().notice(&notice);
                step.launches += u64::from(matches!(notice, Notice::Launched(..)));
                if let Some(seconds) = history.notice((began, time), &roster.core, &notice) {
                    console.metrics().pod_started(seconds);
                }
            }
            if lull.has_come(began) {
                history.catch_up(&roster.core);
                cluster.iter().for_each(|cluster| history.forget_deleted(|uid| cluster.pod(uid).is_some()));
                heap::release();
            }
            activity.add(time, step);
            console.metrics().stepped(began.elapsed(), step.offers);
            if let Some(journal) = roster.unsaved() {
                store.save(journal).await?;
            }
            driver.carry_out(&mut roster.core);
            if let Some(cluster) = &mut cluster {
                cluster.save(Instant::now()).await?;
            }
            cluster.iter_mut().for_each(|cluster| cluster.carry_out(Instant::now(), &roster.core));
            let deadline = roster
                .deadline()
                .into_iter()
                .chain(cluster.as_ref().and_then(Cluster::deadline))
                .chain(lull.deadline())
                .min();
            tokio::select! {
                () = sleep_until(deadline) => {}
                Some(update) = next(&mut pods) => roster.update(Instant::now(), Kind::Ordinary, update),
                Some(update) = next(&mut static_pods) => roster.update(Instant::now(), Kind::Static, update),
                Some(question) = console.next_question() => {
                    let cluster = cluster.as_ref();
                    question(&Inside { roster: &roster, cluster, history: &history, activity: &activity });
                }
                Some(news) = OptionFuture::from(cluster.as_mut().map(Cluster::listen)) => {
                    cluster.iter_mut().zip([news]).for_each(|(cluster, news)| cluster.hear(&mut roster.core, news));
                }
                trouble = driver.listen(&mut roster.core) => match trouble {
                    Some(Trouble::Fatal(error)) => return Err(advised(error, &store)),
                    // Later, a refusal is more likely the master's passing fault than this command line's.
                    Some(Trouble::Disconnected(error)) if error.is_permanent() && !subscribed_once => {
                        return Err(error.into());
                    }
                    Some(trouble) => {
                        log.trouble(&trouble);
                        console.metrics().trouble(&trouble);
                    }
                    None => {}
                },
            }
        }
    }
}

/// Steps the pure parts until none has more to say to another.
fn advance(roster: &mut Roster, mut cluster: Option<&mut Cluster>) -> Vec<Notice> {
    let (now, mut notices) = (Instant::now(), Vec::new());
    cluster.iter_mut().for_each(|cluster| cluster.advance(now, &mut roster.core));
    loop {
        let more = roster.advance(now);
        let Some(cluster) = cluster.as_mut().filter(|_| !more.is_empty()) else {
            notices.extend(more);
            return notices;
        };
        more.iter().for_each(|notice| cluster.observe(now, &mut roster.core, notice));
        notices.extend(more);
    }
}

async fn next(source: &mut Option<mpsc::Receiver<Update>>) -> Option<Update> {
    source.as_mut()?.recv().await
}

fn advised(error: Error, store: &Store) -> Error {
    match error {
        Error::Dismissed { message, .. } if message.contains("removed") => {
            let advice = format!(
                ". It was torn down or its failover timeout passed, and its pods are gone; to begin as a new framework, \
                 which runs completed pods again, remove {}",
                store.describe()
            );
            Error::Dismissed { message, advice }
        }
        Error::Dismissed { message, .. } if message.contains("failed over") => {
            let advice = ". Another scheduler has subscribed with its ID, and has its pods now; to run several, give \
                          them one --state-dir or one cluster, and leave --leader-elect on";
            Error::Dismissed { message, advice: advice.to_owned() }
        }
        other => other,
    }
}
