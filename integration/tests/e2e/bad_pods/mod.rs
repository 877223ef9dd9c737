//! Badly behaved, unprivileged pods under a real executor, beside one that serves.
//!
//! - `pods`: what each does; `limits`: the limits on the executor and the node; `client`: the serving pod's client.
//! - `crashes`: pods whose handling crashes the executor.

mod client;
pub(crate) mod crashes;
mod limits;
mod pods;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use mesolet_contract::{EncodedKubeletConfig, SecretPolicy, TaskId};
use mesolet_integration::{Machine, Runtime, Signal, on_both_runtimes, wait_for};
use mesolet_proto::v1::TaskState::{TaskFailed, TaskKilled, TaskRunning};
use serde_json::{Value, json};

use self::client::Client;
use self::limits::Limits;
use self::pods::Size;
use crate::executor::framework::Framework;
use crate::executor::{envelope, process, root, running, supervisor};

on_both_runtimes!(
    a_small_load_of_each_kind_harms_no_other_pod,
    #[ignore = "make test-bad-pods"]
    a_full_load_of_each_kind_harms_no_other_pod,
);

fn a_small_load_of_each_kind_harms_no_other_pod(machine: &Machine) {
    run(machine, Size { thousands_deep: 3, thousands_of_files: 2, line_mib: 12, flood_mib: 12, short_lines: 10_000 });
}

fn a_full_load_of_each_kind_harms_no_other_pod(machine: &Machine) {
    let (thousands_deep, thousands_of_files) = (100, 1000);
    run(machine, Size { thousands_deep, thousands_of_files, line_mib: 1024, flood_mib: 512, short_lines: 1_000_000 });
}

#[test]
#[ignore = "make test-bad-pods"]
fn an_image_with_a_label_as_large_as_the_executors_memory_is_refused() {
    let machine = Machine::start(Runtime::Docker);
    let registry = machine.start_registry();
    let label = "x".repeat(100 << 20);
    let image = registry.push_configured("huge", b"", |config| config["Labels"] = json!({"label": label}));
    let login = machine.write("docker/config.json", registry.docker_config());
    machine
        .output(machine.command("docker").arg("--config").arg(login.parent().unwrap()).args(["pull", &image]))
        .success();

    let mesos = machine.start_mesos(&[]);
    let mut framework = Framework::new(&machine, &mesos, &[]);
    let steady = launch(&mut framework, "steady", json!({"containers": [{}]}));
    framework.wait_for(&steady, TaskRunning);
    let limits = Limits::apply(&machine);
    let huge = launch(&mut framework, "huge", json!({"containers": [{"image": image, "imagePullPolicy": "Never"}]}));
    wait_for("the refusal", || {
        limits.assert_no_oom_kill();
        framework.messages(&huge).iter().any(|message| message.contains("labels and environment take more than"))
    });
}

