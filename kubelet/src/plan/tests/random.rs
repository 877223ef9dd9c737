//! Random pods through random exits, failures, crashes, pruning and changes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mesolet_pod::{PodExt, RestartPolicy, is_sidecar};
use mesolet_podsource::Removal;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::world::{CallOutcome, World, name};
use super::world_of;
use crate::Stage;
use crate::plan::{Input, ProbeKind};

#[derive(Clone, Debug)]
enum Event {
    Perform(Index, CallOutcome),
    DeliverResult(Index),
    Progress,
    DeliverExits,
    Exit(Index, i32),
    Probe(Index, ProbeKind, bool),
    NewImage(Index, u8),
    SandboxDies,
    KubeletRestarts,
    LateStarts,
    Prune,
    RelistNeeded,
    Pass(u64),
    Remove(u64),
}

fn event() -> impl Strategy<Value = Event> {
    let outcome =
        prop_oneof![6 => Just(CallOutcome::Succeeds), 1 => Just(CallOutcome::Fails), 1 => Just(CallOutcome::TimesOut)];
    let probe = prop_oneof![Just(ProbeKind::Startup), Just(ProbeKind::Liveness), Just(ProbeKind::Readiness)];
    prop_oneof![
        120 => (any::<Index>(), outcome).prop_map(|(index, outcome)| Event::Perform(index, outcome)),
        120 => any::<Index>().prop_map(Event::DeliverResult),
        15 => Just(Event::Progress),
        30 => Just(Event::DeliverExits),
        30 => (any::<Index>(), prop_oneof![3 => Just(0), 1 => Just(1)]).prop_map(|(i, code)| Event::Exit(i, code)),
        15 => (any::<Index>(), probe, any::<bool>()).prop_map(|(i, kind, passed)| Event::Probe(i, kind, passed)),
        6 => (any::<Index>(), 0..3_u8).prop_map(|(index, tag)| Event::NewImage(index, tag)),
        3 => Just(Event::SandboxDies),
        10 => Just(Event::KubeletRestarts),
        15 => Just(Event::LateStarts),
        10 => Just(Event::Prune),
        6 => Just(Event::RelistNeeded),
        40 => (0..20_u64).prop_map(Event::Pass),
        1 => (0..5_u64).prop_map(Event::Remove),
    ]
}

fn spec() -> impl Strategy<Value = String> {
    let hooks = "lifecycle: {postStart: {sleep: {seconds: 1}}, preStop: {sleep: {seconds: 1}}}";
    let probes = "startupProbe: {tcpSocket: {port: 1}}, livenessProbe: {tcpSocket: {port: 1}}";
    let extras = move || prop::sample::select(vec!["", hooks, probes]);
    let init = prop_oneof![Just(String::new()), extras().prop_map(|extra| format!("restartPolicy: Always, {extra}"))];
    let policy = prop::sample::select(vec!["Always", "OnFailure", "Never"]);
    (policy, prop::collection::vec(init, 0..4), prop::collection::vec(extras().prop_map(String::from), 1..4)).prop_map(
        |(policy, inits, regular)| {
            let list = |prefix: &str, extras: Vec<String>| {
                let each =
                    extras.iter().enumerate().map(|(n, extra)| format!("{{name: {prefix}{n}, image: i, {extra}}}"));
                each.collect::<Vec<_>>().join(", ")
            };
            format!(
                "restartPolicy: {policy}, initContainers: [{}], containers: [{}]",
                list("i", inits),
                list("c", regular)
            )
        },
    )
}

fn apply(world: &mut World, event: Event) {
    let names: Vec<_> = world.pod.all_containers().map(|container| container.name.clone()).collect();
    match event {
        Event::Perform(index, outcome) if !world.pending.is_empty() => {
            world.perform(index.index(world.pending.len()), outcome)
        }
        Event::DeliverResult(index) if !world.results.is_empty() => {
            let answer = world.results.remove(index.index(world.results.len()));
            world.handle(answer);
        }
        Event::Perform(..) | Event::DeliverResult(_) => {}
        Event::Progress => world.run(),
        Event::DeliverExits => world.deliver_exits(),
        Event::Exit(index, code) => world.exit(index.get::<String>(&names), code),
        Event::Probe(index, probe, passed) => {
            let spec = world.pod.all_containers().nth(index.index(names.len())).unwrap();
            if let Some(id) = world.running_id(&spec.name).filter(|_| spec.startup_probe.is_some()) {
                world.handle(Input::Probed { id, probe, passed });
            }
        }
        Event::NewImage(index, tag) => world.set_image(index.get::<String>(&names), &format!("i:{tag}")),
        Event::SandboxDies => world.kill_sandbox(),
        Event::KubeletRestarts if world.planner.removal.is_none() => world.restart_kubelet(),
        Event::KubeletRestarts => {}
        Event::LateStarts => world.finish_late_starts(),
        Event::Prune => world.prune(),
        Event::RelistNeeded => world.handle(Input::RelistNeeded),
        Event::Pass(seconds) => world.pass(Duration::from_secs(seconds)),
        Event::Remove(grace) => {
            world.handle(Input::Removed(Removal { grace: Some(Duration::from_secs(grace)), ..<_>::default() }))
        }
    }
}

