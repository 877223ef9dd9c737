//! The pod network, the runtime's flags and its faults, tested through `mesolet kubelet` and `mesolet run`.

use std::fs;
use std::net::{TcpListener, UdpSocket};

use mesolet_integration::{Kubelet, Machine, NODE_IP, Runtime, Signal, http, on_both_runtimes, pod, wait_for};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use serde_json::{Value, json};

on_both_runtimes!(
    pods_on_a_bridge_keep_their_addresses_and_ports_through_a_restart,
    a_runtime_that_hangs_or_restarts_loses_no_pod,
    a_call_that_hangs_for_one_pod_stalls_no_other,
    run_names_a_taken_host_port_and_leaves_nothing,
);

fn web(text: &str, listen: u16, host_port: u16) -> Value {
    let script = format!("echo {text} >/tmp/index.html; exec httpd -f -p {listen} -h /tmp");
    json!({"sh": script, "ports": [{"containerPort": listen, "hostPort": host_port}]})
}

fn fetch(address: &str) -> String {
    wait_for(address, || http::get(address, "/").and_then(http::Reply::ok)).text()
}

fn running(kubelet: &Kubelet, name: &str) -> Value {
    kubelet.wait_for_status(name, "/phase", "Running")["status"].clone()
}

fn pods_on_a_bridge_keep_their_addresses_and_ports_through_a_restart(machine: &Machine) {
    let _ = fs::remove_file(machine.dir().join("daemon/cni/10-test.conflist"));
    let conf_dir = format!("--cni-conf-dir={}/daemon/cni", machine.dir().display());
    let flags = [
        &conf_dir,
        "--pod-cidr=10.77.0.0/24",
        "--hairpin-mode=promiscuous-bridge",
        "--network-plugin-mtu=1333",
        "--host-network-sources=file",
    ];
    let kubelet = machine.start_kubelet(&flags);
    let udp = json!({"name": "udp", "ports": [{"containerPort": 53, "hostPort": 5353, "protocol": "UDP"}]});
    kubelet.add("bridged", json!({"containers": [web("bridged", 80, 8080), udp]}));
    kubelet.add("on-host", json!({"hostNetwork": true, "containers": [web("on-host", 8081, 8081)]}));
    assert_eq!(running(&kubelet, "bridged")["podIP"], "10.77.0.2");
    machine.check("a pod on the host's network has the node's address", || {
        assert_eq!(running(&kubelet, "on-host")["podIP"], NODE_IP);
    });
    machine.check("host ports answer", || {
        assert_eq!(fetch(&format!("{NODE_IP}:8080")), "bridged\n");
        assert_eq!(fetch("127.0.0.1:8081"), "on-host\n");
    });
    let main = machine.wait_for_container("bridged-node1", "main");
    machine.check("the MTU and the hairpin mode apply", || {
        assert_eq!(machine.exec(&main, "cat /sys/class/net/eth0/mtu").success().stdout, "1333\n");
        assert!(
            machine.output(machine.command("ip").args(["link", "show", "type", "bridge"])).stdout.contains("PROMISC")
        );
    });

    machine.check("a UDP host port reaches the pod", || {
        // Nothing listens there, and the pod's kernel counts the datagrams that it rejects.
        let socket = UdpSocket::bind((NODE_IP, 0)).unwrap();
        wait_for("a datagram to reach the pod", || {
            socket.send_to(b"x", (NODE_IP, 5353)).unwrap();
            let counters = fs::read_to_string(format!("/proc/{}/net/snmp", main.pid)).unwrap();
            counters.lines().rfind(|line| line.starts_with("Udp:")).unwrap().split(' ').nth(2) != Some("0")
        });
    });

    machine.step("a restarted kubelet keeps the pod's address");
    drop(kubelet);
    let kubelet = machine.start_kubelet(&flags);
    assert_eq!(running(&kubelet, "bridged")["podIP"], "10.77.0.2");
    assert_eq!(machine.wait_for_container("bridged-node1", "main"), main);

    machine.step("a new sandbox gets a new address, and the same host port");
    machine.kill(machine.containers().iter().find(|it| it.sandbox && it.pod == "bridged-node1").unwrap());
    kubelet.wait_for_status("bridged", "/podIP", "10.77.0.3");
    assert_eq!(fetch(&format!("{NODE_IP}:8080")), "bridged\n");
    machine.step("the port's rules go with the pod");
    kubelet.remove("bridged");
    wait_for("its rules to go", || {
        let rules = machine.output(machine.command("iptables").args(["-t", "nat", "-S"])).success().stdout;
        if rules.contains("DNAT --to") { Err(rules) } else { Ok(()) }
    });
}

