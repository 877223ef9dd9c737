//! Pods and Services across two agents. These are checks of a test that owns the cluster.

use mesolet_integration::{Cluster, Machine, http, pod, wait_for};
use serde_json::json;

use super::echo_server;

pub(crate) fn check_across_agents(machine: &Machine, cluster: &Cluster) {
    for (name, node) in [("server", "agent-1"), ("client", "agent-2")] {
        let mut pod = pod(name, json!({"nodeName": node, "containers": [{"sh": echo_server(name)}]}));
        pod["metadata"]["labels"] = json!({"app": name});
        cluster.apply(pod);
    }
    cluster.apply(
        "---\n{apiVersion: v1, kind: Service, metadata: {name: web},
          spec: {type: NodePort, selector: {app: server}, ports: [{port: 80, targetPort: 8080, nodePort: 30080}]}}\n---\n\
         {apiVersion: v1, kind: Service, metadata: {name: headless}, spec: {clusterIP: None, selector: {app: server}}}",
    );
    let [server, client] = ["pod/server", "pod/client"]
        .map(|pod| cluster.wait_for_condition(pod, "Ready")["status"]["podIP"].as_str().unwrap().to_owned());
    let fetch = |from: &str, address: &str| {
        wait_for(&format!("{from} to reach {address}"), || {
            let output = cluster.try_kubectl(&[
                "exec",
                from,
                "--",
                "timeout",
                "3",
                "wget",
                "-qO-",
                &format!("http://{address}/"),
            ]);
            if output.code == 0 { Ok(output.stdout.trim().to_owned()) } else { Err(output) }
        })
    };
    machine.check("a pod on another agent is reached by Service, DNS name and address, with no NAT", || {
        for address in ["web", "headless.default.svc.cluster.local:8080", &format!("{server}:8080")] {
            assert_eq!(fetch("client", address), format!("server {client}"), "{address}");
        }
    });
    machine.check("a pod reaches itself through its Service", || {
        assert!(fetch("server", "web").starts_with("server"), "a pod reaches itself through its Service");
    });
    machine.check("a pod reaches the API server's Service", || {
        cluster.kubectl(&["exec", "client", "--", "sh", "-c", "timeout 20 nc kubernetes.default 443 </dev/null"]);
    });
    machine.check("a NodePort answers on every agent", || {
        for agent in ["agent-1", "agent-2"].map(|name| cluster.host(name).address) {
            assert!(
                wait_for("the node port", || http::get(&format!("{agent}:30080"), "/")).text().starts_with("server")
            );
        }
    });
    machine.check("the API server proxies to Services and pods", || {
        for (path, name) in [("services/web:80", "server"), ("pods/client:8080", "client")] {
            let answer = cluster.kubectl(&["get", "--raw", &format!("/api/v1/namespaces/default/{path}/proxy/")]);
            assert!(answer.starts_with(name), "{answer}");
        }
    });
    cluster.kubectl(&["delete", "pod", "server", "client", "--wait=false"]);
}

/// Whether an agent has kube-proxy's rules, mesolet's rules for other nodes, and mesolet's routes.
pub(crate) fn rules_and_routes(cluster: &Cluster, agent: &str) -> [bool; 3] {
    let all = cluster.on(agent, &["sh", "-c", "iptables-save; nft list tables; ip route"]).success().stdout;
    ["KUBE-SERVICES", "-peers", "proto 109"].map(|trace| all.contains(trace))
}
