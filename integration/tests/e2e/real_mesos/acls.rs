//! mesolet under `deploy/mesos-acls.json`, whole and with each ACL taken out in turn.

use std::process::Command;

use mesolet_integration::*;
use serde_json::{Value, json};

use crate::mesos_settings::fixture::{Fixture, NODE};

const CLAIM_MIB: f64 = 8.0;

/// The steps of a cluster's life, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Subscribe,
    RunPod,
    CreateVolume,
    DeleteVolume,
    TakeOver,
    Maintenance,
    Teardown,
}

/// Each ACL, whether the scheduler or `teardown` must name it, and the steps that cannot work without it.
macro_rules! without {
    ($($acl:ident: $named:literal, [$($step:ident),*];)*) => {
        $(#[test]
        #[ignore = "make test-real-mesos-acls"]
        fn $acl() {
            live_without(stringify!($acl), $named, &[$(Step::$step),*]);
        })*

        const TESTED: &[&str] = &[$(stringify!($acl)),*];
    };
}

without! {
    register_frameworks: true, [Subscribe];
    run_tasks: true, [RunPod];
    teardown_frameworks: true, [Teardown];
    view_frameworks: true, [TakeOver, Teardown];
    view_executors: true, [TakeOver, Teardown];
    view_tasks: true, [Teardown];
    view_roles: true, [CreateVolume, Teardown];
    get_maintenance_schedules: true, [Maintenance];
    reserve_resources: true, [CreateVolume];
    create_volumes: true, [CreateVolume];
    destroy_volumes: true, [DeleteVolume, Teardown];
    unreserve_resources: true, [DeleteVolume, Teardown];
    view_flags: false, [];
    access_sandboxes: false, [];
}

#[test]
fn every_shipped_acl_is_taken_out_by_some_test() {
    let (mut shipped, mut tested) = (Acls::shipped().names(), [TESTED, &["register_agents"]].concat());
    shipped.sort();
    tested.sort_unstable();
    assert_eq!(shipped, tested);
}

#[test]
#[ignore = "make test-real-mesos-acls"]
fn register_agents() {
    let machine = Machine::without_runtime();
    let real = machine.real_mesos_with(Profile::Hardened);
    real.set_acls(&Acls::shipped().without("register_agents").with_tester());
    let master = super::start(&machine, "master", "127.0.0.1:5050", &[]);
    let _agent = super::start(&machine, "agent", "127.0.0.1:5051", &[]);
    master.wait_for_stderr("Not authorized to register agent");
    machine.write("pods/web.yaml", pod("web", json!({"containers": [{}]})).to_string());
    let flags = ["scheduler", "--master", real.url(), "--pods=pods", "--state-dir=state", "--executor-path=/unused"];
    machine.spawn(machine.mesolet(&flags)).wait_until("advice that names the ACL", || {
        machine.output(machine.mesolet(&["why", "web"])).stdout.contains("register_agents")
    });
}

/// The file is the shipped one byte for byte, so the test too has only mesolet's rights, and schedules no maintenance.
#[test]
#[ignore = "make test-real-mesos-acls"]
fn the_shipped_file_is_enough() {
    let machine = Machine::start(Runtime::Cri);
    let real = machine.real_mesos_with(Profile::Hardened);
    real.set_acls(&Acls::shipped());
    real.observe_as(PRINCIPAL);
    let life = Life { fixture: Fixture::start(&machine, &[], &[]), acl: None, failing: &[] };
    let log = life.live();
    assert!(!log.contains("--acls"), "{log}");
}

fn live_without(acl: &str, is_named: bool, failing: &[Step]) {
    let machine = Machine::start(Runtime::Cri);
    machine.real_mesos_with(Profile::Hardened).set_acls(&Acls::shipped().without(acl).with_tester());
    let log = Life { fixture: Fixture::start(&machine, &[], &[]), acl: Some(acl), failing }.live();
    let named = Vec::from_iter(Acls::shipped().names().into_iter().filter(|name| log.contains(&advice(name))));
    assert_eq!(named, Vec::from_iter(is_named.then_some(acl)), "{log}");
}

fn advice(acl: &str) -> String {
    format!("allow {acl} for mesolet's principal in --acls")
}

struct Life<'a> {
    fixture: Fixture<'a>,
    /// The one that is missing.
    acl: Option<&'a str>,
    failing: &'a [Step],
}

