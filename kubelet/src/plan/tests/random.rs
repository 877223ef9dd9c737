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
enum Disturbance {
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

fn disturbance() -> impl Strategy<Value = Disturbance> {
    let outcome =
        prop_oneof![6 => Just(CallOutcome::Succeeds), 1 => Just(CallOutcome::Fails), 1 => Just(CallOutcome::TimesOut)];
    let probe = prop_oneof![Just(ProbeKind::Startup), Just(ProbeKind::Liveness), Just(ProbeKind::Readiness)];
    prop_oneof![
        120 => (any::<Index>(), outcome).prop_map(|(index, outcome)| Disturbance::Perform(index, outcome)),
        120 => any::<Index>().prop_map(Disturbance::DeliverResult),
        15 => Just(Disturbance::Progress),
        30 => Just(Disturbance::DeliverExits),
        30 => (any::<Index>(), prop_oneof![3 => Just(0), 1 => Just(1)]).prop_map(|(i, code)| Disturbance::Exit(i, code)),
        15 => (any::<Index>(), probe, any::<bool>()).prop_map(|(i, kind, passed)| Disturbance::Probe(i, kind, passed)),
        6 => (any::<Index>(), 0..3_u8).prop_map(|(index, tag)| Disturbance::NewImage(index, tag)),
        3 => Just(Disturbance::SandboxDies),
        10 => Just(Disturbance::KubeletRestarts),
        15 => Just(Disturbance::LateStarts),
        10 => Just(Disturbance::Prune),
        6 => Just(Disturbance::RelistNeeded),
        40 => (0..20_u64).prop_map(Disturbance::Pass),
        1 => (0..5_u64).prop_map(Disturbance::Remove),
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

fn apply(world: &mut World, disturbance: Disturbance) {
    let names: Vec<_> = world.pod.all_containers().map(|container| container.name.clone()).collect();
    match disturbance {
        Disturbance::Perform(index, outcome) if !world.pending.is_empty() => {
            world.perform(index.index(world.pending.len()), outcome)
        }
        Disturbance::DeliverResult(index) if !world.results.is_empty() => {
            let answer = world.results.remove(index.index(world.results.len()));
            world.handle(answer);
        }
        Disturbance::Perform(..) | Disturbance::DeliverResult(_) => {}
        Disturbance::Progress => world.run(),
        Disturbance::DeliverExits => world.deliver_exits(),
        Disturbance::Exit(index, code) => world.exit(index.get::<String>(&names), code),
        Disturbance::Probe(index, probe, passed) => {
            let spec = world.pod.all_containers().nth(index.index(names.len())).unwrap();
            if let Some(id) = world.running_id(&spec.name).filter(|_| spec.startup_probe.is_some()) {
                world.handle(Input::Probed { id, probe, passed });
            }
        }
        Disturbance::NewImage(index, tag) => world.set_image(index.get::<String>(&names), &format!("i:{tag}")),
        Disturbance::SandboxDies => world.kill_sandbox(),
        Disturbance::KubeletRestarts if world.planner.removal().is_none() => world.restart_kubelet(),
        Disturbance::KubeletRestarts => {}
        Disturbance::LateStarts => world.finish_late_starts(),
        Disturbance::Prune => world.prune(),
        Disturbance::RelistNeeded => world.handle(Input::RelistNeeded),
        Disturbance::Pass(seconds) => world.pass(Duration::from_secs(seconds)),
        Disturbance::Remove(grace) => {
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
    fn any_pod_keeps_the_rules_and_settles(spec in spec(), disturbances in prop::collection::vec(disturbance(), 0..250)) {
        let mut world = world_of(&spec);
        let (mut over, mut counts, mut final_phase) = (BTreeSet::new(), BTreeMap::new(), None);
        for disturbance in disturbances {
            apply(&mut world, disturbance);
            if !world.planner.has_status() {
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
            prop_assert_eq!(is_final, world.planner.stage() >= Stage::Stopped);
            prop_assert!(!is_final || world.running().is_empty(), "a final phase with a running container");
        }
        settle(&mut world);

        let (pod, stage) = (world.pod.clone(), world.planner.stage());
        if world.planner.removal().is_some() {
            prop_assert_eq!(stage, Stage::Gone);
        } else if stage == Stage::Running {
            prop_assert_eq!(world.status().phase.unwrap(), "Running");
            let sidecars = pod.init_containers().iter().filter(|init| is_sidecar(init));
            let always = pod.containers().iter().filter(|_| pod.restart_policy() == RestartPolicy::Always);
            for container in sidecars.chain(always) {
                let id = world.running_id(&container.name);
                prop_assert!(id.is_some(), "{} is not running", container.name);
                let (labels, status) = world.containers.iter().find(|(_, status)| Some(&status.id) == id.as_ref()).unwrap();
                prop_assert_eq!(Some(&status.image), container.image.as_ref(), "{}", name(labels));
            }
            prop_assert!(pod.containers().iter().any(|container| world.running_id(&container.name).is_some()));
        } else {
            prop_assert_eq!(stage, Stage::Reclaimed);
            prop_assert_ne!(pod.restart_policy(), RestartPolicy::Always);
        }
    }
}
