//! What a container is given, and what is said of it.

use std::fs;
use std::time::Duration;

use mesolet_integration::{IMAGE, Machine, on_both_runtimes, wait_for};
use mesolet_pod::Bytes;
use mesolet_runtime::*;

use super::node::{IDLE, Node, PATIENCE, changed, labels};

on_both_runtimes!(
    each_end_is_announced_once_it_shows_and_has_its_reason,
    containers_share_the_pods_namespaces_and_nothing_else,
    users_capabilities_and_limits_mean_what_they_do_in_cri,
    stopping_and_commands_keep_to_their_time,
);

fn each_end_is_announced_once_it_shows_and_has_its_reason(machine: &Machine) {
    let node = Node::new(machine);
    let runtime = &node.runtime;
    assert_eq!(runtime.info().cgroup_driver, CgroupDriver::Cgroupfs);
    assert!(runtime.info().image_dir.as_ref().unwrap().is_dir());
    let mut events = node.events();
    let pod = node.plain_pod("p");
    assert!(pod.ips.is_empty());

    let seven = node.create(&pod, node.shell("seven", "exit 7"));
    let status = node.ok(runtime.container(&seven)).unwrap();
    assert_eq!((status.state, status.labels, status.image.as_str()), (ContainerState::Created, labels("p"), IMAGE));
    assert_eq!(status.image_id, node.ok(runtime.image(IMAGE)).unwrap().id);
    node.ok(runtime.start_container(&seven));
    node.expect(&mut events, changed(&seven));
    let listing = node.ok(runtime.list(&labels("p")));
    assert_eq!((listing.sandboxes[0].running, listing.containers[0].running), (true, false));
    assert_eq!(node.ok(runtime.list(&labels("other"))), Listing::default());
    let ContainerState::Exited(exit) = node.state(&seven) else { panic!("announced before it showed") };
    assert_eq!((exit.code, exit.reason.as_str()), (7, "Error"));
    assert!(exit.started.unwrap() <= exit.finished);

    let missing = node.create(&pod, ContainerSpec { command: vec!["/no/such/program".into()], ..node.shell("m", "") });
    assert!(node.refusal(runtime.start_container(&missing)).contains("/no/such/program"));
    let ContainerState::Exited(exit) = node.state(&missing) else { panic!("a refused start must end it") };
    assert_eq!((exit.code, exit.reason.as_str(), exit.started), (128, "StartError", None));
    assert!(exit.message.contains("/no/such/program"));

    let vanishing = Mount { host_path: machine.write("gone", ""), container_path: "/v".into(), ..Default::default() };
    let unmountable = node.create(&pod, ContainerSpec { mounts: vec![vanishing], ..node.shell("unmountable", "") });
    fs::remove_file(machine.dir().join("gone")).unwrap();
    node.refusal(runtime.start_container(&unmountable));
    assert!(matches!(node.state(&unmountable), ContainerState::Exited(exit) if exit.reason == "StartError"));

    let unstarted = node.create(&pod, node.shell("unstarted", ""));
    node.ok(runtime.adopt_container(&unstarted, &pod.log("unstarted")));
    node.ok(runtime.remove_container(&unstarted));

    // It dies at once, which is when the runtime's own flag is most often late.
    let mut greedy = node.shell("greedy", "exec dd if=/dev/zero of=/dev/null bs=200M count=1");
    greedy.resources.memory_limit = Some(Bytes(16 << 20));
    let exit = node.exit(&node.start(&pod, greedy));
    assert_eq!((exit.code, exit.reason.as_str()), (137, "OOMKilled"));

    node.ok(runtime.remove_container(&seven));
    node.expect(&mut events, changed(&seven));
    assert_eq!(node.ok(runtime.container(&seven)), None);
    assert!(pod.log("seven").exists());

    let idle = node.start(&pod, node.shell("idle", IDLE));
    node.ok(runtime.stop_sandbox(&pod.id));
    node.expect(&mut events, changed(&pod.id));
    assert!(!node.ok(runtime.sandbox(&pod.id)).unwrap().ready);
    assert!(matches!(node.state(&idle), ContainerState::Exited(_)));
    for _ in 0..2 {
        node.ok(runtime.stop_container(&idle, PATIENCE));
        node.ok(runtime.stop_sandbox(&pod.id));
        node.ok(runtime.remove_container(&idle));
        node.ok(runtime.remove_sandbox(&pod.id));
    }
    assert_eq!(node.ok(runtime.sandbox(&pod.id)), None);
    machine.assert_clean();
}

