//! LoadBalancer Services on two agents, reached from outside the cluster.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use mesolet_contract::annotations::AGENT_ID;
use mesolet_integration::{Cluster, IMAGE, Machine, NetworkNamespace, Runtime, http, pod, wait_for};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{echo_server, sh};

const FIRST: &str = "10.201.0.2";
const SECOND: &str = "10.201.0.3";
/// The test's own address, as the agents see it.
const CLIENT: &str = "10.201.0.254";

/// Applies a Service for the pod `backend`, with these TCP ports and the further fields of `spec`.
fn apply(cluster: &Cluster, name: &str, ports: &[u16], spec: Value) {
    let ports = ports.iter().map(|port| json!({"name": format!("p{port}"), "port": port, "targetPort": 8080}));
    let mut all = json!({"type": "LoadBalancer", "selector": {"app": "backend"}, "ports": Value::from_iter(ports),
        "allocateLoadBalancerNodePorts": false});
    spec.as_object().unwrap().iter().for_each(|(key, value)| all[key] = value.clone());
    cluster.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": all}));
}

#[track_caller]
fn wait_for_addresses(cluster: &Cluster, name: &str, expected: &[&str]) {
    wait_for(&format!("{name} to list {expected:?}"), || {
        let status = cluster.get(&format!("service/{name}"))["status"].take();
        let listed = status["loadBalancer"]["ingress"].as_array().into_iter().flatten().map(|it| &it["ip"]);
        if listed.eq(expected.iter().copied()) { Ok(()) } else { Err(status.to_string()) }
    });
}

#[track_caller]
fn wait_for_refusal(cluster: &Cluster, name: &str, cause: &str) {
    wait_for(&format!("an event on {name} that says {cause:?}"), || {
        let mut events = cluster.list("events");
        events.retain(|it| it["involvedObject"]["name"] == name && it["reason"] == "LoadBalancerRefused");
        let messages = Vec::from_iter(events.iter().map(|it| it["message"].to_string()));
        if messages.iter().any(|message| message.contains(cause)) { Ok(()) } else { Err(messages) }
    });
}

/// The live tasks of a Service.
fn tasks(cluster: &Cluster, name: &str) -> Vec<Value> {
    let mut tasks = cluster.mesos("GET_TASKS")["tasks"].as_array().cloned().unwrap_or_default();
    tasks.retain(|task| task["labels"]["labels"][0]["value"] == format!("default/{name}"));
    tasks
}

/// The client's address as the backend sees it.
#[track_caller]
fn fetch(address: &str, port: u16) -> String {
    let reply = wait_for(&format!("{address}:{port} to answer"), || http::get(&format!("{address}:{port}"), "/"));
    reply.text().trim().strip_prefix("backend ").unwrap().to_owned()
}

fn connect(address: &str, port: u16) -> Result<(), ErrorKind> {
    let address = format!("{address}:{port}").parse().unwrap();
    TcpStream::connect_timeout(&address, Duration::from_secs(1)).map(drop).map_err(|error| error.kind())
}

#[track_caller]
fn wait_until_closed(address: &str, port: u16) {
    wait_for(&format!("{address}:{port} to close"), || connect(address, port) == Err(ErrorKind::ConnectionRefused));
}

fn agent_addresses(cluster: &Cluster) -> [String; 2] {
    ["agent-1", "agent-2"].map(|agent| cluster.host(agent).address.clone())
}

/// Starts the pod `backend` on `agent-1`, and the Service `front` on its port 80.
fn start_backend(cluster: &Cluster) -> Value {
    let mut backend = pod("backend", json!({"nodeName": "agent-1", "containers": [{"sh": echo_server("backend")}]}));
    backend["metadata"]["labels"] = json!({"app": "backend"});
    cluster.apply(backend);
    let port =
        |protocol: &str| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": 80, "targetPort": 8080});
    apply(cluster, "front", &[], json!({"ports": [port("TCP"), port("UDP")]}));
    wait_for_addresses(cluster, "front", &agent_addresses(cluster).each_ref().map(String::as_str));
    cluster.wait_for_condition("pod/backend", "Ready")
}

