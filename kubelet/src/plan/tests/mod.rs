//! The planner against a simulated runtime: scenarios with exact times here, and seeded random ones in `random`.

mod random;
mod restart_rules;
mod world;

use std::sync::Arc;
use std::time::Duration;

use mesolet_podsource::Removal;
use serde_json::{Value, json};

use self::world::{CallOutcome, World};
use super::{Action, Input, ProbeKind};
use crate::Stage;
use crate::pod_error::{PodError, Reason};
use crate::testing::bundle;

fn world_of(spec: &str) -> World {
    World::new(bundle(&format!("metadata: {{name: p}}\nspec: {{{spec}}}")).pod().clone())
}

fn running(spec: &str) -> World {
    let mut world = world_of(spec);
    world.run();
    world
}

impl World {
    fn field(&mut self, pointer: &str) -> Value {
        serde_json::to_value(self.status()).unwrap().pointer(pointer).cloned().unwrap_or_default()
    }

    fn after(&mut self, seconds: u64) {
        self.pass(Duration::from_secs(seconds));
        self.run();
    }

    fn exit_and_run(&mut self, container: &str, code: i32) {
        self.exit(container, code);
        self.run();
    }

    fn seconds_to_timeout(&self) -> i64 {
        self.timeout.map_or(0, |timeout| timeout.duration_since(self.now).as_secs())
    }

    fn remove(&mut self, grace: Option<u64>) {
        self.history.clear();
        self.handle(Input::Removed(Removal { grace: grace.map(Duration::from_secs), reason: String::new() }));
    }
}

const ONE: &str = "containers: [{name: a, image: i}]";

#[test]
fn a_pod_that_has_lost_its_address_is_unready_at_once_and_gets_a_new_sandbox() {
    let mut world = running(ONE);
    let (ip, ready) = (world.field("/podIP"), |world: &mut World| {
        world.status().conditions.unwrap().iter().any(|it| it.type_ == "Ready" && it.status == "True")
    });
    world.handle(Input::AddressLost([192, 0, 2, 1].into()));
    assert!(ready(&mut world));
    world.handle(Input::AddressLost(ip.as_str().unwrap().parse().unwrap()));
    assert!(!ready(&mut world));
    world.run();
    world.after(30);
    assert!(ready(&mut world) && world.field("/containerStatuses/0/restartCount") == 1);
}

#[test]
fn an_early_sandbox_is_reused_and_hidden_until_the_volumes_are_set_up() {
    let mut world = world_of(ONE);
    world.pending.push(Action::RunSandbox { attempt: 0 });
    world.handle(Input::EarlySandboxStarted);
    world.run_until(|action| *action == Action::Prepare);
    let shown = |world: &mut World| (world.field("/podIP").is_string(), world.field("/conditions/0/status"));
    assert_eq!((world.sandboxes.len(), shown(&mut world)), (1, (false, json!("False"))));
    world.run();
    assert_eq!((world.sandboxes.len(), shown(&mut world)), (1, (true, json!("True"))));
    assert_eq!(world.running(), ["a"]);
}

#[test]
fn restarts_back_off_to_five_minutes_and_a_long_run_resets_the_backoff() {
    let mut world = running(ONE);
    for (count, wait) in [0, 10, 20, 40, 80, 160, 300, 300].into_iter().enumerate() {
        world.exit_and_run("a", 1);
        world.prune();
        world.restart_kubelet();
        world.run();
        assert_eq!(world.seconds_to_timeout(), wait);
        if wait == 80 {
            let message = "back-off 1m20s restarting failed container=a pod=p_default(uid)";
            let waiting = json!({"reason": "CrashLoopBackOff", "message": message});
            assert_eq!(world.field("/containerStatuses/0/state/waiting"), waiting);
            assert_eq!(world.field("/containerStatuses/0/lastState/terminated/exitCode"), 1);
            assert_eq!(world.field("/phase"), "Running");
        }
        world.after(wait as u64);
        assert_eq!(world.field("/containerStatuses/0/restartCount"), count + 1);
    }
    world.after(601);
    world.exit_and_run("a", 1);
    assert_eq!(world.running(), ["a"]);
}

#[test]
fn the_restart_policy_and_the_exit_code_decide_the_phase() {
    for (policy, code, phase) in [
        ("Always", 0, "Running"),
        ("OnFailure", 0, "Succeeded"),
        ("OnFailure", 1, "Running"),
        ("Never", 0, "Succeeded"),
        ("Never", 7, "Failed"),
    ] {
        let mut world = running(&format!("restartPolicy: {policy}, {ONE}"));
        world.exit_and_run("a", code);
        assert_eq!(world.field("/phase"), phase, "{policy} {code}");
        assert_eq!(world.planner.stage, if phase == "Running" { Stage::Running } else { Stage::Released });
    }
}

