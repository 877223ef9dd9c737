//! A container's own `restartPolicy` and `restartPolicyRules`.

use serde_json::json;

use super::running;
use crate::plan::{Action, Input, ProbeKind};

fn on_42(action: &str) -> String {
    format!(
        "restartPolicy: Never, restartPolicyRules: [{{action: {action}, exitCodes: {{operator: In, values: [42]}}}}]"
    )
}

#[test]
fn a_rule_comes_before_the_containers_policy_and_that_before_the_pods() {
    let rule = on_42("Restart");
    for (pod, own, code, phase) in [
        ("Always", "restartPolicy: Never", 1, "Failed"),
        ("Always", "restartPolicy: OnFailure", 0, "Succeeded"),
        ("Never", "restartPolicy: OnFailure", 1, "Running"),
        ("Never", "restartPolicy: Always", 0, "Running"),
        ("Never", &rule, 42, "Running"),
        ("Always", &rule, 41, "Failed"),
    ] {
        let mut world = running(&format!("restartPolicy: {pod}, containers: [{{name: a, image: i, {own}}}]"));
        world.exit_and_run("a", code);
        assert_eq!(world.field("/phase"), phase, "{pod} {own} {code}");
        assert_eq!(world.running().len(), usize::from(phase == "Running"));
    }
}

#[test]
fn an_init_container_is_retried_only_as_its_own_rules_say() {
    let init = format!("initContainers: [{{name: i, image: i, {}}}]", on_42("Restart"));
    let mut world = running(&format!("restartPolicy: Always, {init}, containers: [{{name: a, image: i}}]"));
    world.exit_and_run("i", 42);
    assert_eq!(world.running(), ["i"]);
    world.exit_and_run("i", 1);
    assert_eq!(world.field("/phase"), "Failed");
}

#[test]
fn a_failed_probe_or_a_dead_sandbox_restarts_only_the_containers_whose_policy_allows_it() {
    let once = "{name: a, image: i, restartPolicy: Never, livenessProbe: {tcpSocket: {port: 1}}}";
    let others = "{name: b, image: i}, {name: c, image: i, restartPolicy: Always}";
    let mut world = running(&format!("restartPolicy: Always, containers: [{once}, {others}]"));
    world.handle(Input::Probed { id: world.running_id("a").unwrap(), probe: ProbeKind::Liveness, passed: false });
    world.run();
    assert_eq!(world.running(), ["b", "c"]);

    let mut world = running(&format!("restartPolicy: Never, containers: [{others}]"));
    world.kill_sandbox();
    world.run();
    assert_eq!(world.running(), ["c"]);
}

#[test]
fn restarting_all_containers_runs_the_pod_again_in_its_sandbox_also_across_restarts_of_the_kubelet() {
    let init = "initContainers: [{name: i, image: i}, {name: s, image: i, restartPolicy: Always}]";
    let hook = "lifecycle: {preStop: {sleep: {seconds: 9}}}";
    let containers = format!(
        "containers: [{{name: a, image: i, {}}}, {{name: b, image: i, {hook}}}, {{name: done, image: i}}]",
        on_42("RestartAllContainers")
    );
    let mut world = running(&format!("restartPolicy: Never, {init}, {containers}"));
    world.exit_and_run("i", 0);
    world.exit_and_run("done", 0);
    let ip = world.field("/podIP");
    world.history.clear();
    world.exit("a", 42);
    world.run_until(|action| matches!(action, Action::Stop { .. }));
    assert_eq!(world.field("/conditions/5/status"), "True");
    world.restart_kubelet();
    world.run();
    assert!(world.history.iter().any(|it| it == "stop b 0s"), "{:?}", world.history);
    world.prune_and_restart();
    assert_eq!((world.running().len(), world.field("/conditions/5/status")), (1, json!("False")));
    assert_eq!(world.field("/containerStatuses/2/state/waiting/reason"), "RestartingAllContainers");
    world.exit_and_run("i", 0);
    assert_eq!(world.running(), ["s", "a", "b", "done"]);
    assert_eq!((world.field("/podIP"), world.field("/containerStatuses/2/restartCount")), (ip, json!(1)));
}
