//! A real ZooKeeper. The local Mesos does not stand for election, so the test writes what Mesos's masters would.

use std::io::Write;
use std::process::Stdio;

use mesolet_integration::{Machine, http, wait_for};
use mesolet_proto::detect::Masters;
use serde_json::json;

use super::Scheduler;

const JAVA: [&str; 4] = ["-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "-cp", "/usr/share/java/zookeeper.jar"];

#[test]
fn the_scheduler_follows_the_leading_master_through_zookeeper() {
    let machine = &Machine::without_runtime();
    let mut server = machine.command("java");
    server.args(JAVA).args(["-Dzookeeper.admin.enableServer=false", "org.apache.zookeeper.server.ZooKeeperServerMain"]);
    let _server = machine.spawn(server.args(["2181", "/var/lib/zookeeper"]));
    let [first, _second] = [5050, 5060].map(|port| {
        machine.spawn(machine.mesolet(&[
            "local",
            "master",
            &format!("--dir=m{port}"),
            &format!("--listen=127.0.0.1:{port}"),
        ]))
    });
    let start = |port, url| {
        Scheduler::start(
            machine,
            port,
            &["--master", url, "--pods=home", "--executor-path=/unused", &format!("--state-dir=s{port}")],
        )
    };
    let scheduler = start(10251, "zk://user:hunter2@127.0.0.1:1,127.0.0.1/mesos");
    scheduler.process.wait_for_stderr("no master is registered under /mesos");

    machine.step("the scheduler subscribes to the master that was elected first");
    let mut client = machine.command("java");
    let (commands, mut typed) = std::io::pipe().unwrap();
    let _client =
        machine.spawn(client.args(JAVA).arg("org.apache.zookeeper.ZooKeeperMain").stdin(Stdio::from(commands)));
    let register = |port: u16| {
        let info = json!({"id": "m", "ip": 16_777_343, "port": port, "address": {"ip": "127.0.0.1", "port": port}});
        format!("create -s /mesos/json.info_ {info}")
    };
    let [a, b] = [5050, 5060].map(register);
    writeln!(typed, "addauth digest user:hunter2\ncreate /mesos x auth::cdrwa\ncreate /mesos/log_replicas\n{a}\n{b}")
        .unwrap();
    let frameworks = |master| {
        let reply = http::post_json(master, "/api/v1", &json!({"type": "GET_FRAMEWORKS"})).ok()?;
        reply.json().pointer("/get_frameworks/frameworks/0/framework_info/id").cloned()
    };
    let framework = wait_for("a subscription with the first master", || frameworks("127.0.0.1:5050"));
    assert_eq!(frameworks("127.0.0.1:5060"), None);
    machine.check("a scheduler without the password reports that access is denied", || {
        start(10252, "zk://127.0.0.1/mesos").process.wait_for_stderr("access is denied");
    });

    machine.check("the addresses to close to pods are those of the servers, the leader and the standby", || {
        let masters: Masters = "zk://user:hunter2@127.0.0.1/mesos".parse().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let ports = || Vec::from_iter(runtime.block_on(masters.addresses()).addresses.iter().map(|it| it.port()));
        wait_for("both masters", || ports() == [2181, 5050, 5060]);
    });

    machine.step("the scheduler follows a failover");
    drop(first);
    writeln!(typed, "delete /mesos/json.info_0000000001").unwrap();
    assert_eq!(wait_for("a subscription with the second master", || frameworks("127.0.0.1:5060")), framework);
    scheduler.wait_until_ready();
    machine.check("the password is neither logged nor served", || {
        assert!(!(scheduler.process.stderr() + &scheduler.get("/configz").text()).contains("hunter2"));
    });
}