#[test]
fn a_failed_pull_shows_its_error_and_then_backs_off_without_holding_up_the_next_container() {
    let mut world = world_of("containers: [{name: a, image: bad}, {name: b, image: i}]");
    let is_bad_pull = |action: &Action| matches!(action, Action::Pull { container } if container == "a");
    for wait in [10, 20] {
        world.run_until(is_bad_pull);
        world.perform(0, CallOutcome::Fails);
        world.run_until(is_bad_pull);
        assert_eq!(world.field("/containerStatuses/0/state/waiting/reason"), "ErrImagePull");
        assert_eq!(world.running(), ["b"]);
        world.pass(Duration::from_secs(3));
        assert_eq!(world.field("/containerStatuses/0/state/waiting/reason"), "ImagePullBackOff");
        assert_eq!(world.seconds_to_timeout(), wait - 3);
        world.pass(Duration::from_secs(wait as u64 - 3));
    }
    assert_eq!(world.field("/phase"), "Pending");
}

#[test]
fn a_post_start_hook_holds_back_the_status_and_the_next_container() {
    let mut world = world_of(
        "containers: [{name: a, image: i, lifecycle: {postStart: {sleep: {seconds: 5}}}}, {name: b, image: i}]",
    );
    world.run_until(|action| matches!(action, Action::RunHook { .. }));
    assert_eq!(world.running(), ["a"]);
    assert_eq!(world.field("/containerStatuses/0/state/waiting/reason"), "ContainerCreating");
    world.run();
    assert_eq!(world.running(), ["a", "b"]);
}

#[test]
fn sidecars_stop_last_in_reverse_order_within_the_one_grace_period() {
    let sidecar = |name| format!("{{name: {name}, image: i, restartPolicy: Always}}");
    let mut world = running(&format!("initContainers: [{}, {}], {ONE}", sidecar("first"), sidecar("second")));
    world.remove(None);
    world.pass(Duration::from_secs(4));
    world.run();
    assert_eq!(world.history[3..], ["stop a 30s", "stop second 26s", "stop first 26s"]);
    assert_eq!(world.planner.stage, Stage::Gone);
}

#[test]
fn a_hook_that_hangs_uses_up_the_grace_period_and_a_later_removal_can_shorten_it() {
    let mut world = running("containers: [{name: a, image: i, lifecycle: {preStop: {sleep: {seconds: 30}}}}]");
    world.remove(None);
    assert_eq!(world.seconds_to_timeout(), 30);
    world.remove(Some(3));
    world.pass(Duration::from_secs(3));
    assert!(matches!(world.pending[..], [Action::Stop { grace, .. }] if grace.as_secs() == 2));
    world.remove(Some(0));
    assert!(matches!(world.pending.last(), Some(Action::Stop { grace: Duration::ZERO, .. })));
}

#[test]
fn a_dead_sandbox_is_rebuilt_from_the_first_init_container_unless_the_policy_is_never() {
    for (policy, history) in [
        ("OnFailure", &["Killing a", "stop a 30s", "SandboxChanged", "start i"][..]),
        ("Never", &["Killing a", "stop a 30s"]),
    ] {
        let mut world = running(&format!("restartPolicy: {policy}, initContainers: [{{name: i, image: i}}], {ONE}"));
        world.exit_and_run("i", 0);
        world.history.clear();
        world.kill_sandbox();
        world.run();
        assert_eq!(world.history, history);
    }
}

#[test]
fn a_new_image_or_a_failed_probe_restarts_even_a_clean_exit() {
    let mut world =
        running("restartPolicy: OnFailure, containers: [{name: a, image: i, livenessProbe: {tcpSocket: {port: 1}}}]");
    world.handle(Input::Probed { id: world.running_id("a").unwrap(), probe: ProbeKind::Liveness, passed: false });
    world.exit_and_run("a", 0);
    world.set_image("a", "new");
    world.exit_and_run("a", 0);
    assert_eq!(world.field("/containerStatuses/0/restartCount"), 2);
    assert_eq!(world.field("/containerStatuses/0/image"), "new");
}

#[test]
fn the_deadline_counts_from_the_first_start_across_restarts_of_the_kubelet() {
    let mut world = running(&format!("activeDeadlineSeconds: 60, {ONE}"));
    world.after(45);
    world.restart_kubelet();
    world.run();
    assert_eq!((world.seconds_to_timeout(), world.history.len()), (15, 1));
    world.after(15);
    assert_eq!((world.field("/phase"), world.field("/reason")), (json!("Failed"), json!("DeadlineExceeded")));
}