fn a_runtime_that_hangs_or_restarts_loses_no_pod(machine: &Machine) {
    let kubelet = machine.start_kubelet(&[]);
    for name in ["stays", "crashes", "leaves"] {
        kubelet.add(name, json!({"containers": [{}]}));
    }
    let [stays, crashes, _] = ["stays", "crashes", "leaves"].map(|name| {
        running(&kubelet, name);
        machine.wait_for_container(&format!("{name}-node1"), "main")
    });

    machine.step("the runtime hangs");
    machine.freeze_daemon();
    kubelet.add("during-hang", json!({"containers": [{}]}));
    kubelet.wait_for_status("during-hang", "/phase", "Pending");
    assert_eq!(kubelet.pod("stays").unwrap()["status"]["phase"], "Running");
    machine.thaw_daemon();
    running(&kubelet, "during-hang");

    machine.step("the runtime restarts, and a container dies meanwhile");
    machine.kill_daemon();
    machine.kill(&crashes);
    kubelet.add("during-outage", json!({"containers": [{}]}));
    kubelet.wait_for_status("during-outage", "/phase", "Pending");
    machine.start_daemon();
    kubelet.remove("leaves");
    running(&kubelet, "during-outage");
    let restarted = kubelet.wait_for_status("crashes", "/containerStatuses/0/restartCount", 1);
    assert_eq!(restarted["status"]["containerStatuses"][0]["lastState"]["terminated"]["exitCode"], 137);
    assert_eq!(machine.wait_for_container("stays-node1", "main"), stays);
    assert_eq!(running(&kubelet, "stays")["containerStatuses"][0]["restartCount"], 0);
}

/// Every call about a container goes through its shim.
fn a_call_that_hangs_for_one_pod_stalls_no_other(machine: &Machine) {
    let kubelet = machine.start_kubelet(&[]);
    kubelet.add("stuck", json!({"containers": [{}]}));
    running(&kubelet, "stuck");
    let stuck = machine.wait_for_container("stuck-node1", "main");
    let stat = fs::read_to_string(format!("/proc/{}/stat", stuck.pid)).unwrap();
    let parent: i32 = stat.rsplit_once(") ").unwrap().1.split(' ').nth(1).unwrap().parse().unwrap();
    let shim = machine.processes().into_iter().find(|process| process.pid == parent).unwrap();

    shim.signal(Signal::SIGSTOP);
    kubelet.add("stuck", json!({"containers": [{"sh": "exec sleep 7200"}]}));
    kubelet.wait_for_event("stuck", "Killing");
    kubelet.add("other", json!({"restartPolicy": "Never", "containers": [{"sh": "true"}]}));
    kubelet.wait_for_status("other", "/phase", "Succeeded");
    kubelet.remove("other");

    shim.signal(Signal::SIGCONT);
    wait_for("the stuck pod to be replaced", || machine.wait_for_container("stuck-node1", "main").id != stuck.id);
}

fn run_names_a_taken_host_port_and_leaves_nothing(machine: &Machine) {
    let _taken = TcpListener::bind(("0.0.0.0", 8080)).unwrap();
    let output = machine.run(&pod("p", json!({"containers": [web("p", 80, 8080)]})).to_string()).expect_code(125);
    assert!(output.stderr.contains("host port 8080/tcp is taken by another program"), "{output}");
    machine.assert_clean();
}

#[test]
fn docker_host_is_honoured_over_tls_with_a_client_certificate() {
    let machine = Machine::start(Runtime::Docker);
    let mut authority = CertificateParams::new([]).unwrap();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(rcgen::DnType::CommonName, "authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let cert = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap().signed_by(&key, &authority).unwrap();
    let settings = json!({
        "hosts": ["tcp://127.0.0.1:2376"],
        "tlsverify": true,
        "tlscacert": machine.write("tls/ca.pem", authority.pem()),
        "tlscert": machine.write("tls/cert.pem", cert.pem()),
        "tlskey": machine.write("tls/key.pem", key.serialize_pem()),
        // mesolet's log relay must not depend on the daemon's default.
        "log-driver": "none",
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
    });
    machine.kill_daemon();
    for stale in ["/run/docker.pid", "/run/docker/containerd/containerd.pid"] {
        let _ = fs::remove_file(stale);
    }
    let settings = machine.write("tls/docker.json", settings.to_string());
    let daemon = machine.spawn(machine.command("dockerd").env_remove("TMPDIR").arg("--config-file").arg(settings));
    daemon.wait_for_stderr("API listen on");

    let kubelet = machine.start_kubelet_with(|command| {
        command.env("DOCKER_HOST", "tcp://127.0.0.1:2376").env("DOCKER_TLS_VERIFY", "1");
        command.env("DOCKER_CERT_PATH", machine.dir().join("tls"));
        command.args([
            "--client-ca-file=tls/ca.pem",
            "--tls-cert-file=tls/cert.pem",
            "--tls-private-key-file=tls/key.pem",
        ]);
    });
    let container = json!({"sh": "echo over TLS; exit 1", "terminationMessagePolicy": "FallbackToLogsOnError"});
    kubelet.add("p", json!({"restartPolicy": "Never", "containers": [container, {"name": "other"}]}));
    machine.check("a container's log is read over TLS", || {
        kubelet.wait_for_status("p", "/containerStatuses/0/state/terminated/message", "over TLS\n");
    });

    machine.check("a stream is opened over TLS", || {
        // A stream has a connection of its own.
        kubelet.wait_for_status("p", "/containerStatuses/1/ready", true);
        let mut kubectl = machine.command("kubectl");
        kubectl.args(["--server=https://127.0.0.1:10250", "--certificate-authority=tls/ca.pem"]);
        kubectl.args(["--client-certificate=tls/cert.pem", "--client-key=tls/key.pem"]);
        kubectl.args(["create", "--raw=/run/default/p-node1/other?cmd=echo+streamed", "-f", "/dev/null"]);
        assert_eq!(machine.output(kubectl).success().stdout, "streamed\n");
    });
}
