//! The hash check on the executor's binary, when another server answers at the address that agents fetch it from.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mesolet_integration::{Machine, Runtime, http, pod, wait_for};
use serde_json::json;

const REAL: &str = "127.0.0.1:10252";
const RELAY: &str = "127.0.0.1:10253";

/// Serves `other`, or while the flag is set, what the scheduler serves.
fn start_relay(other: String) -> Arc<AtomicBool> {
    let (listener, forwarding) = (TcpListener::bind(RELAY).unwrap(), Arc::new(AtomicBool::new(false)));
    let should_forward = forwarding.clone();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head = BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let head = Vec::from_iter(head);
            let Some(path) = head.first().and_then(|line| line.split(' ').nth(1)) else { continue };
            let body = if should_forward.load(Ordering::SeqCst) {
                http::get(REAL, path).unwrap().body
            } else {
                other.clone().into()
            };
            _ = write!(client, "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n", body.len());
            _ = client.write_all(&body);
        }
    });
    forwarding
}

#[test]
fn a_fetched_binary_with_the_wrong_hash_is_never_run() {
    let machine = Machine::start(Runtime::Cri);
    let mesos = machine.start_open_mesos(&[]);
    let marker = machine.dir().join("it-ran");
    let forwarding = start_relay(format!("#!/bin/sh\ntouch {}\n", marker.display()));
    let flags = ["--master", mesos.master(), "--fetch-listen", REAL, "--fetch-advertise", RELAY];
    let manifest = pod("web", json!({"containers": [{}]})).to_string();

    machine.step("run refuses the wrong binary");
    let stderr = machine.run_with(&manifest, &flags).expect_code(125).stderr;
    assert!(!marker.exists());
    assert!(stderr.contains("does not have the SHA-256 that the scheduler gave"), "{stderr}");

    machine.step("the next run fetches the right binary");
    // `run` left nothing in the agent's cache.
    forwarding.store(true, Ordering::SeqCst);
    let job = pod("job", json!({"restartPolicy": "Never", "containers": [{"sh": "true"}]}));
    machine.run_with(&job.to_string(), &flags).success();
    forwarding.store(false, Ordering::SeqCst);

    machine.step("doctor's probe refuses the wrong binary");
    let report = machine.output(machine.mesolet(&["doctor", "--probe"]).args(flags)).expect_code(1).stdout;
    assert!(!marker.exists());
    assert!(report.contains("SHA-256"), "{report}");

    machine.step("the scheduler refuses the wrong binary, and why names the cause");
    machine.write("pods/web.yaml", manifest);
    let scheduler = machine.spawn(machine.mesolet(&["scheduler", "--pods=pods", "--state-dir=state"]).args(flags));
    scheduler.wait_for_stderr("the executor did not start: what the agent fetched does not have the SHA-256");
    wait_for("`why` to name the cause", || {
        let output = machine.mesolet(&["why", "web"]).output().unwrap();
        String::from_utf8_lossy(&output.stdout).contains("[executor-hash]")
    });

    machine.step("the scheduler gets past the agent's cached copy");
    // The first download is still in the agent's cache, under the same URL.
    forwarding.store(true, Ordering::SeqCst);
    machine.wait_for_container("web", "main");
    assert!(!marker.exists());
}
