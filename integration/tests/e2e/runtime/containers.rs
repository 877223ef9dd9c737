//! What the runtime gives a container, and what it reports about one.

use std::fs;
use std::time::Duration;

use mesolet_integration::{IMAGE, Machine, on_both_runtimes, wait_for};
use mesolet_pod::Bytes;
use mesolet_runtime::*;

use super::driver::{Driver, IDLE, TIMEOUT, changed, labels};

on_both_runtimes!(
    status_and_events_follow_a_containers_life,
    containers_get_their_pods_namespaces_and_their_own_settings,
    users_capabilities_and_limits_follow_cri,
    exec_and_stop_work_on_a_running_container,
);

fn status_and_events_follow_a_containers_life(machine: &Machine) {
    let driver = Driver::new(machine);
    let runtime = &driver.runtime;
    machine.check("the runtime reports its cgroup driver and its image directory", || {
        assert_eq!(runtime.info().cgroup_driver, CgroupDriver::Cgroupfs);
        assert!(runtime.info().image_dir.as_ref().unwrap().is_dir());
    });
    let mut events = driver.events();
    let pod = driver.host_network_pod("p");
    assert!(pod.ips.is_empty());

    machine.step("an exit shows in the status before its event arrives");
    let seven = driver.create(&pod, driver.shell("seven", "exit 7"));
    let status = driver.ok(runtime.container(&seven)).unwrap();
    assert_eq!((status.state, status.labels, status.image.as_str()), (ContainerState::Created, labels("p"), IMAGE));
    assert_eq!(status.image_id, driver.ok(runtime.image(IMAGE)).unwrap().id);
    driver.ok(runtime.start_container(&seven));
    driver.expect(&mut events, changed(&seven));
    let listing = driver.ok(runtime.list(&labels("p")));
    assert_eq!((listing.sandboxes[0].running, listing.containers[0].running), (true, false));
    assert_eq!(driver.ok(runtime.list(&labels("other"))), Listing::default());
    let ContainerState::Exited(exit) = driver.state(&seven) else { panic!("the event came before the status") };
    assert_eq!((exit.code, exit.reason.as_str()), (7, "Error"));
    assert!(exit.started.unwrap() <= exit.finished);

    machine.check("a missing program is a StartError", || {
        let missing =
            driver.create(&pod, ContainerSpec { command: vec!["/no/such/program".into()], ..driver.shell("m", "") });
        assert!(driver.error_message(runtime.start_container(&missing)).contains("/no/such/program"));
        let ContainerState::Exited(exit) = driver.state(&missing) else { panic!("a refused start must end it") };
        assert_eq!((exit.code, exit.reason.as_str(), exit.started), (128, "StartError", None));
        assert!(exit.message.contains("/no/such/program"));
    });

    machine.check("a missing mount source is a StartError", || {
        let vanishing =
            Mount { host_path: machine.write("gone", ""), container_path: "/v".into(), ..Default::default() };
        let unmountable =
            driver.create(&pod, ContainerSpec { mounts: vec![vanishing], ..driver.shell("unmountable", "") });
        fs::remove_file(machine.dir().join("gone")).unwrap();
        driver.error_message(runtime.start_container(&unmountable));
        assert!(matches!(driver.state(&unmountable), ContainerState::Exited(exit) if exit.reason == "StartError"));
    });

    machine.check("a container that never started can be adopted and removed", || {
        let unstarted = driver.create(&pod, driver.shell("unstarted", ""));
        driver.ok(runtime.adopt_container(&unstarted, &pod.log("unstarted")));
        driver.ok(runtime.remove_container(&unstarted));
    });

    machine.check("an OOM kill is reported", || {
        // The container dies at once, which is when the runtime's own OOM flag is most often set too late.
        let mut greedy = driver.shell("greedy", "exec dd if=/dev/zero of=/dev/null bs=200M count=1");
        greedy.resources.memory_limit = Some(Bytes(16 << 20));
        let exit = driver.exit(&driver.start(&pod, greedy));
        assert_eq!((exit.code, exit.reason.as_str()), (137, "OOMKilled"));
    });

    machine.step("a removal is an event, and keeps the log");
    driver.ok(runtime.remove_container(&seven));
    driver.expect(&mut events, changed(&seven));
    assert_eq!(driver.ok(runtime.container(&seven)), None);
    assert!(pod.log("seven").exists());

    machine.step("stopping a sandbox stops its containers");
    let idle = driver.start(&pod, driver.shell("idle", IDLE));
    driver.ok(runtime.stop_sandbox(&pod.id));
    driver.expect(&mut events, changed(&pod.id));
    assert!(!driver.ok(runtime.sandbox(&pod.id)).unwrap().ready);
    assert!(matches!(driver.state(&idle), ContainerState::Exited(_)));
    machine.step("stopping and removing can be repeated");
    for _ in 0..2 {
        driver.ok(runtime.stop_container(&idle, TIMEOUT));
        driver.ok(runtime.stop_sandbox(&pod.id));
        driver.ok(runtime.remove_container(&idle));
        driver.ok(runtime.remove_sandbox(&pod.id));
    }
    assert_eq!(driver.ok(runtime.sandbox(&pod.id)), None);
    machine.assert_clean();
}

