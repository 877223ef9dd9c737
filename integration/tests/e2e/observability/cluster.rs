//! One cluster, with a pod for each reason not to run.

use mesolet_integration::{Cluster, Machine, Runtime, pod, wait_for};
use serde_json::{Value, json};

use super::{Operator, unhealthy_pods};

const BOTH_EXECUTORS: &str = concat!("2 of version ", env!("CARGO_PKG_VERSION"));

#[test]
fn why_and_status_explain_a_clusters_pods() {
    let machine = Machine::without_runtime();
    let flags = [
        "--arg=agent=--resources=cpus:2;mem:2048",
        "--arg=scheduler=--unmanaged-ports=8000-8999",
        "--arg=master=--agent-ping-timeout=3secs",
    ];
    let cluster = machine.start_cluster(Runtime::Cri, 2, &flags);
    let operator = Operator { machine: &machine, kubeconfig: Some(cluster.kubeconfig()) };
    let on = |node: &str, mut spec: Value| {
        spec["nodeSelector"] = json!({"kubernetes.io/hostname": node});
        spec
    };
    let mut pods = vec![
        pod("stranded", on("agent-2", json!({"containers": [{}]}))),
        pod("healthy", on("agent-1", json!({"containers": [{}]}))),
        pod("huge", json!({"containers": [{"resources": {"requests": {"cpu": "64"}}}]})),
        pod("port", json!({"containers": [{"ports": [{"containerPort": 80, "hostPort": 80}]}]})),
        pod("selective", json!({"nodeSelector": {"k8s.mesosphere.io/attribute-rack": "b"}, "containers": [{}]})),
        pod(
            "imageless",
            on("agent-1", json!({"containers": [{"image": "localhost/absent:1", "imagePullPolicy": "Never"}]})),
        ),
        pod("gated", json!({"schedulingGates": [{"name": "example.com/wait"}], "containers": [{}]})),
        pod("done", on("agent-1", json!({"restartPolicy": "Never", "containers": [{"sh": "exit 9"}]}))),
    ];
    pods.extend(unhealthy_pods().map(|(name, spec)| pod(name, on("agent-1", spec))));
    cluster.apply(json!({"apiVersion": "v1", "kind": "List", "items": pods}));

    operator.check_why(
        "huge",
        "too-large",
        "needs 64 cpus; the largest agent has 2",
        "Lower resources.requests.cpu below 2",
    );
    operator.check_why("port", "port-not-offered", "host port 80; agents offer", "--unmanaged-ports 80");
    operator.check_why("selective", "selector", "attribute-rack=b", "--attributes=rack:b");
    operator.check_why("gated", "gated", "example.com/wait", "schedulingGates");
    operator.wait_for_text(&["why", "stranded"], &["it runs on agent-2, and is ready [running]"]);
    // An executor names its version only once it has hashed its program.
    operator.wait_for_text(&["status"], &[BOTH_EXECUTORS]);
    cluster.stop("agent-2/agent");

    operator.check_why("imageless", "image-missing", "localhost/absent:1", "mesolet local load");
    operator.check_why(
        "crashing",
        "crash-loop",
        "keeps exiting with code 3",
        "kubectl logs -n default crashing -c main",
    );
    operator.check_why("unready", "probe-failing", "fails its readiness probe: not today", "readinessProbe");
    operator.check_why("unlive", "probe-failing", "is killed by its liveness probe", "livenessProbe");
    operator.check_why("greedy", "out-of-memory", "memory limit of 32Mi", "Raise resources.limits.memory");
    operator.check_why("pod/done", "container-failed", "exited with code 9", "kubectl logs");
    machine.check("the timeline joins its sources in order", || check_timeline(&operator));
    machine.step("the stopped agent becomes unreachable");
    operator.why("default/stranded", "agent-unreachable", "agent-2 is unreachable", "MARK_AGENT_GONE");

    machine.step("another framework holds all offers");
    let hoarder = hoard_offers(&cluster);
    cluster.apply(pod("starved", json!({"containers": [{}]})));
    operator.check_why("starved", "no-offers", "", "Other frameworks hold offers");
    machine.check("status sums up the pods, the agents and their resources", || check_status(&operator, &cluster));
    drop(hoarder);
    operator.wait_for_text(&["why", "starved"], &["[running]"]);

    machine.step("pods that their node cannot take");
    let on_port = |port| json!({"containers": [{"ports": [{"containerPort": 80, "hostPort": port}]}]});
    cluster.apply(pod("reserved", on_port(10250)));
    cluster.apply(pod(
        "rejected",
        json!({"nodeName": "agent-1", "containers": [{"resources": {"requests": {"cpu": "64"}}}]}),
    ));
    operator.check_why("reserved", "port-reserved", "port 10250 for the kubelet", "another hostPort");
    operator.check_why("rejected", "refused", "does not fit agent-1 (OutOfcpu)", "nodeName");

    machine.check("why suggests names for an unknown pod", || {
        let unknown = operator.run(&["why", "un"]).expect_code(1).stderr;
        assert!(
            unknown.contains("no pod default/un; did you mean") && unknown.contains("default/unready"),
            "{unknown}"
        );
    });
    machine.check("why and status outlast the scheduler", || restart_scheduler(&operator, &cluster));
}

