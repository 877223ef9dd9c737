//! A new scheduler upgrades running executors to its binary and settings.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{fs, thread};

use mesolet_integration::*;
use serde_json::{Value, json};

use super::{LISTEN, Scheduler, executors, sleeper};

/// A copy of a program, with another name and hash. Another process writes it, so that no fork of this one holds it
/// open.
fn variant(machine: &Machine, of: &Path, name: &str) -> (PathBuf, String) {
    let path = machine.dir().join(name);
    let script = r#"cp "$1" "$2.new" && echo "$2" >>"$2.new" && mv "$2.new" "$2""#;
    machine.output(machine.command("sh").args(["-c", script, "sh"]).arg(of).arg(&path)).success();
    let sha256 = sha256(machine, &path);
    (path, sha256)
}

fn sha256(machine: &Machine, path: &Path) -> String {
    machine.output(machine.command("sha256sum").arg(path)).success().stdout[..64].to_owned()
}

/// With no `--executor-path` among the flags, the scheduler serves its own binary to the agents.
fn start<'m>(machine: &'m Machine, mesos: &Mesos, program: &Path, flags: &[&str]) -> Scheduler<'m> {
    fs::create_dir_all(machine.dir().join("pods")).unwrap();
    let mut command = machine.mesos_client(program);
    command.args(["scheduler", "--master", mesos.master(), "--pods", "pods", "--state-dir", "state"]).args(flags);
    let process = machine.spawn(command);
    process.wait_until("a subscription", || http::get(LISTEN, "/readyz").is_ok_and(|reply| reply.status == 200));
    Scheduler { machine, process }
}

fn stop(scheduler: Scheduler) {
    scheduler.process.signal(Signal::SIGTERM);
    scheduler.process.wait().success();
}

/// The view of the agents, once all are in this state.
#[track_caller]
fn rollout(address: &str, state: &str) -> Vec<Value> {
    wait_for(&format!("the rollout to be {state}"), || {
        let reply =
            http::get(address, "/api/v1/agents").and_then(http::Reply::ok).map_err(|error| error.to_string())?;
        let agents = reply.json().as_array().unwrap().clone();
        let all = !agents.is_empty() && agents.iter().all(|agent| agent["rollout"] == state);
        if all { Ok(agents) } else { Err(reply.text()) }
    })
}

/// Waits until there is just one.
fn only(machine: &Machine, role: &str) -> ProcessInfo {
    wait_for(&format!("one {role}"), || {
        let mut all = machine.processes();
        all.retain(|it| it.has_arg(&format!("--role={role}")));
        if all.len() == 1 { Ok(all.remove(0)) } else { Err(all) }
    })
}

fn binary_size(process: &ProcessInfo) -> u64 {
    fs::metadata(format!("/proc/{}/exe", process.pid)).map_or(0, |file| file.len())
}

