//! Badly behaved, unprivileged pods under a real executor, beside one that serves.
//!
//! - `pods`: what each does; `share`: the limits on the executor and the node; `client`: the serving pod's client.
//! - `crashes`: pods whose handling crashes the executor.

mod client;
pub(crate) mod crashes;
mod pods;
mod share;

use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use mesolet_contract::{KubeletSettings, Secrets, TaskId};
use mesolet_integration::{Machine, Runtime, Signal, on_both_runtimes, wait_for};
use mesolet_proto::v1::TaskState::{TaskFailed, TaskKilled, TaskRunning};
use serde_json::{Value, json};

use self::client::Client;
use self::pods::Size;
use self::share::Share;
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
fn an_image_with_a_label_as_large_as_the_executors_share_is_refused() {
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
    let share = Share::impose(&machine);
    let huge = launch(&mut framework, "huge", json!({"containers": [{"image": image, "imagePullPolicy": "Never"}]}));
    wait_for("the refusal", || {
        share.assert_kept();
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
    let share = Share::impose(machine);
    let outside = machine.write("outside/file", "not the pod's");

    let pods = pods::all(size, outside.parent().unwrap());
    let tasks = Vec::from_iter(pods.into_iter().map(|(name, spec)| (name, launch(&mut framework, name, spec))));
    for (name, task) in &tasks {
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
            framework.listen();
            let mut entries = fs::read_dir(root(machine).join("pods")).unwrap().flatten();
            entries.all(|entry| !entry.file_name().to_string_lossy().ends_with(task.uid().as_str()))
        });
        println!("{name}: its task ended after {stopped:.0?}, and its files were gone after {:.0?}", killed.elapsed());
        share.assert_kept();
    }
    let last_words = launch(&mut framework, "last-words", pods::last_words());
    assert!(framework.wait_for(&last_words, TaskFailed).message.contains("exited with code 3"));
    let crowd = Vec::from_iter((0..101).map(|number| json!({"name": format!("c{number}"), "image": "absent"})));
    let crowd = launch(&mut framework, "crowd", json!({"containers": crowd}));
    assert!(framework.wait_for(&crowd, TaskFailed).message.contains("TooManyContainers"));

    client.assert_nothing_was_dropped();
    share.assert_kept();
    assert_eq!((running(machine, "serving"), process(machine, "child", None)), (containers, child));
    assert_eq!(fs::read_to_string(outside).unwrap(), "not the pod's");
    supervisor(machine).signal(Signal::SIGTERM);
    framework.wait_for(&serving, TaskKilled);
    share.remove();
    machine.assert_clean();
}

/// Volumes are measured all the time. Whatever becomes of the test, no pod runs for more than half an hour.
fn launch(framework: &mut Framework<'_>, name: &str, mut spec: Value) -> TaskId {
    spec["activeDeadlineSeconds"] = json!(1800);
    let (id, mut envelope) = envelope(name, spec, "");
    let flags = [("volume-stats-agg-period".to_owned(), "2s".to_owned())].into();
    envelope.settings = KubeletSettings { generation: 1, flags };
    framework.launch_data(&id, envelope.encode(Secrets::Refuse).unwrap());
    id
}

/// Returns the `/tmp` of the container `main`. A long load may take any time, as long as it makes progress.
fn wait_until_done(machine: &Machine, framework: &mut Framework<'_>, pod: &str) -> PathBuf {
    let files = PathBuf::from(format!("/proc/{}/root/tmp", machine.wait_for_container(pod, "main").pid));
    let mut seen = String::new();
    while !seen.ends_with("done\n") {
        seen = wait_for(&format!("pod {pod} to get further than {:?}", seen.lines().last()), || {
            framework.listen();
            fs::read_to_string(files.join("progress")).ok().filter(|progress| *progress != seen)
        });
    }
    files
}

/// Five files of about 10 MiB are due. A file overshoots by what is printed between two checks.
fn wait_for_small_logs(machine: &Machine, pod: &str) {
    let folder = root(machine).join(format!("log/pods/default_{pod}_uid-{pod}/main"));
    wait_for(&format!("the logs of {pod} to be rotated"), || {
        let files = fs::read_dir(&folder).unwrap().flatten();
        let sizes = Vec::from_iter(files.filter_map(|file| Some(file.metadata().ok()?.len() >> 20)));
        if (2..=5).contains(&sizes.len()) && sizes.iter().sum::<u64>() < 400 { Ok(()) } else { Err(sizes) }
    });
}