/// From here on everything works: init containers succeed, probes pass, and the rest keep running.
fn settle(world: &mut World) {
    let pod = world.pod.clone();
    world.finish_late_starts();
    for _ in 0..100 {
        world.run();
        let before = world.history.len();
        for container in pod.all_containers() {
            if let Some(id) = world.running_id(&container.name) {
                world.handle(Input::Probed { id, probe: ProbeKind::Startup, passed: true });
            }
        }
        let inits = pod.init_containers().iter().filter(|init| !is_sidecar(init));
        let running: Vec<_> = inits.filter(|init| world.running_id(&init.name).is_some()).collect();
        running.iter().for_each(|init| world.exit(&init.name, 0));
        world.run();
        match world.timeout {
            Some(timeout) => world.pass(timeout.duration_since(world.now).unsigned_abs()),
            None if running.is_empty() && world.history.len() == before => return,
            None => {}
        }
    }
    panic!("the pod does not settle");
}

/// The regular containers whose status shows an end that the restart policy makes final.
fn shown_as_finished(world: &mut World) -> BTreeSet<String> {
    let policy = world.pod.restart_policy();
    let is_final = |code| policy == RestartPolicy::Never || (policy == RestartPolicy::OnFailure && code == 0);
    let statuses = world.status().container_statuses.into_iter().flatten();
    statuses.filter_map(|status| is_final(status.state?.terminated?.exit_code).then_some(status.name)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PROPTEST_CASES").map_or(200, |cases| cases.parse().unwrap()),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// The world itself checks each start: no second instance, none before its init containers, and under `Never`
    /// no second run.
    #[test]
    fn any_pod_keeps_the_rules_and_settles(spec in spec(), events in prop::collection::vec(event(), 0..250)) {
        let mut world = world_of(&spec);
        let (mut over, mut counts, mut final_phase) = (BTreeSet::new(), BTreeMap::new(), None);
        for event in events {
            apply(&mut world, event);
            if world.planner.awaiting_first_listing {
                continue;
            }
            let status = world.status();
            for container in status.init_container_statuses.into_iter().chain(status.container_statuses).flatten() {
                let before = counts.insert(container.name, container.restart_count);
                prop_assert!(before <= Some(container.restart_count), "a restart count fell");
            }
            prop_assert!(final_phase.is_none() || final_phase == status.phase, "{:?} was not final", final_phase);
            let before = std::mem::replace(&mut over, shown_as_finished(&mut world));
            prop_assert!(over.is_superset(&before), "the API server would refuse to revive one of {:?}", before);
            let is_final = matches!(world.status().phase.as_deref(), Some("Succeeded" | "Failed"));
            final_phase = status.phase.filter(|_| is_final);
            prop_assert_eq!(is_final, world.planner.stage >= Stage::Stopped);
            prop_assert!(!is_final || world.running().is_empty(), "a final phase with a running container");
        }
        settle(&mut world);

        let (pod, stage) = (world.pod.clone(), world.planner.stage);
        if world.planner.removal.is_some() {
            prop_assert_eq!(stage, Stage::Gone);
        } else if stage == Stage::Running {
            prop_assert_eq!(world.status().phase.unwrap(), "Running");
            let sidecars = pod.init_containers().iter().filter(|init| is_sidecar(init));
            let always = pod.containers().iter().filter(|_| pod.restart_policy() == RestartPolicy::Always);
            for container in sidecars.chain(always) {
                let id = world.running_id(&container.name);
                prop_assert!(id.is_some(), "{} is not running", container.name);
                let (labels, status) = world.containers.iter().find(|(_, it)| Some(&it.id) == id.as_ref()).unwrap();
                prop_assert_eq!(Some(&status.image), container.image.as_ref(), "{}", name(labels));
            }
            prop_assert!(pod.containers().iter().any(|container| world.running_id(&container.name).is_some()));
        } else {
            prop_assert_eq!(stage, Stage::Released);
            prop_assert_ne!(pod.restart_policy(), RestartPolicy::Always);
        }
    }
}
