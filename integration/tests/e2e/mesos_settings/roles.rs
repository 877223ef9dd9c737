//! A scheduler that is restarted with another `--role`.

use mesolet_integration::*;
use serde_json::{Value, json};

use super::fixture::{Fixture, ROLE};

#[test]
fn a_change_of_role_is_refused_while_it_would_strand_a_volume() {
    let machine = Machine::start(Runtime::Cri);
    let fixture = Fixture::start(&machine, &[], &[]);
    let scheduler = fixture.start_scheduler(&[]);
    fixture.create_pod_with_claim("db", "exec sleep 3600");
    let container = fixture.wait_until_running("db");
    let volume = fixture.plane.get("pvc/db")["spec"]["volumeName"].take();
    drop(scheduler);

    let refusal = machine.output(fixture.scheduler_command(&["--role=*"])).expect_code(1).stderr;
    assert!(refusal.contains(volume.as_str().unwrap()) && refusal.contains(&format!("--role {ROLE}")), "{refusal}");
    assert_eq!(fixture.wait_until_running("db"), container);

    let store_role = |role: Value| {
        let stored = fixture.plane.get("-n kube-system configmap/mesolet")["data"]["journal.json"].take();
        let mut journal: Value = serde_json::from_str(stored.as_str().unwrap()).unwrap();
        journal["role"] = role;
        let patch = json!({"data": {"journal.json": journal.to_string()}}).to_string();
        fixture.plane.kubectl(&["patch", "--namespace=kube-system", "configmap/mesolet", "--patch", &patch]);
    };
    machine.check("the master says what the role was if the journal does not", || {
        store_role(Value::Null);
        let refusal = machine.output(fixture.scheduler_command(&["--role=*"])).expect_code(1).stderr;
        assert!(refusal.contains(&format!("--role {ROLE}")), "{refusal}");
    });

    machine.step("if an earlier release has changed the role, a pod that needs the volume names the right one");
    store_role(json!("*"));
    let scheduler = fixture.start_scheduler(&["--role=*"]);
    fixture.plane.kubectl(&["delete", "pod/db"]);
    fixture.create_pod_with_claim("db", "exec sleep 3600");
    scheduler.wait_for_stderr(&format!("for the role {ROLE}"));
    let mut why = machine.mesolet(&["why", "db", "--kubeconfig"]);
    let advice = machine.output(why.arg(fixture.plane.kubeconfig())).stdout;
    assert!(advice.contains(&format!("--role {ROLE}")), "{advice}");
    drop(scheduler);

    machine.step("the way back is open, and with no volume so is a change");
    let scheduler = fixture.start_scheduler(&[]);
    fixture.wait_until_running("db");
    fixture.plane.kubectl(&["delete", "pod/db", "pvc/db"]);
    fixture.plane.wait_until_gone(&format!("pv/{}", volume.as_str().unwrap()));
    drop(scheduler);
    let _scheduler = fixture.start_scheduler(&["--role=*"]);
    fixture.create_pod("web", json!({"containers": [{}]}));
    fixture.wait_until_running("web");
}
