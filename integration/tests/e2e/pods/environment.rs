//! Variables, host names and name resolution.

use mesolet_integration::{Machine, NODE_IP, on_both_runtimes, pod};
use serde_json::{Value, json};

use super::fixture::{KubeletFixture, object};

on_both_runtimes!(variables_come_from_values_objects_and_the_pod, dns_policies_and_host_names_reach_the_container);

fn variables_come_from_values_objects_and_the_pod(machine: &Machine) {
    let kubelet = KubeletFixture::start(machine, &[]);
    let from = |name, source: Value| json!({"name": name, "valueFrom": source});
    let field = |name, path| from(name, json!({"fieldRef": {"fieldPath": path}}));
    let mut manifest = pod(
        "p",
        json!({"restartPolicy": "Never", "containers": [
            {"name": "env", "command": ["env"], "resources": {"limits": {"cpu": "250m", "memory": "64Mi"}},
             "envFrom": [{"prefix": "P_", "configMapRef": {"name": "c"}}, {"secretRef": {"name": "s"}},
                         {"secretRef": {"name": "absent", "optional": true}}],
             "env": [
                {"name": "JOINED", "value": "$(P_A)-$(LATER)-$$(P_A)"}, {"name": "LATER"},
                from("KEYED", json!({"secretKeyRef": {"name": "s", "key": "WORD"}})),
                from("UNSET", json!({"configMapKeyRef": {"name": "c", "key": "absent", "optional": true}})),
                from("CPU", json!({"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}})),
                field("NAME", "metadata.name"), field("LABEL", "metadata.labels['a']"), field("NODE", "spec.nodeName"),
                field("POD_IP", "status.podIP"), field("HOST_IP", "status.hostIP"),
             ]},
            {"name": "args", "command": ["$(PROGRAM)", "[%s]"], "args": ["$(WORDS)", "$(PATH)", ""],
             "env": [{"name": "PROGRAM", "value": "printf"}, {"name": "WORDS", "value": "two words"}]},
        ]}),
    );
    manifest["metadata"]["labels"] = json!({"a": "label"});
    let objects = [
        object("ConfigMap", "c", json!({"A": "one", "1.odd-key": "$(P_A)"})),
        object("Secret", "s", json!({"WORD": "hidden"})),
    ];
    kubelet.run_with(manifest, &objects);

    machine.check("each source of variables reaches the container", || {
        let env = kubelet.output("p", "env");
        let ip = kubelet.expect("p", json!({"phase": "Succeeded"}))["podIP"].as_str().unwrap().to_owned();
        let wanted = format!(
            "P_A=one P_1.odd-key=$(P_A) WORD=hidden JOINED=one-$(LATER)-$(P_A) LATER= KEYED=hidden CPU=250 NAME=p-node1 \
             LABEL=label NODE=node1 POD_IP={ip} HOST_IP={NODE_IP} HOSTNAME=p-node1 HOME=/root"
        );
        for line in wanted.split(' ') {
            assert!(env.lines().any(|found| found == line), "{line} is not in\n{env}");
        }
        assert!(!env.contains("UNSET"), "{env}");
    });
    machine.check("variables are expanded in the command and its arguments", || {
        assert_eq!(kubelet.output("p", "args"), "[two words][$(PATH)][]");
    });
}

fn dns_policies_and_host_names_reach_the_container(machine: &Machine) {
    let inherited = machine.write("inherited.conf", "nameserver 10.200.0.53\nsearch host.test\noptions rotate\n");
    let flags =
        ["--cluster-dns", "10.96.0.10", "--cluster-domain", "k.test", "--resolv-conf", inherited.to_str().unwrap()];
    let kubelet = KubeletFixture::start(machine, &flags);
    let cluster = "nameserver 10.96.0.10\noptions ndots:5\nsearch default.svc.k.test svc.k.test k.test host.test";
    let host = "nameserver 10.200.0.53\noptions rotate\nsearch host.test";
    let aliases = json!([{"ip": "10.200.0.7", "hostnames": ["a.test", "b.test"]}]);
    let pods = [
        ("first", json!({"hostname": "h", "subdomain": "sub", "hostAliases": aliases}), cluster, "h"),
        (
            "default",
            json!({"dnsPolicy": "Default", "subdomain": "sub", "setHostnameAsFQDN": true}),
            host,
            "default-node1.sub.default.svc.k.test",
        ),
        ("on-host", json!({"hostNetwork": true, "hostAliases": aliases}), host, "node1"),
        ("first-on-host", json!({"hostNetwork": true, "dnsPolicy": "ClusterFirstWithHostNet"}), cluster, "node1"),
        (
            "none",
            json!({"dnsPolicy": "None", "dnsConfig": {"nameservers": ["10.200.0.54", "127.0.0.1"]}}),
            "nameserver 10.200.0.54\nnameserver 127.0.0.1",
            "none-node1",
        ),
    ];
    let show = "grep '^[a-z]' /etc/resolv.conf | sort -s -k1,1; echo $(uname -n) $HOSTNAME $(cat /etc/hostname); cp /etc/hosts /t";
    for (name, spec, ..) in &pods {
        let mut spec = spec.clone();
        spec["restartPolicy"] = "Never".into();
        spec["containers"] = json!([{"sh": show}]);
        kubelet.run(name, spec);
    }
    kubelet.run(
        "long",
        json!({"hostname": "h".repeat(60), "subdomain": "sub", "setHostnameAsFQDN": true, "containers": [{}]}),
    );

    machine.check("each DNS policy gives its resolver and host name", || {
        for (name, _, resolver, host) in pods {
            assert_eq!(kubelet.output(name, "main"), format!("{resolver}\n{host} {host} {host}"), "{name}");
        }
    });
    machine.check("/etc/hosts has the pod's name and its aliases", || {
        let ip = kubelet.expect("first", json!({"phase": "Succeeded"}))["podIP"].as_str().unwrap().to_owned();
        let aliases = "# Entries added by HostAliases. 10.200.0.7 a.test b.test";
        kubelet.expect("on-host", json!({"phase": "Succeeded"}));
        for (name, own) in
            [("first", format!("{ip} h.sub.default.svc.k.test h")), ("on-host", format!("{NODE_IP} node1"))]
        {
            let hosts = kubelet.read(name, "hosts");
            assert!(hosts.contains("127.0.0.1 localhost") && hosts.ends_with(&format!("{own} {aliases}")), "{hosts}");
        }
    });
    machine.check("a host name that is too long fails the sandbox", || {
        assert!(kubelet.wait_for_event("long", "Warning FailedCreatePodSandBox: ").contains("too long"));
    });
}
