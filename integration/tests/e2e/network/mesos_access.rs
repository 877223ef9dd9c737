//! Pods cannot connect to Mesos, and send only from their own addresses.
//!
//! The local Mesos refuses a pod's calls by itself, so these tests look at whether TCP connects.

use std::io::ErrorKind;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use mesolet_integration::{Cluster, Machine, NetworkNamespace, Runtime, on_both_runtimes, pod, wait_for};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::sh;

const LABEL: &str = "k8s.mesosphere.io/mesos-access";
const TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Client {
    network: NetworkNamespace,
    address: String,
}

impl Client {
    pub(crate) fn start(cluster: &Cluster, name: &str, node: &str, container: Value) -> Self {
        cluster.apply(pod(name, json!({"nodeName": node, "containers": [container]})));
        let pod = cluster.wait_for_condition(&format!("pod/{name}"), "Ready");
        Self { network: NetworkNamespace::of_pod(&pod), address: pod["status"]["podIP"].as_str().unwrap().to_owned() }
    }

    fn dial(&self, address: &str) -> Result<(), ErrorKind> {
        let connect = || TcpStream::connect_timeout(&address.parse().unwrap(), TIMEOUT);
        self.network.enter(connect).map(drop).map_err(|error| error.kind())
    }

    #[track_caller]
    pub(crate) fn wait_until_open(&self, address: &str) {
        wait_for(&format!("{address} to open"), || self.dial(address));
    }

    #[track_caller]
    pub(crate) fn wait_until_closed(&self, address: &str) {
        wait_for(&format!("{address} to close"), || self.dial(address) == Err(ErrorKind::ConnectionRefused));
    }

    /// Sends a datagram from another address in the pod's range, and then one from its own. Only that may arrive.
    #[track_caller]
    pub(crate) fn assert_cannot_forge(&self, machine: &Machine, receiver: &Self) {
        let forged = format!("{}.200", self.address.rsplit_once('.').unwrap().0);
        let socket = receiver.network.enter(|| UdpSocket::bind((&*receiver.address, 0)).unwrap());
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        self.network.enter(|| {
            let ip = |verb| {
                machine.command("ip").args(["addr", verb, &format!("{forged}/32"), "dev", "eth0"]).status().unwrap()
            };
            let send = |from: &str| UdpSocket::bind((from, 0)).unwrap().send_to(b"x", socket.local_addr().unwrap());
            // The first datagram resolves the receiver's MAC address.
            send(&self.address).unwrap();
            socket.recv(&mut [0]).unwrap();
            assert!(ip("add").success());
            send(&forged).unwrap();
            send(&self.address).unwrap();
            assert!(ip("del").success());
        });
        assert_eq!(socket.recv_from(&mut [0]).unwrap().1.ip().to_string(), self.address);
    }
}

#[test]
fn mesos_is_closed_to_pods_on_cri() {
    mesos_is_closed_to_pods(Runtime::Cri, &[]);
}

#[test]
#[ignore = "make test-long"]
fn mesos_is_closed_to_pods_on_docker_with_no_policies_and_other_ports() {
    let flags = ["--arg=scheduler=--network-policy=false", "--arg=scheduler=--mesos-ports=6000", "--subnets=2"];
    mesos_is_closed_to_pods(Runtime::Docker, &flags);
}

