//! `mesolet run` of a one-container pod, beside bare Docker API calls that run the same two containers.
//!
//! The two sides take turns on the host's Docker, so that a change in the machine's load falls on both. The only
//! argument is the number of rounds. This program only waits, so it needs no optimised build; `MESOLET_BIN` does.

#![allow(clippy::unwrap_used, reason = "a failure here is a failed benchmark")]

use std::io::Read;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{env, fs};

use mesolet_integration::http::{self, Reply};
use mesolet_integration::{IMAGE, Machine};
use serde_json::{Value, json};

const DOCKER: &str = "/var/run/docker.sock";
const DEFAULT_ROUNDS: usize = 21;
const GREETING: &str = "hello";

struct Times {
    first_output: Duration,
    whole: Duration,
}

fn main() {
    let rounds = env::args().skip(1).find_map(|arg| arg.parse().ok()).unwrap_or(DEFAULT_ROUNDS).max(1);
    let machine = Machine::on_host();
    let pause = find_pause_image(&machine);
    let manifest = machine.write("pod.yaml", pod(&["echo", GREETING]));
    run_bare(&machine, &pause);

    let (mut bare, mut mesolet) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        // Docker finishes some work after it has answered, so neither side may always come second.
        for bare_turn in [round % 2 == 0, round % 2 == 1] {
            if bare_turn {
                bare.push(run_bare(&machine, &pause));
            } else {
                mesolet.push(run_mesolet(&machine, &manifest));
            }
        }
    }
    machine.assert_clean();

    let info = docker("GET", "/info", &Value::Null).json();
    let text = |key: &str| info[key].as_str().unwrap_or("?").to_owned();
    println!("{rounds} rounds; {} cpus; Docker {} on {}", info["NCPU"], text("ServerVersion"), text("Driver"));
    println!("{:<20}{:>22}{:>22}{:>8}", "ms: median (range)", "bare Docker", "mesolet run", "ratio");
    report("first output", &bare, &mesolet, |times| times.first_output);
    report("whole command", &bare, &mesolet, |times| times.whole);
}

fn report(name: &str, bare: &[Times], mesolet: &[Times], pick: fn(&Times) -> Duration) {
    let summarise = |all: &[Times]| {
        let mut ms: Vec<f64> = all.iter().map(|times| pick(times).as_secs_f64() * 1000.0).collect();
        ms.sort_by(f64::total_cmp);
        let median = f64::midpoint(ms[(ms.len() - 1) / 2], ms[ms.len() / 2]);
        (median, format!("{median:.0} ({:.0}-{:.0})", ms[0], ms[ms.len() - 1]))
    };
    let (bare, mesolet) = (summarise(bare), summarise(mesolet));
    println!("{name:<20}{:>22}{:>22}{:>8.2}", bare.1, mesolet.1, mesolet.0 / bare.0);
}

fn pod(command: &[&str]) -> String {
    let spec = json!({
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [{"name": "app", "image": IMAGE, "command": command}],
    });
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bench"}, "spec": spec}).to_string()
}

/// Also mesolet's warm-up: its first run on a machine imports that image.
fn find_pause_image(machine: &Machine) -> Value {
    let run = machine.spawn_run(&pod(&["sh", "-c", "echo up; exec sleep 600"]), &["--runtime", "docker"]);
    run.wait_for_stdout("up");
    let sandbox = machine.containers().into_iter().find(|container| container.sandbox).unwrap();
    let image = docker("GET", &format!("/containers/{}/json", sandbox.id), &Value::Null).json()["Image"].take();
    run.press_ctrl_c();
    run.wait().expect_code(130);
    image
}

fn run_mesolet(machine: &Machine, manifest: &Path) -> Times {
    let log = machine.dir().join("logs/last-run.err");
    let mut command = machine.mesolet(&["run", "--runtime", "docker"]);
    command.arg(manifest).stdout(Stdio::piped()).stderr(fs::File::create(log).unwrap());
    let start = Instant::now();
    let mut child = command.spawn().unwrap();
    let first_output = read_greeting(child.stdout.take().unwrap(), start);
    assert!(child.wait().unwrap().success());
    Times { first_output, whole: start.elapsed() }
}

fn run_bare(machine: &Machine, pause_image: &Value) -> Times {
    let parent = format!("{}/foreign", machine.cgroup_root());
    let launch = |config: Value| {
        let id = docker("POST", "/containers/create", &config).json()["Id"].as_str().unwrap().to_owned();
        docker("POST", &format!("/containers/{id}/start"), &Value::Null);
        id
    };
    let start = Instant::now();
    let sandbox = launch(json!({"Image": pause_image, "HostConfig": {"CgroupParent": parent, "IpcMode": "shareable"}}));
    let shared = format!("container:{sandbox}");
    let host_config = json!({"CgroupParent": parent, "NetworkMode": shared, "IpcMode": shared});
    let app = launch(json!({"Image": IMAGE, "Cmd": ["echo", GREETING], "HostConfig": host_config}));
    let (_, output) =
        http::open(DOCKER, "GET", &format!("/containers/{app}/logs?stdout=1&follow=1"), &[], b"").unwrap();
    let first_output = read_greeting(output, start);
    assert_eq!(docker("POST", &format!("/containers/{app}/wait"), &Value::Null).json()["StatusCode"], 0);
    docker("POST", &format!("/containers/{sandbox}/stop"), &Value::Null);
    for id in [app, sandbox] {
        docker("DELETE", &format!("/containers/{id}"), &Value::Null);
    }
    Times { first_output, whole: start.elapsed() }
}

/// Reads to the end, and returns when the first byte came.
fn read_greeting(mut output: impl Read, start: Instant) -> Duration {
    let mut bytes = vec![0];
    output.read_exact(&mut bytes).expect("the container printed nothing");
    let first = start.elapsed();
    output.read_to_end(&mut bytes).unwrap();
    assert!(String::from_utf8_lossy(&bytes).contains(GREETING));
    first
}

fn docker(method: &str, path: &str, body: &Value) -> Reply {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    http::request(DOCKER, method, path, &[("Content-Type", "application/json")], body.as_bytes())
        .and_then(Reply::ok)
        .unwrap()
}
