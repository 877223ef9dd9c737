//! Who may read the operator's port. The machine's own address stands for any that is not loopback.

use mesolet_integration::{Machine, NODE_IP, http};

use super::{LISTEN, Operator, start_scheduler};

const GUARDED: [&str; 6] =
    ["/", "/configz", "/api/v1/state", "/api/v1/search/pods", "/api/v1/pods/default/web", "/debug/pprof/profile"];

fn status(address: &str, path: &str) -> u16 {
    http::get(address, path).unwrap().status
}

#[test]
fn by_default_other_users_get_only_health_and_metrics() {
    let machine = &Machine::without_runtime();
    let (mesos, remote) = (machine.start_mesos(&[]), format!("{NODE_IP}:10251"));
    let scheduler = start_scheduler(machine, mesos.master(), &["--listen=0.0.0.0:10251"]);
    scheduler.wait_for_stderr("only health and metrics are served beyond loopback");
    assert_eq!(http::as_user(65534, || [status(&remote, "/healthz"), status(&remote, "/metrics")]), [200; 2]);
    assert_eq!(status(LISTEN, "/configz"), 200);
    assert_eq!(http::as_user(65534, || GUARDED.map(|path| status(LISTEN, path))), [403; 6]);
    assert_eq!(http::request(LISTEN, "POST", "/api/v1/state", &[], b"").unwrap().status, 405);
    let refusal = http::as_user(65534, || http::get(&remote, "/configz")).unwrap();
    assert!(refusal.status == 403 && refusal.text().contains("--listen-password-file"), "{refusal:?}");
}

#[test]
fn a_password_over_tls_opens_the_port() {
    let machine = &Machine::without_runtime();
    let (mesos, operator) = (machine.start_mesos(&[]), Operator { machine, kubeconfig: None });
    let remote = format!("{NODE_IP}:10251");
    std::fs::create_dir(machine.dir().join("pods")).unwrap();
    machine.write("short", "brief\n");
    machine.write("right", "a long enough password\n");
    machine.write("wrong", "a long enough passport\n");
    machine.check("a short password is refused", || {
        let short = ["scheduler", "--master", mesos.master(), "--pods=pods", "--listen-password-file=short"];
        assert!(operator.run(&short).expect_code(1).stderr.contains("at least 12 characters"));
    });
    let identity = rcgen::generate_simple_self_signed([NODE_IP.to_owned()]).unwrap();
    machine.write("cert.pem", identity.cert.pem());
    machine.write("key.pem", identity.signing_key.serialize_pem());
    let flags = [
        "--listen=0.0.0.0:10251",
        "--listen-password-file=right",
        "--listen-cert-file=cert.pem",
        "--listen-key-file=key.pem",
    ];
    let _scheduler = start_scheduler(machine, mesos.master(), &flags);
    machine.check("a request without the password gets only health", || {
        // With no 401, a browser does not send the password.
        assert_eq!([&remote, LISTEN].map(|address| GUARDED.map(|path| status(address, path))), [[403; 6], [401; 6]]);
        assert_eq!(status(&remote, "/healthz"), 200);
    });
    let refusal = |address: &str, more: &[&str]| {
        operator.run(&[&["status", "--scheduler", address], more].concat()).expect_code(1).stderr
    };
    let (ca, right) = ("--scheduler-ca-file=cert.pem", "--password-file=right");
    machine.check("status explains a missing or wrong password, and missing TLS", || {
        assert!(refusal(&format!("https://{remote}"), &[ca]).contains("give --password-file"));
        assert!(refusal(&remote, &[ca, "--password-file=wrong"]).contains("refuses this password"));
        assert!(refusal(&remote, &[right]).contains("--scheduler-ca-file"));
        assert!(refusal(&format!("http://{remote}"), &[right]).contains("unencrypted"));
    });
    machine.check("status works with the password and the authority", || {
        for address in [&remote, LISTEN] {
            operator.wait_for_text(&["status", "--scheduler", address, ca, right], &["https://node1:10251/"]);
        }
    });
}