fn mesos_is_closed_to_pods(runtime: Runtime, flags: &[&str]) {
    let machine = &Machine::without_runtime();
    let cluster = &machine.start_cluster(runtime, 2, flags);
    let (master, hosts) = (cluster.master(), ["agent-1", "agent-2"].map(|name| cluster.host(name)));
    let (master_ip, port) = (master.split_once(':').unwrap().0, if flags.is_empty() { 5050 } else { 6000 });
    cluster.apply(format!(
        "---\n{{apiVersion: v1, kind: Service, metadata: {{name: relay}},
          spec: {{type: NodePort, clusterIP: 10.96.0.50, ports: [{{port: 80, nodePort: 30050}}]}}}}\n---\n\
         {{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, ports: [{{name: '', port: 5050}}],
          metadata: {{name: relay, labels: {{kubernetes.io/service-name: relay}}}}, endpoints: [{{addresses: [{master_ip}]}}]}}"
    ));
    let first =
        format!("if timeout 5 nc {master_ip} 5050 </dev/null; then echo connected; fi; echo tried; exec sleep 3600");
    let client = &Client::start(cluster, "client", "agent-1", json!({"sh": first}));
    let [near, far] =
        &[("near", "agent-1"), ("far", "agent-2")].map(|(name, node)| Client::start(cluster, name, node, json!({})));
    // Each agent stands for a machine with a standby master too.
    let _standbys = hosts.each_ref().map(|host| host.in_network(|| TcpListener::bind(("0.0.0.0", port)).unwrap()));
    let gateways = [near, far].map(|pod| format!("{}.1:{port}", pod.address.rsplit_once('.').unwrap().0));
    let agents = hosts.iter().flat_map(|host| [5051, port].map(|port| format!("{}:{port}", host.address)));
    let own_node_port = format!("{}:30050", hosts[0].address);
    let others = [master.to_owned(), "10.96.0.50:80".to_owned(), own_node_port, gateways[0].clone()];
    let mesos = Vec::from_iter(agents.chain(others));
    let label =
        |change: &str| cluster.kubectl(&["label", "--overwrite", "namespace/default", &format!("{LABEL}{change}")]);
    let assert_closed = || {
        for address in mesos.iter().chain([&gateways[1], &format!("{}:30050", hosts[1].address)]) {
            assert_eq!(client.dial(address), Err(ErrorKind::ConnectionRefused), "{address}");
        }
    };

    machine.step("a pod's first connection is refused");
    let log =
        wait_for("the first attempt", || Some(cluster.kubectl(&["logs", "client"])).filter(|it| it.contains("tried")));
    assert!(log.contains("refused") && !log.contains("connected"), "{log}");
    machine.step("the namespace's label opens every path, and its removal closes them");
    label("=true");
    mesos.iter().for_each(|address| client.wait_until_open(address));
    wait_for("the other node's NodePort", || hosts[1].in_network(|| TcpStream::connect((&*hosts[1].address, 30050))));
    label("-");
    client.wait_until_closed(master);
    assert_closed();

    machine.check("a pod is reached on Mesos's ports", || {
        for server in [near, far] {
            let _listener = server.network.enter(|| TcpListener::bind(("0.0.0.0", port)).unwrap());
            client.wait_until_open(&format!("{}:{port}", server.address));
        }
    });
    machine.check("a pod sends only from its own address", || client.assert_cannot_forge(machine, near));
    machine.check("a probe does not reach Mesos, and a pod on the host's network does", || {
        let probed = |host: &str, port| json!([{"readinessProbe": {"tcpSocket": {"host": host, "port": port}}}]);
        cluster.apply(pod("prober", json!({"containers": probed("10.96.0.50", 80)})));
        cluster.apply(pod("on-host", json!({"hostNetwork": true, "containers": probed(master_ip, 5050)})));
        cluster.wait_for_condition("pod/on-host", "Ready");
        let is_refusal =
            |it: &Value| it["involvedObject"]["name"] == "prober" && it["message"].to_string().contains("refused");
        wait_for("the probe to fail", || cluster.list("events").iter().any(is_refusal));
    });
    machine.check("the scheduler restores its ConfigMap", || {
        let get =
            || cluster.try_kubectl(&["get", "-n=mesolet-network", "configmap/mesos", "-o=jsonpath={.data}"]).stdout;
        let before = get();
        assert!(before.contains("5050"), "{before}");
        cluster.kubectl(&["delete", "-n=mesolet-network", "configmap/mesos"]);
        wait_for("the ConfigMap", || get() == before);
    });
    machine.check("the rules hold while the child is replaced, and the new one follows the label", || {
        hosts[0].child().signal(Signal::SIGKILL);
        cluster.apply(pod("later", json!({"nodeName": "agent-1", "containers": [{}]})));
        wait_for("a pod under the new child", || {
            assert_eq!(client.dial(master), Err(ErrorKind::ConnectionRefused));
            cluster.get("pod/later")["status"]["phase"] == "Running"
        });
        assert_closed();
        client.assert_cannot_forge(machine, near);
        label("=true");
        client.wait_until_open(master);
        label("=false");
        client.wait_until_closed(master);
    });
}