#[test]
fn a_container_that_was_removed_while_it_ran_counts_as_killed() {
    let mut world = running(&format!("restartPolicy: Never, {ONE}"));
    world.containers.clear();
    world.run();
    assert_eq!(world.field("/containerStatuses/0/state/terminated/reason"), "ContainerStatusUnknown");
    assert_eq!(world.field("/phase"), "Failed");
}

#[test]
fn a_pod_removed_before_it_started_fails_at_once() {
    let mut world = world_of(ONE);
    world.perform(0, CallOutcome::Fails);
    world.remove(None);
    world.run();
    assert_eq!(world.field("/containerStatuses/0/state/terminated/exitCode"), 137);
    assert_eq!((world.field("/phase"), world.planner.stage), (json!("Failed"), Stage::Gone));
}

const JOB: &str = "restartPolicy: Never, initContainers: [{name: i, image: i}], \
    containers: [{name: a, image: i}, {name: b, image: i}]";

fn is_start(action: &Action) -> bool {
    matches!(action, Action::Start { .. })
}

impl World {
    fn prune_and_restart(&mut self) {
        self.prune();
        self.restart_kubelet();
        self.run();
    }
}

#[test]
fn pruning_changes_nothing_in_the_status_of_a_running_or_a_finished_pod() {
    let mut world = running(JOB);
    for (container, code) in [("i", 0), ("a", 3), ("b", 0)] {
        world.exit_and_run(container, code);
        let before = world.status();
        world.prune_and_restart();
        assert_eq!(world.status(), before);
    }
    assert_eq!(world.field("/phase"), "Failed");
}

#[test]
fn a_container_that_ran_and_was_pruned_while_the_kubelet_was_down_counts_as_killed() {
    let mut world = world_of(&format!("restartPolicy: Never, {ONE}"));
    world.run_until(is_start);
    world.restart_kubelet();
    world.finish_late_starts();
    world.exit("a", 0);
    world.prune_and_restart();
    assert_eq!(world.field("/containerStatuses/0/state/terminated/reason"), "ContainerStatusUnknown");
    assert_eq!((world.field("/phase"), world.history), (json!("Failed"), vec!["start a".to_owned()]));
}

#[test]
fn a_container_that_is_pruned_before_its_start_is_created_again() {
    let mut world = world_of(&format!("restartPolicy: Never, {ONE}"));
    world.run_until(is_start);
    world.prune();
    world.run();
    world.after(1);
    assert_eq!(world.running(), ["a"]);
    assert_eq!(world.field("/containerStatuses/0/restartCount"), 0);
}

#[test]
fn an_init_container_whose_start_got_no_answer_shows_its_real_exit() {
    let mut world = world_of(JOB);
    world.run_until(is_start);
    world.perform(0, CallOutcome::TimesOut);
    world.run();
    world.exit_and_run("i", 0);
    assert_eq!(world.field("/initContainerStatuses/0/state/terminated/reason"), "Completed");
}

#[test]
fn an_evicted_pod_stays_evicted_after_a_restart_of_the_kubelet() {
    let mut world = running(ONE);
    let why = PodError::new(Reason::Evicted, "no disk");
    world.planner.fail(why, true, Duration::from_secs(1), world.now);
    world.after(0);
    let before = world.status();
    world.prune_and_restart();
    assert_eq!((world.status(), world.field("/reason")), (before, json!("Evicted")));
}

#[test]
fn an_ephemeral_container_that_was_pruned_does_not_run_again() {
    let mut world = running(ONE);
    let spec = Arc::make_mut(&mut world.pod).spec.as_mut().unwrap();
    spec.ephemeral_containers = serde_json::from_value(json!([{"name": "debug", "image": "i"}])).unwrap();
    world.handle(Input::Updated(world.pod.clone()));
    world.run();
    world.exit_and_run("debug", 5);
    world.prune_and_restart();
    assert_eq!(world.field("/ephemeralContainerStatuses/0/state/terminated/exitCode"), 5);
    assert_eq!(world.running(), ["a"]);
}

#[test]
fn with_no_checkpoint_the_api_servers_status_or_else_the_logs_tell_what_has_run() {
    for (from_api_server, code) in [(true, 3), (false, 137)] {
        let mut world = running(JOB);
        world.exit_and_run("i", 0);
        world.exit_and_run("a", 3);
        let status = world.status();
        Arc::make_mut(&mut world.pod).status = Some(status);
        (world.from_api_server, world.checkpoint) = (from_api_server, None);
        world.prune_and_restart();
        assert_eq!(world.field("/initContainerStatuses/0/state/terminated/reason"), "Completed");
        assert_eq!(world.field("/containerStatuses/0/state/terminated/exitCode"), code);
        assert_eq!(world.running(), ["b"]);
    }
}