fn containers_get_their_pods_namespaces_and_their_own_settings(machine: &Machine) {
    let driver = Driver::new(machine);
    let words = |words: &[&str]| words.iter().map(|&word| word.to_owned()).collect();
    let sysctls = [("kernel.shm_rmid_forced", "1"), ("net/ipv4/ip_local_port_range", "40000 40999")];
    let pod = driver.run_pod(SandboxSpec {
        dns: Dns {
            servers: words(&["192.0.2.2", "192.0.2.1"]),
            searches: words(&["b.test", "a.test"]),
            options: words(&["ndots:5"]),
        },
        sysctls: sysctls.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
        ..driver.sandbox_spec("p")
    });
    let script =
        "echo shm >/dev/shm/f; echo web >/tmp/index.html; httpd -p 127.0.0.1:80 -h /tmp; echo up; exec sleep 1111";
    let server = driver.start(&pod, driver.shell("server", script));
    pod.wait_for_text("server", "up");

    let mount = |host_path, path: &str, read_only| Mount {
        host_path,
        container_path: path.into(),
        read_only,
        ..Default::default()
    };
    let client = driver.start(
        &pod,
        ContainerSpec {
            env: vec![("TEXT".into(), "a=b\nc".into())],
            working_dir: Some("/made/up".into()),
            mounts: vec![
                mount(machine.write("hosts:mine", "127.0.0.1 mine\n"), "/etc/hosts", true),
                mount(machine.dir().join("absent"), "/a:b", false),
            ],
            ..driver.shell("client", IDLE)
        },
    );
    let exec = |script| driver.exec(&client, script);
    machine.check("containers share the network, /dev/shm and the host name, but not their files", || {
        assert_eq!(exec("wget -qO- http://mine/; cat /dev/shm/f; ls /tmp; hostname; pwd"), "web\nshm\np\n/made/up\n");
    });
    machine.check("a variable may have several lines", || {
        assert_eq!(exec("echo \"$TEXT\""), "a=b\nc\n");
    });
    machine.check("mounts may be read-only, have a colon in their path, or be created", || {
        assert_eq!(exec("touch /etc/hosts 2>/dev/null || cat /etc/hosts; touch /a:b/f"), "127.0.0.1 mine\n");
        assert!(machine.dir().join("absent/f").exists());
    });
    machine.check("the sandbox's DNS settings apply", || {
        let resolver = "search b.test a.test\nnameserver 192.0.2.2\nnameserver 192.0.2.1\noptions ndots:5\n";
        assert_eq!(exec("cat /etc/resolv.conf"), resolver);
    });
    machine.check("the sandbox's sysctls apply", || {
        assert_eq!(exec("cd /proc/sys; cat kernel/shm_rmid_forced net/ipv4/ip_local_port_range"), "1\n40000\t40999\n");
    });
    machine.check("a container sees another's processes only if it targets that container", || {
        assert!(!exec("ps").contains("sleep 1111"));
        let debug = ContainerSpec { pid: PidNamespace::Target(server), ..driver.shell("debug", "ps") };
        assert!(driver.output(&pod, debug).contains("sleep 1111"));
    });

    // The same pod on another node must not clash with this one.
    let namesake = driver.run_pod(SandboxSpec {
        node_key: "other".into(),
        pod: pod.spec.pod.clone(),
        uid: pod.spec.uid.clone(),
        pid: PidNamespace::Pod,
        ..driver.sandbox_spec("namesake")
    });
    let shared = driver.start(&namesake, ContainerSpec { pid: PidNamespace::Pod, ..driver.shell("client", IDLE) });
    machine.check("the pause process reaps orphans in a shared PID namespace", || {
        assert_eq!(driver.exec(&shared, "cat /proc/1/comm"), "pause\n");
        let orphan = driver.exec(&shared, "sleep 2222 >/dev/null 2>&1 & echo $!");
        driver.exec(&shared, &format!("kill {orphan}"));
        wait_for("the orphan to be reaped", || {
            !driver.exec(&shared, "ls /proc").lines().any(|pid| pid == orphan.trim())
        });
    });

    machine.check("the death of the pause process is an event", || {
        let mut events = driver.events();
        driver.exec(&shared, "(sleep 0.2; kill 1) >/dev/null 2>&1 &");
        driver.expect(&mut events, changed(&namesake.id));
        let status = driver.ok(driver.runtime.sandbox(&namesake.id)).unwrap();
        assert_eq!((status.ready, status.ips), (false, vec![]));
    });
}