/// For a test that owns a cluster of two agents.
pub(crate) fn check_tcp_and_udp(machine: &Machine, cluster: &Cluster) {
    machine.check("a LoadBalancer Service answers TCP and UDP on every agent, until it is deleted", || {
        let server =
            NetworkNamespace::of_pod(&start_backend(cluster)).enter(|| UdpSocket::bind("0.0.0.0:8080").unwrap());
        server.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        wait_for("an event", || cluster.list("events").iter().any(|it| it["reason"] == "EnsuredLoadBalancer"));
        let addresses = agent_addresses(cluster);
        let addresses = addresses.each_ref().map(String::as_str);
        for address in addresses {
            assert_ne!(fetch(address, 80), CLIENT);
            let client = UdpSocket::bind("0.0.0.0:0").unwrap();
            client.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
            client.connect((address, 80)).unwrap();
            wait_for("an answer over UDP", || {
                client.send(b"?")?;
                server.send_to(b"!", server.recv_from(&mut [0])?.1)?;
                client.recv(&mut [0])
            });
        }
        cluster.kubectl(&["delete", "service/front", "pod/backend", "--wait=false"]);
        wait_for("the Service's tasks to end", || tasks(cluster, "front").is_empty());
        assert_eq!(addresses.map(|address| connect(address, 80)), [Err(ErrorKind::ConnectionRefused); 2]);
    });
}

