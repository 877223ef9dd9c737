//! The child: the thin shell that feeds the task table and carries its actions out.
//!
//! - `start`: putting it together; `lost`: the tasks that it cannot take back.
//! - `embedded`: its kubelet; `pods` and `settings`: what that is told.
//! - `upgrading`: its part in an upgrade.

mod embedded;
mod lost;
mod pods;
mod settings;
mod start;
mod upgrading;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use embedded::{Embedded, Heard};
use lost::Lost;
use mesolet_contract::identity::{Names, Verdict};
use mesolet_contract::{Answer, Machine, Progress, Request, sweep};
use mesolet_daemon::crash;
use mesolet_kubelet::{Crashes, MachineInfo, Notice, Report};
use pods::Pods;
use settings::Configuration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;
use tracing::{error, info, warn};

use crate::agent::{Agent, News, Placement};
use crate::checkpoint::{Checkpoint, NodeState};
use crate::cluster::{Membership, Word};
use crate::environment::Environment;
use crate::handover::{self, Ending, Handover, word};
use crate::output::Outputs;
use crate::tasks::{Action, Cause, Event, Life, Now, Table};
use crate::upgrade::{Turn, Upgrades};
use crate::{Error, Options, cadvisor, warden};

/// A timer cannot be set for any duration, and a deadline may be for ever.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

struct Child {
    table: Table,
    agent: Agent,
    pods: Pods,
    configuration: Configuration,
    checkpoint: Checkpoint,
    /// What the checkpoint holds.
    saved: NodeState,
    outputs: Outputs,
    kubelet: Embedded,
    upgrades: Upgrades,
    lost: Lost,
    crashes: Crashes,
    /// How it went, if the executor was started only to clear the node.
    swept: Option<Result<(), String>>,
    placement: Option<Placement>,
    name_override: Option<String>,
    agent_ip: Option<IpAddr>,
    /// Both are `None` with no API server.
    bind_timeout: Option<Duration>,
    membership: Option<Membership>,
    machine: watch::Sender<MachineInfo>,
    go: watch::Sender<Option<String>>,
    /// A warden stands guard.
    guarded: bool,
    failed: bool,
    cleared: bool,
}

pub(crate) fn run(options: &Options, environment: Environment, handover: &Handover) -> Ending {
    // A panic in any task would leave a pod untended. The next child adopts it.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::exit(101);
    }));
    let serve = || {
        let clear = || warden::clear(options, &environment).map_err(|error| error.to_string());
        let swept = options.sweep.then(|| handover.fault.clone().map_or_else(clear, Err));
        let line = std::os::unix::net::UnixStream::from(handover::take(handover.line)?);
        line.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let ending = runtime.block_on(async {
            let line = UnixStream::from_std(line)?;
            let child = Child::assemble(options, environment, handover, swept)?;
            Ok::<_, Error>(child.serve(line, options.hang_timeout).await)
        });
        runtime.shutdown_background();
        ending
    };
    serve().unwrap_or_else(|error| {
        error!("{error}");
        Ending::Uncleared
    })
}

/// An `Instant` cannot be passed to the next child.
fn now() -> Now {
    let mut time = libc::timespec::default();
    #[allow(unsafe_code)]
    // SAFETY: the pointer is to a live `timespec`, and every Linux has this clock.
    unsafe {
        libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time);
    }
    Now {
        since_boot: Duration::new(time.tv_sec as u64, time.tv_nsec as u32),
        since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
    }
}