#[test]
fn an_executor_upgrades_in_place_or_rolls_back() {
    let machine = Machine::start(Runtime::Cri);
    let mesos = machine.start_mesos(&[]);
    let (old, (new, new_sha256)) = (machine.binary(), variant(&machine, &machine.binary(), "new"));
    let installed = |path: &Path| format!("--executor-path={}", path.display());
    let scheduler = start(&machine, &mesos, &old, &[&installed(&old)]);
    // The probe would not pass again, and the next settings allow no pod the host's network.
    let probe = json!({"exec": {"command": ["mkdir", "/probed"]}, "periodSeconds": 1, "failureThreshold": 10000});
    scheduler.add("web", json!({"hostNetwork": true, "containers": [{"readinessProbe": probe}]}));
    let task = scheduler.wait_for("web", "/task/healthy", true)["task"]["id"].clone();
    assert_eq!(rollout(LISTEN, "current")[0]["executorSha256"], sha256(&machine, &old));
    let (containers, child) = (machine.containers(), only(&machine, "child"));

    machine.step("an installed binary with the wrong hash blocks the upgrade");
    // The scheduler is new, and the agent's package is not.
    stop(scheduler);
    let scheduler = start(&machine, &mesos, &new, &[&installed(&old)]);
    let blocked = &rollout(LISTEN, "blocked")[0]["rolloutDetail"];
    assert!(blocked.as_str().unwrap().ends_with(&format!("the scheduler wants {new_sha256}")), "{blocked}");
    assert_eq!(only(&machine, "child"), child);

    machine.step("a fetched binary replaces the child and the warden, and the pod stays healthy");
    stop(scheduler);
    mesos.drop_calls_if_local("MESSAGE", 2);
    let flags = ["--executor-suicide-timeout=7h", "--host-network-sources=file", "--pod-logs-dir=/var/log/other"];
    let scheduler = start(&machine, &mesos, &new, &flags);
    let agent = rollout(LISTEN, "needsRestart").remove(0);
    assert_eq!(agent["executorSha256"], new_sha256);
    assert_eq!(agent["executorVersion"], env!("CARGO_PKG_VERSION"));
    assert_eq!(agent["rolloutDetail"], "it keeps its own --pod-logs-dir until it exits");
    let (upgraded, size) = (only(&machine, "child"), new.metadata().unwrap().len());
    assert!(upgraded.has_arg("--suicide-timeout=7h") && binary_size(&upgraded) == size, "{upgraded:?}");
    wait_for("the new program's warden", || binary_size(&only(&machine, "warden")) == size);
    assert_eq!(scheduler.wait_for("web", "/task/healthy", true)["task"]["id"], task);

    machine.step("a binary that exits at once is rolled back");
    // The new binary exits with 0, which from a working child means that the executor is done.
    stop(scheduler);
    let (quitter, quitter_sha256) = variant(&machine, Path::new("/bin/true"), "quitter");
    let flags = [&installed(&quitter), "--executor-sha256", &quitter_sha256, "--cluster-dns=10.9.9.9"];
    let scheduler = start(&machine, &mesos, &new, &flags);
    let agent = rollout(LISTEN, "rolledBack").remove(0);
    assert!(agent["rolloutDetail"].as_str().unwrap().starts_with("the new child ended with exit code 0"), "{agent}");
    assert_eq!((only(&machine, "child").args, &agent["executorSha256"]), (upgraded.args, &json!(new_sha256)));
    assert_eq!(machine.containers(), containers);

    machine.step("the rolled-back executor runs new pods with its old settings");
    scheduler.add("late", sleeper());
    assert_eq!(scheduler.wait_until_running("late")["task"]["executor"], agent["executor"]);
    let resolver = machine.exec(&machine.wait_for_container("late", "main"), "cat /etc/resolv.conf").success().stdout;
    assert!(!resolver.contains("10.9.9.9"), "the settings are rolled back too");
    assert_eq!((mesos.tasks().len(), executors(&mesos).len()), (2, 1));
    assert_no_zombies(&machine);
}

fn assert_no_zombies(machine: &Machine) {
    wait_for("no zombie below the executor", || {
        let executor = Vec::from_iter(machine.processes().into_iter().filter(|it| it.has_arg("executor")));
        let stats =
            fs::read_dir("/proc").unwrap().flatten().filter_map(|it| fs::read_to_string(it.path().join("stat")).ok());
        let zombies =
            Vec::from_iter(stats.filter(|stat| executor.iter().any(|it| stat.contains(&format!(") Z {} ", it.pid)))));
        if executor.len() == 3 && zombies.is_empty() { Ok(()) } else { Err((executor, zombies)) }
    });
}

#[test]
#[ignore = "make test-long"]
fn an_upgrade_is_rolled_back_if_the_new_child_hangs_or_crash_loops() {
    let machine = Machine::start(Runtime::Docker);
    let mesos = machine.start_mesos(&[]);
    let (old, (new, new_sha256)) = (machine.binary(), variant(&machine, &machine.binary(), "new"));
    let scheduler = start(&machine, &mesos, &old, &[]);
    scheduler.add("web", sleeper());
    scheduler.wait_until_running("web");
    let (containers, first) = (machine.containers(), only(&machine, "child"));
    let next = |former: &ProcessInfo| {
        wait_for("the next child", || Some(only(&machine, "child")).filter(|it| it.pid != former.pid))
    };
    let assert_rolled_back = |cause: &str| {
        let agent = rollout(LISTEN, "rolledBack").remove(0);
        assert!(agent["rolloutDetail"].as_str().unwrap().contains(cause), "{agent}");
        assert_eq!(
            (&agent["executorSha256"], machine.containers()),
            (&json!(sha256(&machine, &old)), containers.clone())
        );
    };

    machine.step("a new child that hangs is rolled back");
    stop(scheduler);
    let scheduler = start(&machine, &mesos, &new, &["--upgrade-timeout=10s"]);
    next(&first).signal(Signal::SIGSTOP);
    assert_rolled_back("did not come up within --upgrade-timeout");

    machine.step("a new child that crash-loops is rolled back");
    stop(scheduler);
    let scheduler = start(&machine, &mesos, &new, &[]);
    assert_eq!(rollout(LISTEN, "current")[0]["executorSha256"], new_sha256);
    let mut child = only(&machine, "child");
    for _ in 0..6 {
        child.signal(Signal::SIGKILL);
        child = next(&child);
    }
    assert_rolled_back("crashed 6 times within a minute");
    assert_no_zombies(&machine);

    machine.step("the new warden cleans up");
    stop(scheduler);
    assert_eq!(binary_size(&only(&machine, "warden")), new.metadata().unwrap().len());
    machine.processes().into_iter().find(|it| it.pid == child.parent).unwrap().signal(Signal::SIGKILL);
    machine.assert_clean();
}