fn containers_share_the_pods_namespaces_and_nothing_else(machine: &Machine) {
    let node = Node::new(machine);
    let words = |words: &[&str]| words.iter().map(|&word| word.to_owned()).collect();
    let sysctls = [("kernel.shm_rmid_forced", "1"), ("net/ipv4/ip_local_port_range", "40000 40999")];
    let pod = node.run_pod(SandboxSpec {
        dns: Dns {
            servers: words(&["192.0.2.2", "192.0.2.1"]),
            searches: words(&["b.test", "a.test"]),
            options: words(&["ndots:5"]),
        },
        sysctls: sysctls.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
        ..node.sandbox_spec("p")
    });
    let script =
        "echo shm >/dev/shm/f; echo web >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; echo up; exec sleep 1111";
    let server = node.start(&pod, node.shell("server", script));
    pod.wait_for_text("server", "up");

    let mount = |host_path, path: &str, read_only| Mount {
        host_path,
        container_path: path.into(),
        read_only,
        ..Default::default()
    };
    let client = node.start(
        &pod,
        ContainerSpec {
            env: vec![("TEXT".into(), "a=b\nc".into())],
            working_dir: Some("/made/up".into()),
            mounts: vec![
                mount(machine.write("hosts:mine", "127.0.0.1 mine\n"), "/etc/hosts", true),
                mount(machine.dir().join("absent"), "/a:b", false),
            ],
            ..node.shell("client", IDLE)
        },
    );
    let exec = |script| node.exec(&client, script);
    assert_eq!(exec("wget -qO- http://mine/; cat /dev/shm/f; ls /tmp; hostname; pwd"), "web\nshm\np\n/made/up\n");
    assert_eq!(exec("echo \"$TEXT\""), "a=b\nc\n");
    assert_eq!(exec("touch /etc/hosts 2>/dev/null || cat /etc/hosts; touch /a:b/f"), "127.0.0.1 mine\n");
    assert!(machine.dir().join("absent/f").exists());
    let resolver = "search b.test a.test\nnameserver 192.0.2.2\nnameserver 192.0.2.1\noptions ndots:5\n";
    assert_eq!(exec("cat /etc/resolv.conf"), resolver);
    assert_eq!(exec("cd /proc/sys; cat kernel/shm_rmid_forced net/ipv4/ip_local_port_range"), "1\n40000\t40999\n");
    assert!(!exec("ps").contains("sleep 1111"));
    let debug = ContainerSpec { pid: PidNamespace::Target(server), ..node.shell("debug", "ps") };
    assert!(node.output(&pod, debug).contains("sleep 1111"));

    // The same pod on another node must not clash with this one.
    let twin = node.run_pod(SandboxSpec {
        node_key: "other".into(),
        pod: pod.spec.pod.clone(),
        uid: pod.spec.uid.clone(),
        pid: PidNamespace::Pod,
        ..node.sandbox_spec("twin")
    });
    let shared = node.start(&twin, ContainerSpec { pid: PidNamespace::Pod, ..node.shell("client", IDLE) });
    assert_eq!(node.exec(&shared, "cat /proc/1/comm"), "pause\n");
    let orphan = node.exec(&shared, "sleep 2222 >/dev/null 2>&1 & echo $!");
    node.exec(&shared, &format!("kill {orphan}"));
    wait_for("the orphan to be reaped", || !node.exec(&shared, "ls /proc").lines().any(|pid| pid == orphan.trim()));

    let mut events = node.events();
    node.exec(&shared, "(sleep 0.2; kill 1) >/dev/null 2>&1 &");
    node.expect(&mut events, changed(&twin.id));
    let status = node.ok(node.runtime.sandbox(&twin.id)).unwrap();
    assert_eq!((status.ready, status.ips), (false, vec![]));
}