impl Child {
    async fn serve(mut self, mut supervisor: UnixStream, hang_timeout: Duration) -> Ending {
        let mut heartbeat = tokio::time::interval(handover::heartbeat_interval(hang_timeout).unwrap_or(LONGEST_SLEEP));
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        if self.crashes.just_blamed() {
            _ = supervisor.write_u8(word::BLAMED).await;
        }
        let mut events = VecDeque::from([Event::Tick]);
        loop {
            events.extend(self.lost.endings(|uid| self.table.task_of(uid).is_some() || self.pods.follows(uid)));
            events.extend(self.pods.stop_missing(std::time::Instant::now(), self.table.tasks()));
            let has_pods = self.membership.is_some() && self.pods.may_have_api_pods();
            if has_pods != self.table.has_pods() {
                events.push_front(Event::HasPods(has_pods));
            }
            while let Some(event) = events.pop_front() {
                let actions = self.table.apply(now(), event);
                if self.fails_trial(&actions) {
                    return Ending::Uncleared;
                }
                for action in actions {
                    match action {
                        Action::BeginLeaving(cause) => {
                            info!("exiting, because {cause}");
                            _ = supervisor.write_u8(word::LEAVING).await;
                        }
                        Action::Exit { cleared } if !cleared || !self.cleared => return Ending::Uncleared,
                        Action::Exit { .. } => return if self.failed { Ending::Failed } else { Ending::Done },
                        action => events.extend(self.carry_out(action)),
                    }
                }
            }
            self.publish();
            match self.tend_upgrade() {
                Some(Turn::MakeWay) => return Ending::MadeWay,
                Some(Turn::CameUp) => supervisor.write_u8(word::UP).await.unwrap_or_default(),
                None => {}
            }
            let deadlines = self.table.deadline().into_iter().chain(self.upgrades.deadline());
            let waits = deadlines.map(|time| time.saturating_sub(now().since_boot)).chain(self.lost.wait());
            let wait = waits.chain(self.pods.wait()).fold(LONGEST_SLEEP, Duration::min);
            tokio::select! {
                news = self.agent.next(self.table.tasks()) => events.extend(self.hear_agent(news)),
                heard = self.kubelet.next(&mut self.pods.updates) => events.extend(self.hear_kubelet(heard)),
                word = Membership::next(&mut self.membership) => events.extend(self.hear_cluster(word)),
                done = self.upgrades.next() => self.upgrades.take(now().since_boot, done),
                id = self.outputs.next_closed() => events.push_back(Event::OutputClosed(id)),
                () = tokio::time::sleep(wait) => events.push_back(Event::Tick),
                _ = heartbeat.tick() => {
                    _ = supervisor.write_u8(word::ALIVE).await;
                    // One beat before the supervisor would kill this process.
                    crash::expect_progress(heartbeat.period() * (handover::MISSED_HEARTBEATS - 1));
                }
                said = supervisor.read_u8() => match said {
                    Ok(word::GUARDED) => self.guarded = true,
                    Ok(word::LEAVING) => events.push_back(Event::Leave(Cause::Signal)),
                    Ok(_) => {}
                    Err(_) => return Ending::Uncleared,
                },
            }
        }
    }

    fn carry_out(&mut self, action: Action) -> Option<Event> {
        match action {
            Action::Save(id) => {
                if let Err(error) = self.checkpoint.save_task(&id, self.table.tasks().get(&id)) {
                    warn!("{error}");
                }
            }
            Action::Send(status) => self.agent.update(*status),
            Action::ExpectPod(id) => self.pods.expect(&id),
            Action::Relist => self.membership.iter().for_each(Membership::relist),
            Action::StartPod(id) => {
                if self.pods.wants_output(&id) {
                    self.outputs.open(&id);
                }
                self.pods.start(&id);
            }
            Action::RemovePod(uid, removal) => self.pods.remove(uid, removal),
            Action::CloseOutput(id) => return (!self.outputs.close(&id)).then_some(Event::OutputClosed(id)),
            Action::Release(id) => self.pods.release(&id, &self.checkpoint),
            Action::ClearNode => self.kubelet.clear(),
            Action::BeginLeaving(_) | Action::Exit { .. } => {}
        }
        None
    }

    fn machine(&self) -> Option<Machine> {
        let tasks = self.table.tasks().values().filter_map(|task| Some(task.claim()?.resources));
        Some(self.placement.as_ref()?.cadvisor.machine(tasks))
    }

    /// Tells the checkpoint and the kubelet what has changed about the node. It runs before the kubelet is handed
    /// the updates that rest on it.
    fn publish(&mut self) {
        let state = NodeState {
            placement: self.placement.clone(),
            settings: self.configuration.adopted().cloned(),
            disconnected_since: self.table.disconnected_since(),
        };
        if state != self.saved {
            _ = self.checkpoint.save_node(&state).inspect_err(|error| warn!("{error}"));
            self.saved = state;
        }
        let (Some(machine), Some(placement)) = (self.machine().map(cadvisor::for_kubelet), &self.placement) else {
            return;
        };
        self.machine.send_if_modified(|known| std::mem::replace(known, machine) != machine);
        // A node of a cluster reads some settings only once, and they come with the first task.
        let configured = self.membership.is_none() || self.configuration.adopted().is_some();
        if self.guarded && configured && self.go.borrow().is_none() {
            let node = self.name_override.as_ref().unwrap_or(&placement.node_name).trim().to_lowercase();
            self.go.send_replace(Some(node.clone()));
            if let Some(membership) = &mut self.membership {
                membership.join(Names { node, hostname: placement.hostname.clone(), ip: self.agent_ip });
            }
        }
    }

    fn hear_cluster(&mut self, word: Word) -> Vec<Event> {
        match word {
            Word::Send(data) => {
                self.agent.tell_scheduler(data);
                Vec::new()
            }
            Word::Obstacle(obstacle) => vec![Event::Obstacle(obstacle)],
            Word::Pods(update) => self.pods.follow(update, self.table.tasks(), &self.checkpoint),
        }
    }

