//! A scheduler that is restarted with another `--role`.

use mesolet_integration::*;
use serde_json::json;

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

    machine.step("if the earlier role is not on record, a pod that needs the volume names that role");
    fixture.plane.kubectl(&["delete", "--namespace=kube-system", "configmap/mesolet"]);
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