fn run(machine: &Machine, size: Size) {
    let mesos = machine.start_mesos(&["--resources=cpus:8;mem:8192"]);
    let mut framework = Framework::new(machine, &mesos, &[]);
    let serve = "echo served >/tmp/index.html; exec httpd -f -p 8080 -h /tmp";
    let container = json!({"sh": serve, "resources": {"requests": {"cpu": "200m"}}});
    let serving = launch(&mut framework, "serving", json!({"containers": [container]}));
    let client = Client::start(framework.wait_for(&serving, TaskRunning).ip.unwrap());
    let (containers, child) = (running(machine, "serving"), process(machine, "child", None));
    let limits = Limits::apply(machine);
    let outside = machine.write("outside/file", "not the pod's");

    let pods = pods::all(size, outside.parent().unwrap());
    let tasks = Vec::from_iter(pods.into_iter().map(|(name, spec)| (name, launch(&mut framework, name, spec))));
    for (name, task) in &tasks {
        machine.step(&format!("the pod {name} misbehaves, and is removed"));
        let files = wait_until_done(machine, &mut framework, name);
        match *name {
            "forks" => assert!(fs::read_to_string(files.join("refusal")).unwrap().contains("can't fork")),
            "line" | "flood" => wait_for_small_logs(machine, name),
            _ => {}
        }
        let killed = Instant::now();
        framework.kill(task);
        framework.wait_for(task, TaskKilled);
        let stopped = killed.elapsed();
        // In the trash too, a directory's name ends with the pod's UID.
        wait_for(&format!("the files of {name} to go"), || {
            framework.poll();
            let mut entries = fs::read_dir(root(machine).join("pods")).unwrap().flatten();
            entries.all(|entry| !entry.file_name().to_string_lossy().ends_with(task.uid().as_str()))
        });
        println!("{name}: its task ended after {stopped:.0?}, and its files were gone after {:.0?}", killed.elapsed());
        limits.assert_no_oom_kill();
    }
    machine.check("a termination message of a terabyte does not hide the exit code", || {
        let huge_message = launch(&mut framework, "huge-message", pods::huge_termination_message());
        assert!(framework.wait_for(&huge_message, TaskFailed).message.contains("exited with code 3"));
    });
    machine.check("a pod with too many containers is refused", || {
        let many = Vec::from_iter((0..101).map(|number| json!({"name": format!("c{number}"), "image": "absent"})));
        let many = launch(&mut framework, "many", json!({"containers": many}));
        assert!(framework.wait_for(&many, TaskFailed).message.contains("TooManyContainers"));
    });

    machine.check("the serving pod answers every request", || {
        client.assert_nothing_was_dropped();
    });
    machine.check("the executor stays within its memory", || {
        limits.assert_no_oom_kill();
    });
    machine.check("neither the serving pod nor the executor's child restarts", || {
        assert_eq!((running(machine, "serving"), process(machine, "child", None)), (containers, child));
    });
    machine.check("no file outside a pod is changed", || {
        assert_eq!(fs::read_to_string(outside).unwrap(), "not the pod's");
    });
    machine.step("the executor shuts down and leaves nothing");
    supervisor(machine).signal(Signal::SIGTERM);
    framework.wait_for(&serving, TaskKilled);
    limits.remove();
    machine.assert_clean();
}

/// Launches a pod whose volumes are measured every two seconds. Even if the test dies, it ends within half an hour.
fn launch(framework: &mut Framework<'_>, name: &str, mut spec: Value) -> TaskId {
    spec["activeDeadlineSeconds"] = json!(1800);
    let (id, mut envelope) = envelope(name, spec, "");
    let flags = [("volume-stats-agg-period".to_owned(), "2s".to_owned())].into();
    envelope.settings = EncodedKubeletConfig { generation: 1, flags, ..<_>::default() };
    framework.launch_data(&id, envelope.encode(SecretPolicy::Refuse).unwrap());
    id
}

/// Returns the `/tmp` of the container `main`. A long load may take any time, as long as it makes progress.
fn wait_until_done(machine: &Machine, framework: &mut Framework<'_>, pod: &str) -> PathBuf {
    let files = PathBuf::from(format!("/proc/{}/root/tmp", machine.wait_for_container(pod, "main").pid));
    let mut seen = String::new();
    while !seen.ends_with("done\n") {
        seen = wait_for(&format!("pod {pod} to get further than {:?}", seen.lines().last()), || {
            framework.poll();
            fs::read_to_string(files.join("progress")).ok().filter(|progress| *progress != seen)
        });
    }
    files
}

/// Rotation should keep five files of about 10 MiB. A file overshoots by what is printed between two checks.
fn wait_for_small_logs(machine: &Machine, pod: &str) {
    let folder = root(machine).join(format!("log/pods/default_{pod}_uid-{pod}/main"));
    wait_for(&format!("the logs of {pod} to be rotated"), || {
        let files = fs::read_dir(&folder).unwrap().flatten();
        let sizes = Vec::from_iter(files.filter_map(|file| Some(file.metadata().ok()?.len() >> 20)));
        if (2..=5).contains(&sizes.len()) && sizes.iter().sum::<u64>() < 400 { Ok(()) } else { Err(sizes) }
    });
}
