//! The local Mesos inside another program.

use std::net::TcpStream;

use mesolet_local::{Error, LocalMesos};
use mesolet_proto::resources::Resources;

use crate::harness::{TestFramework, is_running, pid_of, until};

#[tokio::test]
async fn the_declared_resources_are_offered() {
    let dir = tempfile::tempdir().unwrap();
    let mesos = LocalMesos::start(dir.path(), Some("cpus:1.5;mem:700;disk:0")).await.unwrap();
    let offer = TestFramework::new(mesos.master()).offer().await;
    assert_eq!(Resources::from(&offer.resources[..]), "cpus:1.5;mem:700;ports:[31000-32000]".parse().unwrap());
}

#[tokio::test]
async fn shutdown_leaves_no_process_or_socket() {
    let dir = tempfile::tempdir().unwrap();
    let mesos = LocalMesos::start(dir.path(), None).await.unwrap();
    let mut framework = TestFramework::new(mesos.master());
    let offer = framework.offer().await;
    let pid = pid_of(&framework.run(&offer, "t", "trap '' TERM; exec sleep 100").await);
    drop(framework);

    let addresses = [mesos.master(), mesos.agent()];
    mesos.shutdown().await;
    assert!(!is_running(pid));
    until("the sockets to close", async || addresses.iter().all(|address| TcpStream::connect(address).is_err())).await;
}

#[tokio::test]
async fn executors_and_their_children_die_when_it_ends_with_no_shutdown() {
    let dir = tempfile::tempdir().unwrap();
    let mesos = LocalMesos::start(dir.path(), None).await.unwrap();
    let mut framework = TestFramework::new(mesos.master());
    let (offer, report) = (framework.offer().await, dir.path().join("child"));
    let pid = pid_of(&framework.run(&offer, "t", &format!("sleep 100 & echo $! >{}; wait", report.display())).await);
    let child = || std::fs::read_to_string(&report).ok()?.trim().parse().ok();
    until("the child", async || child().is_some_and(is_running)).await;

    drop(mesos);
    until("both to die", async || !is_running(pid) && !child().is_some_and(is_running)).await;
}

#[tokio::test]
async fn it_answers_no_other_user() {
    let dir = tempfile::tempdir().unwrap();
    let mesos = LocalMesos::start(dir.path(), None).await.unwrap();
    for port in [mesos.master().port(), mesos.agent().port()] {
        let script = format!(r"exec 3<>/dev/tcp/127.0.0.1/{port}; printf 'GET /health HTTP/1.0\r\n\r\n' >&3; cat <&3");
        for (uid, answered) in [(0, true), (65534, false)] {
            let mut client = tokio::process::Command::new("/bin/bash");
            let output = client.args(["-c", &script]).current_dir("/").uid(uid).output().await.unwrap();
            assert_eq!(output.stdout.starts_with(b"HTTP/1.0 200"), answered, "as user {uid}");
        }
    }
}

#[tokio::test]
async fn resources_with_a_unit_are_refused_by_name() {
    let dir = tempfile::tempdir().unwrap();
    let error = LocalMesos::start(dir.path(), Some("mem:1Gi")).await.err().unwrap();
    assert!(matches!(&error, Error::Resources(cause) if cause.to_string().contains("mem:1Gi")), "{error}");
}