fn users_capabilities_and_limits_follow_cri(machine: &Machine) {
    let driver = Driver::new(machine);
    let pod = driver.run_pod(SandboxSpec {
        host_network: true,
        hostname: String::new(),
        privileged: true,
        ..driver.sandbox_spec("p")
    });
    let show = "echo $(id -u) $(id -G) $(grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2)";
    let check = |name: &str, security, expected: &str| {
        machine.check(&format!("the container {name} has its user, groups and capabilities"), || {
            let spec = ContainerSpec { security, ..driver.shell(name, show) };
            assert_eq!(driver.output(&pod, spec).trim(), expected, "{name}");
        });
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

    machine.check("resource limits, a read-only root and masked paths apply", || {
        let mut limited = driver.shell("limited", IDLE);
        limited.resources = Resources {
            cpu_shares: 10,
            cpu_quota: Some(CpuQuota { quota_micros: 50_000, period_micros: 100_000 }),
            memory_limit: Some(Bytes(64 << 20)),
            oom_score_adj: -997,
            ..Default::default()
        };
        limited.security.read_only_root = true;
        limited.security.masked_paths = names(&["/proc/cpuinfo"]);
        let limited = driver.start(&pod, limited);
        let limits = "cd /sys/fs/cgroup; cat memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us \
                      cpu/cpu.cfs_period_us 2>/dev/null | xargs";
        assert_eq!(driver.exec(&limited, limits), "67108864 50000 100000\n");
        for (memory, quota) in [(128 << 20, 80_000), (32 << 20, 20_000)] {
            let cpu_quota = Some(CpuQuota { quota_micros: quota, period_micros: 100_000 });
            let resized = Resources { cpu_shares: 10, cpu_quota, memory_limit: Some(Bytes(memory)), ..<_>::default() };
            driver.ok(driver.runtime.update_container(&limited, &resized));
            assert_eq!(driver.exec(&limited, limits), format!("{memory} {quota} 100000\n"));
        }
        // A machine that forbids a negative score leaves the runtime's own.
        let inherited = fs::read_to_string("/proc/self/oom_score_adj").unwrap();
        let score = driver.exec(&limited, "cat /proc/1/oom_score_adj");
        assert!(score == "-997\n" || score == inherited, "{score}");
        assert_eq!(
            driver.exec(&limited, "! touch /tmp/f 2>/dev/null && touch /dev/shm/f && cat /proc/cpuinfo; hostname"),
            "node1\n"
        );
    });

    machine.check("a privileged container can mount, and sees devices", || {
        let mut privileged =
            driver.shell("privileged", "mount -t tmpfs tmpfs /tmp && [ -c /dev/kmsg ] && cat /proc/self/oom_score_adj");
        (privileged.security.privileged, privileged.resources.oom_score_adj) = (true, 1000);
        assert_eq!(driver.output(&pod, privileged), "1000\n");
    });
}

fn exec_and_stop_work_on_a_running_container(machine: &Machine) {
    let driver = Driver::new(machine);
    let runtime = &driver.runtime;
    let pod = driver.host_network_pod("p");
    let idle = driver.start(&pod, driver.shell("idle", IDLE));
    let exec = |command: &[&str], timeout| {
        let command: Vec<_> = command.iter().map(|&word| word.to_owned()).collect();
        driver.wait(runtime.exec(&idle, &command, timeout))
    };
    machine.check("exec returns the exit code and the output", || {
        let result = exec(&["sh", "-c", "echo oops >&2; exit 126"], TIMEOUT);
        assert_eq!(result, Ok(ExecOutput { code: 126, output: b"oops\n".into() }));
    });
    machine.check("exec's output is limited", || {
        assert_eq!(exec(&["seq", "100000"], TIMEOUT).unwrap().output.len(), EXEC_OUTPUT_LIMIT);
    });
    machine.check("exec names a missing program", || {
        assert!(matches!(exec(&["/absent"], TIMEOUT), Err(Error::Failed(message)) if message.contains("/absent")));
    });
    machine.check("exec kills a command that times out", || {
        assert!(matches!(exec(&["sleep", "4444"], Duration::from_secs(1)), Err(Error::ExecTimeout(_))));
        wait_for("the command to be killed", || !driver.exec(&idle, "ps").contains("sleep 4444"));
    });

    machine.check("the writable layer is measured", || {
        driver.exec(&idle, "head -c 2000000 /dev/urandom >/tmp/file");
        wait_for("the file to be counted", || driver.ok(runtime.writable_layer(&idle)) >= Bytes(2_000_000));
        assert_eq!(driver.ok(runtime.writable_layer(&ContainerId("0".repeat(64)))), Bytes(0));
    });

    machine.check("a stop returns as soon as the container exits", || {
        pod.wait_for_text("idle", "up");
        driver.ok(runtime.stop_container(&idle, Duration::from_secs(3600)));
        assert!(matches!(driver.state(&idle), ContainerState::Exited(Exit { code: 3, .. })));
    });

    machine.check("a second stop with a shorter grace period wins", || {
        let stubborn = driver.start(
            &pod,
            driver.shell("stubborn", "trap 'echo got-term' TERM; echo up; while :; do sleep 3600 & wait; done"),
        );
        pod.wait_for_text("stubborn", "up");
        let shorter = async {
            while !pod.text("stubborn", "stdout").contains("got-term") {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            runtime.stop_container(&stubborn, Duration::ZERO).await
        };
        driver.ok(futures::future::try_join(runtime.stop_container(&stubborn, Duration::from_secs(3600)), shorter));
        let exit = driver.exit(&stubborn);
        assert_eq!((exit.code, exit.reason.as_str()), (137, "Error"));
    });
}