#[test]
#[ignore = "make test-long"]
fn load_balancers_follow_their_services_and_survive_restarts() {
    let machine = Machine::without_runtime();
    let settings = format!("--arg=scheduler=--settings={}", machine.write("settings.yaml", "{}").display());
    let cluster = &machine.start_cluster(Runtime::Docker, 2, &[&settings, "--arg=scheduler=--leader-elect=false"]);
    let restart_scheduler = |settings: &str| {
        cluster.stop("scheduler");
        machine.write("settings.yaml", settings);
        cluster.start("scheduler");
    };
    start_backend(cluster);
    machine.check("a pod reaches the addresses too, though it is the endpoint", || {
        for address in [FIRST, SECOND] {
            fetch(address, 80);
            let reply = cluster.kubectl(&["exec", "backend", "--", "timeout", "20", "wget", "-qO-", address]);
            assert!(reply.starts_with("backend"), "{reply}");
        }
    });
    machine.check("the policy Local lists only the endpoint's agent, and keeps the client's address", || {
        apply(cluster, "local", &[81], json!({"externalTrafficPolicy": "Local"}));
        wait_for_addresses(cluster, "local", &[FIRST]);
        assert_eq!(fetch(FIRST, 81), CLIENT);
        wait_until_closed(SECOND, 81);
        apply(cluster, "local", &[81], json!({"externalTrafficPolicy": "Local", "selector": {"app": "none"}}));
        cluster.wait_for_field("service/local", "/status/conditions/0/reason", "NoEndpoints");
    });
    machine.check("source ranges admit only their clients", || {
        apply(cluster, "private", &[82], json!({"loadBalancerSourceRanges": ["192.0.2.0/24"]}));
        wait_for_addresses(cluster, "private", &[FIRST, SECOND]);
        assert_eq!(connect(SECOND, 82), Err(ErrorKind::TimedOut));
        apply(cluster, "private", &[82], json!({"loadBalancerSourceRanges": [format!("{CLIENT}/32")]}));
        wait_for("the client to be admitted", || connect(SECOND, 82));
    });
    machine.check("the annotation, a cordon and the standard label each take an agent out", || {
        apply(cluster, "picky", &[83], json!({}));
        let selector = "k8s.mesosphere.io/load-balancer-selector";
        let exclude = "node.kubernetes.io/exclude-from-external-load-balancers";
        for (change, undo) in [
            (
                format!("annotate service/picky {selector}=kubernetes.io/hostname=agent-1"),
                format!("annotate service/picky {selector}-"),
            ),
            ("cordon agent-2".to_owned(), "uncordon agent-2".to_owned()),
            (format!("label node/agent-2 {exclude}="), format!("label node/agent-2 {exclude}-")),
        ] {
            cluster.kubectl(&Vec::from_iter(change.split(' ')));
            wait_for_addresses(cluster, "picky", &[FIRST]);
            if !change.starts_with("cordon") {
                wait_until_closed(SECOND, 83);
            }
            cluster.kubectl(&Vec::from_iter(undo.split(' ')));
            wait_for_addresses(cluster, "picky", &[FIRST, SECOND]);
        }
    });
    machine.check("a declared port is held from Mesos, until the Service changes its type", || {
        apply(cluster, "declared", &[31005], json!({}));
        wait_for_addresses(cluster, "declared", &[FIRST, SECOND]);
        let holds_port = |task: &Value| {
            task["resources"]
                .as_array()
                .unwrap()
                .iter()
                .any(|it| it["ranges"]["range"] == json!([{"begin": 31005, "end": 31005}]))
        };
        assert_eq!(Vec::from_iter(tasks(cluster, "declared").iter().map(holds_port)), [true; 2]);
        fetch(SECOND, 31005);
        apply(cluster, "declared", &[31005], json!({"type": "ClusterIP", "allocateLoadBalancerNodePorts": null}));
        wait_for("the port to be released", || tasks(cluster, "declared").is_empty());
        cluster.wait_for_field("service/declared", "/status", json!({"loadBalancer": {}}));
    });
    machine.check("a port of another Service, of Mesos or of the cluster is refused", || {
        apply(cluster, "node-port", &[], json!({"type": "NodePort", "allocateLoadBalancerNodePorts": null, "ports": [{"port": 1, "nodePort": 30099}]}));
        let refusals = [
            (80, "port 80/TCP is held by the Service default/front"),
            (30099, "is a node port of the Service default/node-port"),
            (5051, "reserved for the Mesos agent"),
            (6443, "reserved for the API server"),
            (8473, "reserved for VXLAN"),
            (32000, "Mesos does not offer port 32000"),
        ];
        refusals.iter().for_each(|(port, _)| apply(cluster, &format!("refused-{port}"), &[*port], json!({})));
        for (port, cause) in refusals {
            wait_for_refusal(cluster, &format!("refused-{port}"), cause);
            wait_for_addresses(cluster, &format!("refused-{port}"), &[]);
        }
    });
    machine.check("a Service does not lead to Mesos", || {
        let (master, _) = cluster.master().split_once(':').unwrap();
        let metadata = json!({"name": "relay", "labels": {"kubernetes.io/service-name": "relay"}});
        cluster.apply(json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata,
            "addressType": "IPv4", "ports": [{"name": "p89", "port": 5050}], "endpoints": [{"addresses": [master]}]}));
        apply(cluster, "relay", &[89], json!({"selector": null}));
        wait_for_addresses(cluster, "relay", &[FIRST, SECOND]);
        wait_for("the node itself to reach it", || cluster.host("agent-1").in_network(|| connect(FIRST, 89)));
        assert_eq!(connect(FIRST, 89), Err(ErrorKind::ConnectionRefused));
    });
    machine.check("a pod's host port and a Service's port keep out of each other's way", || {
        let with_port = |name, port: u16| {
            let containers = json!([{"ports": [{"containerPort": 1, "hostPort": port}]}]);
            cluster.apply(pod(
                name,
                json!({"nodeSelector": {"kubernetes.io/hostname": "agent-2"}, "containers": containers}),
            ));
        };
        with_port("blocked", 80);
        with_port("holder", 84);
        cluster.wait_for_condition("pod/holder", "Ready");
        apply(cluster, "late", &[84], json!({}));
        wait_for_refusal(cluster, "late", "on agent-2: port 84/TCP is a host port of the pod default/holder");
        wait_for_addresses(cluster, "late", &[FIRST]);
        wait_for("`why` to name the Service", || {
            let why = machine.output(machine.mesolet(&["why", "blocked", "--kubeconfig"]).arg(cluster.kubeconfig()));
            if why.stdout.contains("the Service default/front") { Ok(()) } else { Err(why) }
        });
        cluster.kubectl(&["delete", "pod", "holder", "blocked"]);
        wait_for_addresses(cluster, "late", &[FIRST, SECOND]);
    });
    machine.check("a program of the host keeps its port, though a served Service adds it or had it first", || {
        let listen =
            |port| cluster.host("agent-1").in_network(|| wait_for("the port", || TcpListener::bind(("0.0.0.0", port))));
        let reaches = |listener: &TcpListener| {
            listener.set_nonblocking(true).unwrap();
            connect(FIRST, listener.local_addr().unwrap().port()).is_ok() && listener.accept().is_ok()
        };
        let sshd = listen(22);
        apply(cluster, "greedy", &[85], json!({}));
        wait_for_addresses(cluster, "greedy", &[FIRST, SECOND]);
        cluster.stop("scheduler");
        apply(cluster, "greedy", &[22, 85], json!({"externalTrafficPolicy": "Local"}));
        wait_for("the node to see the change", || fetch(FIRST, 85) == CLIENT);
        wait_for("the host's program to be reached", || reaches(&sshd));
        cluster.start("scheduler");
        wait_for_refusal(cluster, "greedy", "on agent-1: a program of the host listens on port 22/TCP");
        wait_for_addresses(cluster, "greedy", &[FIRST]);
        assert_eq!(fetch(FIRST, 85), CLIENT, "the port that it had stays");
        apply(cluster, "greedy", &[85], json!({}));
        wait_for_addresses(cluster, "greedy", &[FIRST, SECOND]);
        let latecomer = listen(85);
        wait_for_addresses(cluster, "greedy", &[SECOND]);
        wait_for("the host's program to be reached", || reaches(&latecomer));
        drop(latecomer);
        wait_for_addresses(cluster, "greedy", &[FIRST, SECOND]);
    });
    machine.check("a restart of the scheduler or the child changes nothing, and lost rules come back", || {
        wait_for_addresses(cluster, "front", &[FIRST, SECOND]);
        let ids = || Vec::from_iter(tasks(cluster, "front").iter().map(|task| task["task_id"].to_string()));
        let before = (cluster.get("service/front"), ids());
        restart_scheduler("{}");
        cluster.host("agent-2").child().signal(Signal::SIGKILL);
        apply(cluster, "after", &[86], json!({}));
        wait_for("the new scheduler and child to serve a Service", || {
            assert_eq!(connect(SECOND, 80), Ok(()));
            connect(SECOND, 86)
        });
        assert_eq!((cluster.get("service/front"), ids()), before);
        cluster.on("agent-2", &["sh", "-ec", "nft delete $(nft list tables | grep load-balancers)"]).success();
        fetch(SECOND, 80);
    });
    machine.check("a Service keeps its port from a waiting pod through a restart, a death and a drain", || {
        let containers = json!([{"ports": [{"containerPort": 1, "hostPort": 80}]}]);
        cluster.apply(pod(
            "waiting",
            json!({"nodeSelector": {"kubernetes.io/hostname": "agent-2"}, "containers": containers}),
        ));
        let agent = json!({"value": cluster.get("node/agent-2")["metadata"]["annotations"][AGENT_ID]});
        let call = |kind: &str| cluster.call_master(&json!({"type": kind, kind.to_lowercase(): {"agent_id": agent}}));
        let restart = || {
            let mut restart = machine.mesolet(&["node", "restart", "agent-2", "--force"]);
            machine.output(restart.env("KUBECONFIG", cluster.kubeconfig())).success();
        };
        let kill = || {
            let mut executor = cluster.host("agent-2").processes();
            executor.retain(|it| it.has_arg("executor") && !it.has_arg("--role=warden"));
            executor.iter().for_each(|it| it.signal(Signal::SIGKILL));
        };
        let drain = || {
            call("DRAIN_AGENT");
            wait_for_addresses(cluster, "front", &[FIRST]);
            wait_for("the drain to end", || cluster.mesos("GET_AGENTS").to_string().contains("DRAINED"));
            call("REACTIVATE_AGENT");
        };
        let running_task = || {
            let is_it = |task: &Value| task["agent_id"] == agent && task["state"] == "TASK_RUNNING";
            tasks(cluster, "front").into_iter().find(is_it).map(|mut task| task["task_id"].take())
        };
        for end_executor in [&restart as &dyn Fn(), &kill, &drain] {
            let before = wait_for("the Service's task", running_task);
            end_executor();
            wait_for("the Service's next task", || running_task().filter(|task| *task != before));
            wait_for_addresses(cluster, "front", &[FIRST, SECOND]);
            fetch(SECOND, 80);
        }
        assert_eq!(cluster.get("pod/waiting")["spec"]["nodeName"], Value::Null);
        let is_refusal = |it: &Value| it["involvedObject"]["name"] == "front" && it["reason"] == "LoadBalancerRefused";
        assert_eq!(cluster.list("events").into_iter().find(is_refusal), None);
        cluster.kubectl(&["delete", "pod/waiting"]);
    });
    machine.check("the scheduler's flags choose the classes and the agents", || {
        apply(cluster, "foreign", &[87], json!({"loadBalancerClass": "example.com/other"}));
        apply(cluster, "classy", &[88], json!({"loadBalancerClass": "k8s.mesosphere.io/mesolet"}));
        restart_scheduler("{default-load-balancer: false, load-balancer-selector: 'kubernetes.io/hostname=agent-2'}");
        wait_for_addresses(cluster, "classy", &[SECOND]);
        wait_for_addresses(cluster, "front", &[]);
        assert_eq!(cluster.get("service/foreign")["status"], json!({"loadBalancer": {}}));
        restart_scheduler("{}");
    });
    machine.step("turning the feature off withdraws every status, task and rule");
    wait_for_addresses(cluster, "front", &[FIRST, SECOND]);
    restart_scheduler("{load-balancers: false}");
    let has_no_status = || cluster.list("services").iter().all(|it| it["status"] == json!({"loadBalancer": {}}));
    wait_for("the statuses to go", has_no_status);
    wait_for("the tasks to end", || !cluster.mesos("GET_TASKS")["tasks"].to_string().contains("mesolet-service"));
    assert!(!cluster.on("agent-1", &["nft", "list", "tables"]).success().stdout.contains("load-balancers"));

    machine.step("so does a teardown");
    restart_scheduler("{}");
    wait_for_addresses(cluster, "front", &[FIRST, SECOND]);
    let mut teardown = machine.mesolet(&["teardown", "--yes", "--master", cluster.master_url()]);
    machine.output(teardown.arg("--kubeconfig").arg(cluster.kubeconfig())).success();
    assert!(has_no_status());
    wait_until_closed(SECOND, 80);
}