impl Life<'_> {
    /// Waits for a step to work or, if it cannot, for the scheduler to name the ACL. Returns whether it worked.
    #[track_caller]
    fn step(&self, step: Step, scheduler: &Process, has_worked: impl Fn() -> bool) -> bool {
        self.fixture.machine.step(&format!("{step:?}"));
        if self.failing.contains(&step) {
            scheduler.wait_for_stderr(&advice(self.acl.unwrap()));
            assert!(!has_worked(), "{step:?} works after all");
            return false;
        }
        scheduler.wait_until(&format!("{step:?} to work"), has_worked);
        true
    }

    /// Returns all that the schedulers and `teardown` have said.
    fn live(&self) -> String {
        let fixture @ Fixture { machine, plane, .. } = &self.fixture;
        if self.failing == [Step::Subscribe] {
            return machine.output(fixture.scheduler_command(&[])).expect_code(1).stderr;
        }
        let first = fixture.start_scheduler(&[]);
        fixture.create_pod("steady", json!({"containers": [{}]}));
        if !self.step(Step::RunPod, &first, || fixture.is_running("steady")) {
            assert!(fixture.wait_for_node(NODE, "False", "ExecutorFailed").contains("run_tasks"));
            return first.stderr();
        }
        let steady = fixture.wait_until_running("steady");
        self.use_volume(&first);

        let mut log = first.stderr();
        drop(first);
        let second = fixture.start_scheduler(&[]);
        fixture.create_pod("later", json!({"containers": [{}]}));
        self.step(Step::TakeOver, &second, || fixture.is_running("later"));
        assert_eq!((fixture.wait_until_running("steady"), fixture.executors().len()), (steady, 1));
        if self.acl.is_some() {
            self.maintain(&second);
        }

        machine.step("Teardown");
        let mut teardown = machine.mesolet(&["teardown", "--yes", "--master", fixture.mesos.master(), "--kubeconfig"]);
        let output = machine.output(teardown.arg(plane.kubeconfig()));
        if self.failing.contains(&Step::Teardown) {
            assert!(output.code == 1 && output.stderr.contains(&advice(self.acl.unwrap())), "{output}");
            assert!(plane.get(NODE).is_object());
            self.tear_down_a_removed_framework(&mut teardown);
        } else {
            assert_eq!((output.code, plane.get(NODE), fixture.reserved_disk()), (0, Value::Null, 0.0), "{output}");
        }
        log.extend([second.stderr(), output.stderr]);
        log
    }

    /// Its reservations may be hidden too.
    fn tear_down_a_removed_framework(&self, teardown: &mut Command) {
        let Fixture { machine, mesos, plane, .. } = &self.fixture;
        let Some(acl) = self.acl.filter(|acl| ["view_frameworks", "view_roles"].contains(acl)) else { return };
        let id = mesos.query("GET_FRAMEWORKS")["frameworks"][0]["framework_info"]["id"].take();
        mesos.call(&json!({"type": "TEARDOWN", "teardown": {"framework_id": id}}));
        let refusal = machine.output(teardown).expect_code(1).stderr;
        assert!(refusal.contains(&advice(acl)) && plane.get(NODE).is_object(), "{refusal}");
    }

    fn use_volume(&self, scheduler: &Process) {
        let fixture @ Fixture { plane, .. } = &self.fixture;
        fixture.create_pod_with_claim("db", "exec sleep 3600");
        let created = self.step(Step::CreateVolume, scheduler, || fixture.is_running("db"));
        if !created {
            wait_for("the claim's event", || {
                let names_acl = |event: &Value| event["message"].as_str().unwrap().contains(self.acl.unwrap());
                plane.list("events").iter().any(|event| event["involvedObject"]["name"] == "db" && names_acl(event))
            });
        }
        assert!(fixture.reserved_disk() <= CLAIM_MIB, "{}", fixture.agent());
        plane.kubectl(&["delete", "pod/db", "pvc/db"]);
        let is_freed = || fixture.reserved_disk() == 0.0 && plane.list("pv").is_empty();
        if !self.step(Step::DeleteVolume, scheduler, is_freed) {
            assert_eq!((plane.list("pv").len(), fixture.reserved_disk()), (1, CLAIM_MIB));
        }
    }

    /// The window is a century away, so the scheduler may accept the inverse offer, and must evict nothing.
    fn maintain(&self, scheduler: &Process) {
        let fixture = &self.fixture;
        fixture.schedule_maintenance(Some(5_000_000_000));
        let answer = || {
            let status = fixture.mesos.query("GET_MAINTENANCE_STATUS");
            status["status"]["draining_machines"][0]["statuses"][0]["status"].clone()
        };
        if !self.step(Step::Maintenance, scheduler, || answer() == "ACCEPT") {
            wait_for("the inverse offer to be declined", || answer() == "DECLINE");
        }
        assert!(fixture.plane.get("pod/steady")["metadata"]["deletionTimestamp"].is_null());
    }
}
