//! `mesolet doctor`, on machines and clusters that really have each fault, and again after each is fixed.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use mesolet_integration::{Machine, NODE_IP, PRINCIPAL, Profile, Runtime, http, wait_for};
use serde_json::{Value, json};

pub(crate) struct Findings(Vec<Value>);

impl Findings {
    pub(crate) fn of(machine: &Machine, flags: &[&str]) -> Self {
        Self::from(machine, machine.mesolet(&["doctor"]).args(flags))
    }

    pub(crate) fn from(machine: &Machine, command: &mut Command) -> Self {
        let output = machine.output(command.args(["-o", "json"]));
        let report: Value = serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
        let findings = Self(report["findings"].as_array().unwrap().clone());
        output.expect_code(findings.0.iter().any(|it| it["status"] == "failure").into());
        findings
    }

    fn find(&self, status: &str, check: &str, text: &str) -> Result<(), String> {
        let fits = |it: &Value| it["status"] == status && it["check"] == check && it.to_string().contains(text);
        let all = || Vec::from_iter(self.0.iter().map(Value::to_string)).join("\n");
        self.0
            .iter()
            .any(fits)
            .then_some(())
            .ok_or_else(|| format!("no {status} of {check} with {text:?} in\n{}", all()))
    }

    #[track_caller]
    pub(crate) fn has(&self, status: &str, check: &str, text: &str) -> &Self {
        self.find(status, check, text).unwrap_or_else(|absence| panic!("{absence}"));
        self
    }

    #[track_caller]
    pub(crate) fn has_no_failure(&self) -> &Self {
        assert_eq!(self.0.iter().find(|it| it["status"] == "failure"), None);
        self
    }

    /// Those of `names` that a warning or a failure quotes.
    pub(crate) fn blames<'a>(&self, names: &'a [String]) -> Vec<&'a String> {
        let faults = self.0.iter().filter(|it| it["status"] == "warning" || it["status"] == "failure");
        let text = String::from_iter(faults.map(Value::to_string));
        names.iter().filter(|name| text.contains(&format!(" {name}"))).collect()
    }
}