fn users_capabilities_and_limits_mean_what_they_do_in_cri(machine: &Machine) {
    let node = Node::new(machine);
    let pod = node.run_pod(SandboxSpec {
        host_network: true,
        hostname: String::new(),
        privileged: true,
        ..node.sandbox_spec("p")
    });
    let show = "echo $(id -u) $(id -G) $(grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2)";
    let check = |name, security, expected: &str| {
        assert_eq!(node.output(&pod, ContainerSpec { security, ..node.shell(name, show) }).trim(), expected, "{name}");
    };
    let user = |id| Security { user: Some(User::Id(id)), ..Default::default() };
    let names = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    check("known", user(65534), "65534 65534 00000000a80425fb 0 0");
    let filtered = Security { seccomp: Profile::RuntimeDefault, no_new_privileges: true, ..user(1234) };
    check("unknown", filtered, "1234 0 00000000a80425fb 1 2");
    let one = Security { drop_capabilities: names(&["ALL"]), add_capabilities: names(&["KILL"]), ..user(1000) };
    check(
        "groups",
        Security { group: Some(2000), supplemental_groups: vec![3000], ..one },
        "1000 2000 3000 0000000000000020 0 0",
    );
    let profile = machine.write("profile.json", r#"{"defaultAction": "SCMP_ACT_LOG"}"#);
    let both =
        Security { add_capabilities: names(&["CHOWN"]), drop_capabilities: names(&["CHOWN"]), ..Default::default() };
    check(
        "group",
        Security { group: Some(2345), seccomp: Profile::Localhost(profile), ..both },
        "0 2345 00000000a80425fa 0 2",
    );

    let mut limited = node.shell("limited", IDLE);
    limited.resources = Resources {
        cpu_shares: 10,
        cpu_quota: Some(CpuQuota { quota_micros: 50_000, period_micros: 100_000 }),
        memory_limit: Some(Bytes(64 << 20)),
        oom_score_adj: -997,
    };
    limited.security.read_only_root = true;
    limited.security.masked_paths = names(&["/proc/cpuinfo"]);
    let limited = node.start(&pod, limited);
    let limits = "cd /sys/fs/cgroup; cat memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us \
                  cpu/cpu.cfs_period_us 2>/dev/null | xargs";
    assert_eq!(node.exec(&limited, limits), "67108864 50000 100000\n");
    // A machine that forbids a negative score leaves the runtime's own.
    let inherited = fs::read_to_string("/proc/self/oom_score_adj").unwrap();
    let score = node.exec(&limited, "cat /proc/1/oom_score_adj");
    assert!(score == "-997\n" || score == inherited, "{score}");
    assert_eq!(
        node.exec(&limited, "! touch /tmp/f 2>/dev/null && touch /dev/shm/f && cat /proc/cpuinfo; hostname"),
        "node1\n"
    );

    let mut privileged =
        node.shell("privileged", "mount -t tmpfs tmpfs /tmp && [ -c /dev/kmsg ] && cat /proc/self/oom_score_adj");
    (privileged.security.privileged, privileged.resources.oom_score_adj) = (true, 1000);
    assert_eq!(node.output(&pod, privileged), "1000\n");
}

fn stopping_and_commands_keep_to_their_time(machine: &Machine) {
    let node = Node::new(machine);
    let runtime = &node.runtime;
    let pod = node.plain_pod("p");
    let polite = node.start(&pod, node.shell("polite", IDLE));
    let exec = |command: &[&str], timeout| {
        let command: Vec<_> = command.iter().map(|&word| word.to_owned()).collect();
        node.wait(runtime.exec(&polite, &command, timeout))
    };
    let result = exec(&["sh", "-c", "echo oops >&2; exit 126"], PATIENCE);
    assert_eq!(result, Ok(ExecOutput { code: 126, output: b"oops\n".into() }));
    assert_eq!(exec(&["seq", "100000"], PATIENCE).unwrap().output.len(), EXEC_OUTPUT_LIMIT);
    assert!(matches!(exec(&["/absent"], PATIENCE), Err(Error::Failed(message)) if message.contains("/absent")));
    assert!(matches!(exec(&["sleep", "4444"], Duration::from_secs(1)), Err(Error::ExecTimeout(_))));
    wait_for("the command to be killed", || !node.exec(&polite, "ps").contains("sleep 4444"));

    node.exec(&polite, "head -c 2000000 /dev/urandom >/tmp/file");
    wait_for("the file to be counted", || node.ok(runtime.writable_layer(&polite)) >= Bytes(2_000_000));
    assert_eq!(node.ok(runtime.writable_layer(&ContainerId("0".repeat(64)))), Bytes(0));

    pod.wait_for_text("polite", "up");
    node.ok(runtime.stop_container(&polite, Duration::from_secs(3600)));
    assert!(matches!(node.state(&polite), ContainerState::Exited(Exit { code: 3, .. })));

    let deaf =
        node.start(&pod, node.shell("deaf", "trap 'echo heard' TERM; echo up; while :; do sleep 3600 & wait; done"));
    pod.wait_for_text("deaf", "up");
    let shorter = async {
        while !pod.text("deaf", "stdout").contains("heard") {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        runtime.stop_container(&deaf, Duration::ZERO).await
    };
    node.ok(futures::future::try_join(runtime.stop_container(&deaf, Duration::from_secs(3600)), shorter));
    let exit = node.exit(&deaf);
    assert_eq!((exit.code, exit.reason.as_str()), (137, "Error"));
}
