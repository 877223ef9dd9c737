//! Who may read the operator's port. The machine's own address stands for any that is not loopback.

use mesolet_integration::{Machine, NODE_IP, http};

use super::{LISTEN, Operator, start_scheduler};

const GUARDED: [&str; 6] =
    ["/", "/configz", "/api/v1/state", "/api/v1/search/pods", "/api/v1/pods/default/web", "/debug/pprof/profile"];

#[test]
fn beyond_loopback_all_but_health_and_metrics_needs_the_password() {
    let machine = &Machine::without_runtime();
    let (mesos, operator) = (machine.start_mesos(&[]), Operator { machine, kubeconfig: None });
    let remote = format!("{NODE_IP}:10251");
    let status = |address: &str, path| http::get(address, path).unwrap().status;

    let scheduler = start_scheduler(machine, mesos.master(), &["--listen=0.0.0.0:10251"]);
    scheduler.wait_for_stderr("only health and metrics are served beyond loopback");
    assert_eq!(GUARDED.map(|path| status(&remote, path)), [403; 6]);
    assert_eq!([status(&remote, "/healthz"), status(&remote, "/metrics"), status(LISTEN, "/configz")], [200; 3]);
    assert_eq!(http::request(LISTEN, "POST", "/api/v1/state", &[], b"").unwrap().status, 405);
    assert!(operator.run(&["status", "--scheduler", &remote]).expect_code(1).stderr.contains("--listen-password-file"));
    drop(scheduler);

    machine.write("short", "brief\n");
    machine.write("right", "a long enough password\n");
    machine.write("wrong", "a long enough passport\n");
    let short = ["scheduler", "--master", mesos.master(), "--pods=pods", "--listen-password-file=short"];
    assert!(operator.run(&short).expect_code(1).stderr.contains("at least 12 characters"));
    let _scheduler =
        start_scheduler(machine, mesos.master(), &["--listen=0.0.0.0:10251", "--listen-password-file=right"]);
    assert_eq!([&remote, LISTEN].map(|address| GUARDED.map(|path| status(address, path))), [[401; 6]; 2]);
    let ask = |more: &[&str]| operator.run(&[&["status", "--scheduler", &remote], more].concat());
    assert!(ask(&[]).expect_code(1).stderr.contains("give --password-file"));
    assert!(ask(&["--password-file=wrong"]).expect_code(1).stderr.contains("refuses this password"));
    operator.wait_for_text(&["status", "--scheduler", &remote, "--password-file=right"], &["http://node1:10251/"]);
}