#[test]
fn doctor_finds_the_faults_of_a_node() {
    let machine = &Machine::start(Runtime::Docker);
    machine.check("a healthy node has no failure", || {
        Findings::of(machine, &[])
            .has_no_failure()
            .has("ok", "runtime", "docker")
            .has("ok", "cni", "mesolet's own bridge")
            .has("ok", "cgroups", "memory")
            .has("warning", "agent", "no Mesos agent");
    });

    let mesos = machine.start_mesos(&["--executor-registration-timeout=10secs"]);
    let broken = machine.write("net.d/10-broken.conflist", "{");
    let settings = json!({
        "master": mesos.master(),
        "executor-path": "/absent/mesolet",
        "advertise-api-server": "https://127.0.0.1:1",
        "kubelet": {"cni-conf-dir": broken.parent()},
    });
    let file = machine.write("scheduler.yaml", settings.to_string());
    let flags = ["--node", "--settings", file.to_str().unwrap()];
    machine.check("faults in the settings file and the agent's flags are reported", || {
        Findings::of(machine, &flags)
            .has("failure", "cni", "10-broken.conflist")
            .has("failure", "executor", "/absent/mesolet")
            .has("failure", "api-server", "https://127.0.0.1:1")
            .has("warning", "agent-timeouts", "--executor_reregistration_timeout=15secs")
            .has("warning", "agent-timeouts", "--executor_registration_timeout is 10secs")
            .has("warning", "node-ports", "--service-node-port-range=30000-30999")
            .has("ok", "clock", "master");
    });
    machine.check("a missing CNI plugin is named", || {
        machine.write(broken, json!({"name": "mine", "type": "bridge", "ipam": {"type": "my-ipam"}}).to_string());
        Findings::of(machine, &flags).has("failure", "cni", ": my-ipam");
    });

    machine.check("a user other than root is reported", || {
        Findings::from(machine, machine.mesolet(&["doctor"]).uid(65534).gid(65534))
            .has("failure", "privileges", "65534")
            .has("failure", "runtime", "Permission denied");
    });
    machine.check("a missing cgroup controller is named", || {
        let mut hidden = machine.command("unshare");
        hidden.args(["-m", "sh", "-c", r#"mount -t tmpfs none /sys/fs/cgroup && exec "$@""#, "sh"]);
        Findings::from(machine, hidden.arg(machine.binary()).arg("doctor")).has(
            "failure",
            "cgroups",
            "no cpu controller",
        );
    });
    machine.check("a cgroup driver that differs from the runtime's is reported", || {
        let other = if mesolet_integration::uses_systemd() { "cgroupfs" } else { "systemd" };
        Findings::of(machine, &["--cgroup-driver", other]).has("failure", "runtime", "cgroup driver");
    });

    machine.check("a stopped runtime is reported with its fix", || {
        machine.kill_daemon();
        let text = machine.output(machine.mesolet(&["doctor"])).expect_code(1).stdout;
        assert!(text.contains("FAILURE  runtime") && text.contains("fix: start Docker or containerd"), "{text}");
    });
}

#[test]
fn doctor_finds_the_faults_of_a_cluster() {
    let machine = &Machine::start(Runtime::Cri);
    let plane = machine.start_control_plane_with(&["--service-node-port-range=30000-31499"]);
    let resources = "--resources=cpus(mesolet):2;mem(mesolet):1024";
    let mesos = machine.start_mesos(&[resources, "--executor-reregistration-timeout=15secs", "--hostname=agent"]);
    let kubeconfig = plane.kubeconfig_for("mesolet-scheduler", None);
    let kubeconfig = kubeconfig.to_str().unwrap();
    let file = machine.write("scheduler.yaml", json!({"master": mesos.master(), "kubeconfig": kubeconfig}).to_string());
    let settings = ["--settings", file.to_str().unwrap()];
    let with = |more: &[&str]| Findings::of(machine, &[&settings, more].concat());
    let profile = mesos.real().map(|real| real.profile());
    let authenticates = profile.is_some_and(Profile::authenticates);
    let (status, credentials) = if authenticates { ("ok", PRINCIPAL) } else { ("warning", "as root") };
    let timeouts = if profile == Some(Profile::AsInstalled) { "warning" } else { "ok" };
    machine.check("a wrong role, overlapping node ports and missing permissions are reported", || {
        with(&[])
            .has("ok", "master", "Mesos 1.")
            .has(status, "credentials", credentials)
            .has("failure", "role", "choose another --role")
            .has(timeouts, "agent-timeouts", r#"["agent"]"#)
            .has("failure", "node-ports", "31000-31499")
            .has("failure", "permissions", "mesolet-scheduler may not list pods")
            .has("failure", "permissions", "approve signers kubernetes.io/kubelet-serving")
            .has("unknown", "executor", "--probe")
            .has("ok", "clock", "API server");
    });
    machine.check("an agent selector that admits no agent is reported", || {
        with(&["--agent-selector=rack=a"]).has("failure", "agent", "admits none");
    });
    machine.check("a missing secret file is named", || {
        with(&["--principal=p", "--secret-file=/absent"]).has("failure", "credentials", "/absent");
    });
    machine.check("an unreachable master is named", || {
        with(&["--master=127.0.0.1:1"]).has("failure", "master", "127.0.0.1:1");
    });

    machine.step("the faults are fixed");
    plane.apply(include_str!("../../../deploy/rbac.yaml"));
    let fixed = ["--role=mesolet", "--service-node-port-range=30000-30999", "--probe"];
    wait_for("the roles to take effect", || with(&[]).find("ok", "permissions", "mesolet-scheduler"));
    machine.check("a probe task checks the executor, the runtime and the network", || {
        with(&fixed)
            .has_no_failure()
            .has("ok", "role", "2 cpus and 1024 MiB")
            .has("ok", "executor", "a task ran mesolet from http://")
            .has("ok", "runtime", r#""agents":["agent"]"#)
            .has("ok", "cni", "the network test")
            .has("ok", "api-server", &format!("the node reaches https://{NODE_IP}:6443"));
    });
    let unreachable = ["--fetch-listen=127.0.0.1:0", "--fetch-advertise=127.0.0.1:1"];
    machine.check("a probe reports an executor that cannot be fetched", || {
        with(&[&fixed[..], &unreachable].concat()).has("failure", "executor", "Failed to fetch");
    });
    wait_for("the probes to leave", || mesos.query("GET_FRAMEWORKS")["frameworks"][0].is_null());

    machine.step("the scheduler starts, and cannot launch its executor");
    // No controller manager runs, so the Node gets no range.
    let scheduler = machine.spawn(machine.mesolet(&["scheduler", "--role=mesolet"]).args(settings).args(unreachable));
    scheduler.wait_until("readiness", || http::get("127.0.0.1:10251", "/readyz").is_ok_and(|it| it.status == 200));
    wait_for("the Node to say why it is not ready", || {
        plane.get("node/agent")["status"].to_string().contains("ExecutorFailed")
    });
    let found = || Findings::from(machine, machine.mesolet(&["doctor"]).env("KUBECONFIG", kubeconfig));
    scheduler.wait_for_stderr("did not start");
    machine.step("doctor finds the scheduler through the kubeconfig, and reports a Node with no pod CIDR");
    found().has("failure", "executor", "Failed to fetch").has("ok", "role", "mesolet may use").has(
        "failure",
        "pod-cidrs",
        "--allocate-node-cidrs",
    );
    plane.kubectl(&["patch", "node/agent", "-p", r#"{"spec": {"podCIDR": "10.244.0.0/24"}}"#]);
    found().has("ok", "pod-cidrs", "agent");
    machine.check("doctor reads the settings from a scheduler's port", || {
        // A real master asks for a secret, which goes only to a master that is named.
        let master = mesos.real().map(|_| format!("--master={}", mesos.master()));
        let flags = Vec::from_iter(["--scheduler=127.0.0.1:10251"].into_iter().chain(master.as_deref()));
        Findings::of(machine, &flags).has("ok", "role", "mesolet may use").has("unknown", "api-server", "");
    });
}

#[test]
fn doctor_finds_a_noexec_work_directory_and_a_remote_agent() {
    let machine = &Machine::start(Runtime::Cri);
    let work_dir = machine.dir().join("agent");
    std::fs::create_dir(&work_dir).unwrap();
    machine.output(machine.command("mount").args(["-t", "tmpfs", "-o", "noexec", "none"]).arg(&work_dir)).success();
    let domain =
        |name| format!("--domain={}", json!({"fault_domain": {"region": {"name": name}, "zone": {"name": "z"}}}));
    let mesos = machine.start_mesos_with(&[&domain("near")], &[&domain("far")]);
    let with = |flags: &[&str]| Findings::of(machine, &[&["--master", mesos.master(), "--pods=pods"], flags].concat());
    machine.check("the node check reads the mount", || {
        with(&["--node"]).has("failure", "executor", "is mounted noexec");
    });
    machine.check("an agent in another region is not offered", || {
        with(&["--probe"]).has("warning", "role", "--use-remote-agents").has("failure", "role", "none of the agents");
    });
    machine.check("a probe that asks for remote agents explains why its task failed", || {
        with(&["--probe", "--use-remote-agents"]).has("failure", "executor", "remount that with exec");
    });
}

/// The local Mesos has no clock of its own, so a proxy in front of it adds one, and asks for a password.
#[test]
fn doctor_checks_the_masters_password_and_clock() {
    let machine = &Machine::without_runtime();
    let mesos = machine.start_open_mesos(&[]);
    let (listener, master) = (TcpListener::bind("127.0.0.1:5049").unwrap(), mesos.address().to_owned());
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten().map(BufReader::new) {
            let head = Vec::from_iter(client.by_ref().lines().map(Result::unwrap).take_while(|it| !it.is_empty()));
            let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
            let mut body = vec![0; header("content-length").unwrap().parse().unwrap()];
            client.read_exact(&mut body).unwrap();
            let kinds = ["content-type", "accept"].map(|name| (name, header(name).unwrap()));
            let reply = http::request(&master, "POST", "/api/v1", &kinds, &body).unwrap();
            // me:right
            let admitted = header("authorization") == Some("Basic bWU6cmlnaHQ=");
            let (status, body) = if admitted { (reply.status, reply.body) } else { (401, Vec::new()) };
            let head =
                format!("HTTP/1.1 {status} -\r\nDate: Mon, 01 Jan 2001 00:00:00 GMT\r\nConnection: close\r\n\r\n");
            _ = client.get_mut().write_all(&[head.as_bytes(), &body].concat());
        }
    });
    let with_secret = |secret: &str| {
        let file = machine.write("secret", secret);
        Findings::of(machine, &["--master=127.0.0.1:5049", "--principal=me", "--secret-file", file.to_str().unwrap()])
    };
    machine.check("a wrong password is reported, and not printed", || {
        let refused = with_secret("hunter2");
        refused.has("failure", "credentials", "401");
        assert!(!format!("{:?}", refused.0).contains("hunter2"));
    });
    machine.check("a master's wrong clock is reported", || {
        with_secret("right").has("failure", "clock", "behind this machine's").has("ok", "clock", "agent's");
    });
}