    fn hear_agent(&mut self, news: News) -> Vec<Event> {
        match news {
            News::Plain(Event::Kill(id, _)) if self.lost.has(&id) => Vec::new(),
            News::Plain(event) => vec![event],
            News::Subscribed(placement, dialect) => {
                self.placement = Some(placement);
                vec![Event::Subscribed(dialect)]
            }
            News::Launch(task) if self.table.knows(&task.task_id) => Vec::new(),
            News::Launch(task) if self.swept.is_some() => {
                let result = self.swept.clone().filter(|_| sweep::is_task(&task.task_id));
                vec![Event::Swept(task.task_id, result)]
            }
            News::Launch(task) => {
                let bind_by = self.bind_timeout.map(|timeout| now().since_boot.saturating_add(timeout));
                let id = task.task_id.as_str().parse::<mesolet_contract::TaskId>().ok();
                let claim = match id.as_ref().and_then(|id| self.crashes.reason(id.uid())) {
                    Some(reason) => Err(reason),
                    None => crash::sync_scope(id.as_ref().map_or("", |id| id.uid().as_str()), || {
                        self.pods.receive(&task, bind_by, &mut self.configuration, &self.checkpoint)
                    }),
                };
                vec![Event::Launch(task.task_id, claim)]
            }
            News::LaunchGroup(tasks) => {
                let refusal = "mesolet runs a pod as one task, and takes no task group";
                tasks.into_iter().map(|task| Event::Launch(task.task_id, Err(refusal.to_owned()))).collect()
            }
            News::Message(data) => {
                if let Some((membership, verdict)) =
                    self.membership.as_ref().and_then(|it| Some((it, Verdict::decode(&data).ok()?)))
                {
                    membership.hear(verdict);
                } else if let Some(answer) = self.answer(&data) {
                    // What is answered is not sent again, so it must be in the checkpoint by then.
                    self.publish();
                    self.agent.tell_scheduler(answer.encode());
                }
                Vec::new()
            }
        }
    }

    /// An update for a task that is not started yet gets no answer, and so comes again.
    fn answer(&mut self, data: &[u8]) -> Option<Answer> {
        Some(match Request::decode(data) {
            Err(error) => {
                warn!("{error}");
                Answer::NotUnderstood { cause: error.to_string() }
            }
            Ok(Request::Configure(settings)) => Answer::Configured {
                generation: settings.generation,
                refusal: self.configuration.adopt(&settings).map_err(|error| error.to_string()).err(),
            },
            Ok(Request::Upgrade { release, begin }) => {
                self.upgrades.ask(release, begin);
                return None;
            }
            Ok(Request::Update { task, revision, bundle }) => {
                let id = task.to_mesos();
                let refusal = match self.table.tasks().get(&id).map(|task| &task.life) {
                    Some(Life::Started(..)) => self.pods.revise(&id, revision, bundle, &self.checkpoint).err(),
                    Some(Life::Queued(_)) => return None,
                    _ => self.table.knows(&id).then(|| Some("the task has ended".to_owned()))?,
                };
                Answer::Updated { task, revision, refusal }
            }
        })
    }

    fn hear_kubelet(&mut self, heard: Heard) -> Option<Event> {
        match heard {
            Heard::Notice(notice) => self.note(&notice).and(None),
            Heard::Report(report) => {
                // The report may close the output, and the events that led to it belong there.
                while let Some(notice) = self.kubelet.try_notice() {
                    self.note(&notice);
                }
                self.report(&report)
            }
            Heard::Fault(fault) => {
                error!("{fault}");
                self.failed = true;
                Some(Event::Fault(fault))
            }
            Heard::Cleared(cleared) => {
                self.cleared = cleared;
                Some(Event::NodeCleared)
            }
        }
    }

    fn note(&mut self, notice: &Notice) -> Option<()> {
        let id = self.table.task_of(match notice {
            Notice::Event(event) => &event.uid,
            Notice::Pull { uid, .. } => uid,
        })?;
        self.outputs.note(id, notice, self.pods.redactor(id)?);
        Some(())
    }

    fn report(&mut self, report: &Report) -> Option<Event> {
        let id = self.table.task_of(&report.uid)?;
        self.outputs.list_logs(id, &report.logs);
        self.pods.remember_probes(id, &report.status, &self.checkpoint);
        // With no redactor the task has ended, and only the stage is of use.
        let mut progress =
            Progress::of_pod(&report.pod, &report.status, self.pods.redactor(id).unwrap_or(&Default::default()));
        progress.summary.iter_mut().for_each(|summary| summary.machine = self.machine());
        Some(Event::Report(report.uid.clone(), report.stage, progress))
    }
}