#[test]
#[ignore = "make test-long"]
fn mesos_is_closed_to_pods_on_a_cni_network() {
    let machine = &Machine::without_runtime();
    let cluster = &machine.start_cluster(Runtime::Cri, 2, &["--arg=scheduler=--pod-network=cni"]);
    let hosts = ["agent-1", "agent-2"].map(|name| cluster.host(name));
    for (index, host) in hosts.iter().enumerate() {
        let ipam =
            json!({"type": "host-local", "subnet": format!("10.66.{index}.0/24"), "routes": [{"dst": "0.0.0.0/0"}]});
        let network = json!({"cniVersion": "1.0.0", "name": "theirs", "type": "ptp", "ipam": ipam});
        std::fs::write(host.path("/var/lib/cni/net.d/10.conf"), network.to_string()).unwrap();
        let (range, via) = (format!("10.66.{}.0/24", 1 - index), &hosts[1 - index].address);
        cluster.on(&format!("agent-{}", index + 1), &["ip", "route", "add", &range, "via", via]).success();
    }
    let client = Client::start(cluster, "client", "agent-1", json!({}));
    let server = Client::start(cluster, "server", "agent-2", json!({"ports": [{"containerPort": 5051}]}));
    let _listener = server.network.enter(|| TcpListener::bind("0.0.0.0:5051").unwrap());
    client.wait_until_open(&format!("{}:5051", server.address));
    let agents = hosts.map(|host| format!("{}:5051", host.address));
    agents.iter().for_each(|agent| assert_eq!(client.dial(agent), Err(ErrorKind::ConnectionRefused)));
    cluster.kubectl(&["label", "namespace/default", &format!("{LABEL}=true")]);
    agents.iter().for_each(|agent| client.wait_until_open(agent));
}

on_both_runtimes!(with_no_api_server_flags_say_which_pods_reach_mesos);

fn with_no_api_server_flags_say_which_pods_reach_mesos(machine: &Machine) {
    let mesos = machine.start_open_mesos(&[]);
    // The first stands for a master that is listed and does not lead.
    let _listeners = [6000, 6001, 6002].map(|port| TcpListener::bind(("10.200.0.1", port)).unwrap());
    let script = "for port in 6000 6001 6002; do nc 10.200.0.1 $port -e true && echo open $port; done; true";
    let manifest = pod("p", json!({"restartPolicy": "Never", "containers": [{"sh": script}]})).to_string();
    let master = format!("--master={},10.200.0.1:6000", mesos.address());
    let open_ports = |flag: &str| {
        let output = machine.run_with(&manifest, &[&master, "--mesos-ports=6001", flag]).success().stdout;
        Vec::from_iter(output.lines().filter_map(|line| Some(line.split_once("open ")?.1))).join(" ")
    };
    assert_eq!(open_ports("--mesos-access-namespaces=other"), "6002");
    assert_eq!(open_ports("--mesos-access-namespaces=other,default"), "6000 6001 6002");
    wait_for("the tables to go", || !sh(machine, "nft list tables").contains("mesolet"));

    machine.step("with no nft a pod starts only if nothing is to be closed");
    sh(machine, "mount --bind /dev/null \"$(command -v nft)\"");
    assert_eq!(open_ports("--close-mesos=false"), "6000 6001 6002");
    let blocked = machine.spawn_run(&manifest, &[&master]);
    blocked.wait_for_stderr("nftables");
    assert!(!blocked.stdout().contains("open"));
    blocked.press_ctrl_c();
    blocked.wait();
}