fn check_timeline(operator: &Operator) {
    let expected = ["cluster Created", "scheduler Launched", "task TASK_STARTING", "kubelet Started"];
    let why = wait_for("the whole timeline", || {
        let why = operator.json(&["why", "healthy"]);
        let entries = why["timeline"].as_array().unwrap().iter();
        let mut shown = Vec::from_iter(entries.map(|it| format!("{} {}", it["source"], it["reason"]).replace('"', "")));
        shown.retain(|line| expected.contains(&line.as_str()));
        let timed = why["pod"]["start"].as_object().unwrap().values().all(Value::is_f64);
        if shown == expected && timed && why["pod"]["cause"] == "running" { Ok(why) } else { Err(shown) }
    });
    assert_eq!(why["pod"]["fixes"], json!([]));
}

/// Subscribes a framework that holds every offer, until the result is dropped.
fn hoard_offers(cluster: &Cluster) -> impl Sized + use<> {
    let stream = cluster.subscribe("hoarder");
    wait_for("the hoarder to hold an offer", || {
        let frameworks = cluster.mesos("GET_FRAMEWORKS")["frameworks"].take();
        frameworks
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["framework_info"]["name"] == "hoarder" && it["offers"][0].is_object())
    });
    stream
}

fn check_status(operator: &Operator, cluster: &Cluster) {
    // Six pods and the executor, and not the pod that is done.
    let cpus = json!({"total": 2.0, "mesolet": 0.16, "others": 0.0, "free": 1.84});
    let pods = json!({"unreachable": 1, "failing": 4, "pending": 4, "unready": 1, "running": 1, "failed": 1});
    let status = wait_for("the totals", || match operator.json(&["status"]) {
        status if status["pods"] == pods && status["resources"]["cpus"] == cpus => Ok(status),
        status => Err(status.to_string()),
    });
    assert_eq!(status["agentStates"], json!({"active": 1, "unreachable": 1}));
    let frameworks = cluster.mesos("GET_FRAMEWORKS")["frameworks"].take();
    let mut infos = frameworks.as_array().unwrap().iter().map(|it| &it["framework_info"]);
    let info = infos.find(|info| info["id"]["value"] == status["framework"]["id"]).unwrap();
    assert_eq!([&info["hostname"], &info["webui_url"]], ["control", "http://10.201.0.1:10251/"]);
    let words =
        ["Leader     control", "agent-1  active       6     [#.........] 0.16/2", "default/huge", "needs 64 cpus"];
    operator.wait_for_text(&["status"], &[BOTH_EXECUTORS]);
    println!("{}", operator.wait_for_text(&["status"], &words));
}

fn restart_scheduler(operator: &Operator, cluster: &Cluster) {
    let watch = operator.machine.spawn(operator.command(&["status", "--watch", "--interval=200ms", "-o=json"]));
    let leader_since = || {
        let lines = watch.stdout();
        let last = lines.lines().rev().find_map(|line| serde_json::from_str::<Value>(line).ok())?;
        Some(last["leader"]["since"].clone())
    };
    let first = wait_for("a first line", leader_since);
    cluster.stop("scheduler");
    watch.wait_for_stderr("the last leader was on control");
    assert!(
        operator.run(&["status"]).expect_code(1).stderr.contains("no scheduler answers at http://10.201.0.1:10251")
    );
    assert!(operator.why("crashing", "crash-loop", "code 3", "kubectl logs").contains("history are missing"));
    operator.why("huge", "no-scheduler", "needs 64 cpus", "start one");

    cluster.start("scheduler");
    watch.wait_until("the new leader", || leader_since().is_some_and(|since| since != first));
    // With no kubeconfig, `why` has only what the new scheduler knows.
    operator
        .wait_for_text(&["why", "unready", "--scheduler=10.201.0.1:10251"], &["[probe-failing]", "give --kubeconfig"]);
    operator.wait_for_text(&["why", "done", "--scheduler=10.201.0.1:10251"], &["exited with code 9"]);
}