#[test]
#[ignore = "make test-long"]
fn an_upgrade_under_fifty_serving_pods_drops_no_request_and_restarts_no_container() {
    const SCHEDULER: &str = "10.201.0.1:10251";
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(Runtime::Cri, 2, &[]);
    let container = json!({
        "sh": "mkdir /www; hostname >/www/index.html; exec httpd -f -p 8080 -h /www",
        "readinessProbe": {"tcpSocket": {"port": 8080}, "periodSeconds": 5, "timeoutSeconds": 10},
        "resources": {"requests": {"cpu": "10m", "memory": "8Mi"}},
    });
    let (labels, spec) = (json!({"app": "web"}), pod("web", json!({"containers": [container]}))["spec"].take());
    cluster.apply(json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"},
        "spec": {"replicas": 50, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    }));
    cluster.apply(json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"},
        "spec": {"type": "NodePort", "selector": labels, "ports": [{"port": 8080, "nodePort": 30080}]},
    }));
    for ready in [10, 20, 30, 40, 50] {
        wait_for("pods to be ready", || {
            cluster.get("deployment/web")["status"]["readyReplicas"].as_u64() >= Some(ready)
        });
    }
    let request = |agent: &str| http::get(&format!("{agent}:30080"), "/").and_then(http::Reply::ok).map(|it| it.text());
    for agent in ["10.201.0.2", "10.201.0.3"] {
        let mut answered = std::collections::BTreeSet::new();
        wait_for("every pod to answer", || {
            (0..50).map(|_| request(agent).map(|name| answered.insert(name))).all(|it| it.is_ok())
                && answered.len() == 50
        });
    }
    // The conditions have the times of their last changes, and so show a pod that was not ready for a moment.
    let pods = || {
        let brief = |pod: Value| {
            json!([pod["metadata"]["uid"], pod["status"]["containerStatuses"], pod["status"]["conditions"]])
        };
        Vec::from_iter(cluster.list("pods -l app=web").into_iter().map(brief))
    };
    let (before, old) = (pods(), rollout(SCHEDULER, "current"));

    let (done, served) = (AtomicBool::new(false), AtomicU64::new(0));
    let (new, dropped) = thread::scope(|scope| {
        let client = |agent| {
            let mut dropped = Vec::new();
            while !done.load(Relaxed) {
                dropped.extend(request(agent).inspect(|_| _ = served.fetch_add(1, Relaxed)).err());
                thread::sleep(std::time::Duration::from_millis(10));
            }
            dropped
        };
        let clients = ["10.201.0.2", "10.201.0.3"].map(|agent| scope.spawn(move || client(agent)));
        let upgrade = scope.spawn(|| {
            // As a package manager does, to the file that the scheduler and the agents share.
            let path = PathBuf::from(
                cluster.mesos("GET_EXECUTORS")["executors"][0]["executor_info"]["command"]["value"].as_str().unwrap(),
            );
            let sha256 = variant(&machine, &path, path.to_str().unwrap()).1;
            cluster.stop("scheduler");
            cluster.start("scheduler");
            wait_for("both executors to be new", || {
                rollout(SCHEDULER, "current").iter().all(|it| it["executorSha256"] == sha256)
            });
            let so_far = served.load(Relaxed);
            wait_for("more requests", || served.load(Relaxed) > so_far + 200);
            rollout(SCHEDULER, "current")
        });
        let new = upgrade.join();
        done.store(true, Relaxed);
        (new.unwrap(), Vec::from_iter(clients.into_iter().flat_map(|client| client.join().unwrap())))
    });
    println!("{} requests were served", served.into_inner());
    assert!(dropped.is_empty(), "{dropped:?}");
    assert_eq!(new.len(), 2);
    for (old, new) in old.iter().zip(&new) {
        assert!(old["executor"] == new["executor"] && old["executorSha256"] != new["executorSha256"], "{old} {new}");
    }
    assert_eq!(pods(), before);
    cluster.assert_tasks_match_pods();
}
