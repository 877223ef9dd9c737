//! Where the framework's secret or token is sent. The machine's own address stands for any that is not loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc;

use mesolet_integration::{Machine, NODE_IP, http, pod};
use serde_json::json;

const FRAMEWORK: [&str; 2] = ["--principal=me", "--secret-file=secret"];

/// Gives every request this status line and headers, and reports its `Authorization`.
fn start_server(address: &str, answer: String) -> mpsc::Receiver<Option<String>> {
    let (listener, (report, seen)) = (TcpListener::bind(address).unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let mut reader = BufReader::new(&client);
            let head = Vec::from_iter((&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
            _ = report.send(head.iter().find_map(|line| line.strip_prefix("authorization: ")).map(str::to_owned));
            _ = write!(&client, "HTTP/1.1 {answer}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
            // Closing with the body unread would reset the connection.
            _ = std::io::copy(&mut reader, &mut std::io::sink());
        }
    });
    seen
}

#[test]
fn the_secret_is_sent_unencrypted_only_with_the_flag_even_after_a_redirect() {
    let machine = Machine::without_runtime();
    machine.write("secret", "s");
    let remote = format!("{NODE_IP}:5050");
    let seen = start_server(&remote, "401 Unauthorized".to_owned());
    let _follower = start_server("127.0.0.1:5060", format!("307 Temporary Redirect\r\nLocation: //{remote}"));
    let run = |master: &str, more: &[&str]| {
        let flags = [&["--master", master, "--executor-path=/absent"], &FRAMEWORK[..], more].concat();
        machine.run_with(&pod("web", json!({"containers": [{}]})).to_string(), &flags).expect_code(125).stderr
    };
    for master in [remote.as_str(), "127.0.0.1:5060"] {
        let stderr = run(master, &[]);
        assert_eq!(seen.try_recv().ok(), None);
        assert!(stderr.contains("unencrypted") && stderr.contains("--allow-plaintext-credentials"), "{stderr}");
    }
    run("127.0.0.1:5060", &["--allow-plaintext-credentials"]);
    assert_eq!(seen.try_recv().unwrap().as_deref(), Some("Basic bWU6cw=="));
}

#[test]
fn a_token_is_sent_under_the_same_rules_as_a_secret() {
    let machine = Machine::without_runtime();
    machine.write("token", "for-masters\r\n");
    machine.write("agent-token", "for-agents");
    let remote = format!("{NODE_IP}:5050");
    let master = start_server(&remote, "401 Unauthorized".to_owned());
    let agent = start_server("127.0.0.1:5051", "401 Unauthorized".to_owned());
    let run = |more: &[&str]| {
        let flags = [&["--master", &remote, "--executor-path=/absent", "--log-level=trace"], more].concat();
        machine.run_with(&pod("web", json!({"containers": [{}]})).to_string(), &flags).expect_code(125).stderr
    };
    let doctor = |flags: &[&str]| machine.output(machine.mesolet(&["doctor", "--token-file=token"]).args(flags));

    machine.check("it crosses a network unencrypted only with the flag, and is not logged", || {
        assert!(run(&["--token-file=token"]).contains("--allow-plaintext-credentials"));
        assert_eq!(master.try_recv().ok(), None);
        let stderr = run(&["--token-file=token", "--principal=me", "--allow-plaintext-credentials"]);
        assert_eq!(master.try_recv().unwrap().as_deref(), Some("Bearer for-masters"));
        assert!(stderr.contains("401") && !stderr.contains("for-masters"), "{stderr}");
    });
    machine.check("an agent gets only the agent token", || {
        doctor(&["--node"]);
        assert_eq!(Vec::from_iter(agent.try_iter()), [None]);
        doctor(&["--node", "--agent-token-file=agent-token"]);
        assert_eq!(agent.try_recv().unwrap().as_deref(), Some("Bearer for-agents"));
    });
    machine.check("a master that only a scheduler's port names gets no token", || {
        assert!(doctor(&["--scheduler=127.0.0.1:10251"]).expect_code(1).stderr.contains("give --master too"));
    });
    machine.check("a missing file, and a principal with no proof, are named", || {
        assert!(run(&["--token-file=absent"]).contains("cannot read --token-file absent"));
        assert!(run(&["--principal=me"]).contains("--principal needs --secret-file or --token-file"));
    });
}

#[test]
fn doctor_sends_each_secret_only_where_it_belongs() {
    let machine = Machine::without_runtime();
    machine.write("secret", "s");
    let seen = start_server("127.0.0.1:5051", "401 Unauthorized".to_owned());
    let doctor = |flags: &[&str]| machine.output(machine.mesolet(&["doctor"]).args(FRAMEWORK).args(flags));

    machine.check("an agent gets the agent secret, and never the framework's", || {
        let report = doctor(&["--node"]).stdout;
        assert_eq!(Vec::from_iter(seen.try_iter()), [None]);
        assert!(report.contains("--agent-secret-file"), "{report}");
        doctor(&["--node", "--agent-principal=reader", "--agent-secret-file=secret"]);
        assert_eq!(seen.try_recv().unwrap().as_deref(), Some("Basic cmVhZGVyOnM="));
    });

    machine.check("a remote agent gets no secret unencrypted", || {
        let remote = format!("{NODE_IP}:5052");
        let seen = start_server(&remote, "401 Unauthorized".to_owned());
        let flags = ["--node", "--agent", &remote, "--agent-principal=reader", "--agent-secret-file=secret"];
        let report = doctor(&flags).stdout;
        assert_eq!(seen.try_recv().ok(), None);
        assert!(report.contains("unencrypted"), "{report}");
    });

    machine.check("a master that only a scheduler's port names gets no secret", || {
        assert!(doctor(&["--scheduler=127.0.0.1:10251"]).expect_code(1).stderr.contains("give --master too"));
    });
}

#[test]
fn teardown_sends_no_secret_to_a_master_that_only_a_schedulers_port_names() {
    let machine = Machine::without_runtime();
    let mesos = machine.start_open_mesos(&[]);
    machine.write("secret", "s");
    std::fs::create_dir(machine.dir().join("pods")).unwrap();
    let flags = ["scheduler", "--pods=pods", "--state-dir=state", "--master", mesos.master()];
    let scheduler = machine.spawn(&mut machine.mesolet(&flags));
    scheduler.wait_until("readiness", || http::get("127.0.0.1:10251", "/readyz").is_ok_and(|it| it.status == 200));
    let mut teardown = machine.mesolet(&["teardown", "--yes", "--scheduler=127.0.0.1:10251"]);
    let stderr = machine.output(teardown.args(FRAMEWORK)).expect_code(1).stderr;
    assert!(stderr.contains("give --master too"), "{stderr}");
}