#[test]
#[ignore = "make test-long"]
fn traefik_behind_a_load_balancer_serves_an_ingress_on_port_80() {
    let machine = Machine::without_runtime();
    let program = sh(&machine, "command -v traefik || { echo 'run scripts/setup-kubernetes traefik' >&2; exit 1; }");
    let cluster = machine.start_cluster(Runtime::Cri, 2, &[]);
    // Tests have no registry, so the program is mounted into the test image, with the loader that conda-forge's build needs.
    let loader = sh(&machine, "ldd /bin/sh | grep -o '/[^ ]*/ld-[^ ]*' | head -1");
    let (program, loader) = (program.trim(), loader.trim());
    let mounts = json!([{"name": "program", "mountPath": "/bin/traefik"}, {"name": "loader", "mountPath": loader}]);
    let volumes =
        json!([{"name": "program", "hostPath": {"path": program}}, {"name": "loader", "hostPath": {"path": loader}}]);
    let (mounted, volumes) =
        (format!("{IMAGE}\n          volumeMounts: {mounts}"), format!("volumes: {volumes}\n      containers:"));
    let example = include_str!("../../../../examples/cluster/ingress.yaml");
    cluster.apply(include_str!("../../../../examples/cluster/site.yaml"));
    cluster.apply(example.replace("docker.io/library/traefik:v3.7", &mounted).replace("containers:", &volumes));
    let address = wait_for("Traefik to publish its address in the Ingress", || {
        let address = cluster.kubectl(&["get", "ingress/site", "-o=jsonpath={.status.loadBalancer.ingress[*].ip}"]);
        Some(address).filter(|address| !address.is_empty())
    });
    assert_eq!(cluster.list("pods -l app=traefik")[0]["status"]["hostIP"], address);
    let page = wait_for("the site", || http::get(&format!("{address}:80"), "/").and_then(http::Reply::ok)).text();
    assert!(page.starts_with("Served by site-"), "{page}");
    wait_for("Traefik to log the client's address", || {
        cluster.kubectl(&["logs", "deployment/traefik"]).contains(CLIENT)
    });
}
