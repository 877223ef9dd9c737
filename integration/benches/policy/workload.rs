//! Three real pods, among thousands of Pod objects on Nodes that have no machines.

use std::thread;
use std::time::{Duration, Instant};

use mesolet_integration::{Api, pod, wait_for};
use serde_json::{Value, json};

pub(crate) const TRAFFIC_PORT: u16 = 5000;
/// No policy allows it.
pub(crate) const CLOSED_PORT: u16 = 5001;
/// Only the extra policy allows it.
pub(crate) const ADDED_PORT: u16 = 5002;
/// Allowed while the server, the client and its namespace are all labelled as trusted.
pub(crate) const LABELS_PORT: u16 = 5003;

const PODS_A_NODE: usize = 200;
const REQUESTS_AT_ONCE: usize = 8;
/// The policies that the real pods need, which count among the total.
const OWN_POLICIES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    /// Ten applications in each namespace, with a policy each.
    Spread,
    /// One namespace, in which every fifth policy also selects the real pods.
    Dense,
}

pub(crate) struct Workload<'a> {
    pub(crate) api: &'a Api,
    shape: Shape,
    /// Each has one policy, and an equal share of the pods.
    apps: usize,
    namespaces: usize,
}

impl<'a> Workload<'a> {
    pub(crate) fn new(api: &'a Api, shape: Shape, policies: usize) -> Self {
        assert!(policies > OWN_POLICIES, "POLICIES is at least {}", OWN_POLICIES + 1);
        let namespaces = if shape == Shape::Dense { 1 } else { policies.div_ceil(10) };
        let workload = Self { api, shape, apps: policies - OWN_POLICIES, namespaces };
        in_parallel(namespaces, |number| {
            let name = workload.namespace(number);
            let labels = json!({"team": format!("team-{}", number % 10), "trusted": "yes"});
            api.create("/api/v1/namespaces", &json!({"metadata": {"name": name, "labels": labels}})).unwrap();
            let accounts = format!("/api/v1/namespaces/{name}/serviceaccounts");
            api.create(&accounts, &json!({"metadata": {"name": "default"}})).unwrap();
        });
        workload
    }

    /// Returns the pod, and how long it took to be Ready. The clients are in the second namespace, if there is one.
    pub(crate) fn start_pod(&self, name: &str, agent: &str) -> (Value, Duration) {
        let is_client = ["near", "far"].contains(&name);
        let mut pod = pod(name, json!({"nodeName": agent, "containers": [{}]}));
        let role = if is_client { "client" } else { "server" };
        pod["metadata"]["labels"] = json!({"app": role, "role": role, "trusted": "yes"});
        let (pods, start) = (self.pods(usize::from(is_client)), Instant::now());
        self.api.create(&pods, &pod).unwrap();
        loop {
            let pod = self.api.get(&format!("{pods}/{name}")).unwrap();
            let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
            if conditions.any(|it| it["type"] == "Ready" && it["status"] == "True") {
                return (pod, start.elapsed());
            }
            assert!(start.elapsed() < Duration::from_secs(120), "{name} is not ready: {}", pod["status"]);
            thread::sleep(Duration::from_millis(10));
        }
    }

    pub(crate) fn delete_pod(&self, pod: &Value) {
        let path = format!("{}/{}", self.pods(0), pod["metadata"]["name"].as_str().unwrap());
        self.api.delete(&path, Some(1)).unwrap();
        wait_for("the pod to be gone", || self.api.get(&path).unwrap().is_null());
    }

    /// Returns when the scheduler has published them all.
    pub(crate) fn add_pods(&self, count: usize) {
        let records = || {
            let list = self.api.get("/api/v1/namespaces/mesolet-network/configmaps?limit=1").unwrap();
            list["metadata"]["remainingItemCount"].as_u64().unwrap_or(0) as usize
        };
        let (before, start) = (records(), Instant::now());
        for node in 0..count.div_ceil(PODS_A_NODE) {
            let addresses = [json!({"type": "InternalIP", "address": format!("10.201.0.{}", 100 + node)})];
            let node = json!({
                "metadata": {"name": format!("node-{node}")},
                "spec": {"podCIDR": format!("10.244.{}.0/24", 100 + node)},
                "status": {"addresses": addresses},
            });
            self.api.create("/api/v1/nodes", &node).unwrap();
        }
        in_parallel(count, |number| {
            let (name, app, node) = (format!("pod-{number}"), number % self.apps, number / PODS_A_NODE);
            let ports = [json!({"name": "http", "containerPort": 8080 + app % 3})];
            let mut pod = pod(
                &name,
                json!({
                    "nodeName": format!("node-{node}"),
                    "tolerations": [{"operator": "Exists"}],
                    "automountServiceAccountToken": false,
                    "containers": [{"ports": ports}],
                }),
            );
            let (shard, revision) = (format!("shard-{}", app % 10), format!("{:08x}", app * 7919));
            pod["metadata"]["labels"] = json!({"app": self.app(app), "shard": shard, "pod-template-hash": revision});
            self.api.create(&self.pods(app), &pod).unwrap();
            let address = format!("10.244.{}.{}", 100 + node, 2 + number % PODS_A_NODE);
            let status = json!({"status": {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}});
            self.api.merge(&format!("{}/{name}/status", self.pods(app)), &status).unwrap();
        });
        let mut published = 0;
        while published < before + count {
            published = wait_for("more records", || Some(records()).filter(|now| *now > published));
            thread::sleep(Duration::from_millis(500));
        }
        eprintln!("{count} pods were created and published in {:.0?}", start.elapsed());
    }

    /// The real pods' policies are created last, and their names sort last.
    pub(crate) fn add_policies(&self) {
        in_parallel(self.apps, |app| self.create_policy(app, &format!("app-{app}"), self.policy_of(app)));
        let peer = |role| json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"role": role}}});
        let trusted = json!({"matchLabels": {"trusted": "yes"}});
        let ports = ["TCP", "UDP"].map(|protocol| json!({"port": TRAFFIC_PORT, "protocol": protocol}));
        let spec = json!({
            "podSelector": {"matchLabels": {"role": "client"}},
            "policyTypes": ["Egress"],
            "egress": [{"to": [peer("server")]}],
        });
        self.create_policy(1, "zz-clients", spec);
        let spec = json!({"podSelector": {"matchLabels": {"role": "server", "trusted": "yes"}}, "ingress": [
            {"from": [{"namespaceSelector": trusted, "podSelector": trusted}], "ports": [udp(LABELS_PORT)]},
            {"from": [peer("client")], "ports": ports},
        ]});
        self.create_policy(0, "zz-server", spec);
    }

    pub(crate) fn remove_policies(&self) {
        in_parallel(self.namespaces, |number| _ = self.api.delete(&self.policies(number), None).unwrap());
    }

    pub(crate) fn set_extra_policy(&self, exists: bool) {
        if exists {
            let from = [json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"trusted": "yes"}}})];
            let ingress = [json!({"from": from, "ports": [udp(ADDED_PORT)]})];
            self.create_policy(
                0,
                "extra",
                json!({"podSelector": {"matchLabels": {"role": "server"}}, "ingress": ingress}),
            );
        } else {
            self.api.delete(&format!("{}/extra", self.policies(0)), None).unwrap();
        }
    }

    /// The paths of the server, the client on the other node, and that client's namespace.
    pub(crate) fn labelled_objects(&self) -> [String; 3] {
        let namespace = format!("/api/v1/namespaces/{}", self.namespace(1));
        [format!("{}/server", self.pods(0)), format!("{}/far", self.pods(1)), namespace]
    }

    /// An application admits another on a named port and a tenth of all pods on a port of its own. It may reach a
    /// third, and one port outside the cluster.
    fn policy_of(&self, app: usize) -> Value {
        let other =
            |step: usize| json!({"podSelector": {"matchLabels": {"app": self.app(app + step * self.namespaces)}}});
        let tenth = match self.shape {
            Shape::Spread => json!({"namespaceSelector": {"matchLabels": {"team": format!("team-{}", app % 10)}}}),
            Shape::Dense => json!({"podSelector": {"matchLabels": {"shard": format!("shard-{}", app % 10)}}}),
        };
        // The first policy keeps the server closed while its own does not select it.
        let also_real = app == 0 || self.shape == Shape::Dense && app.is_multiple_of(5);
        let mut apps = vec![self.app(app)];
        apps.extend(["server", "client"].into_iter().filter(|_| also_real).map(str::to_owned));
        let outside =
            json!({"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8", format!("192.168.{}.0/24", app % 256)]}});
        json!({
            "podSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": apps}]},
            "ingress": [{"from": [other(1)], "ports": [{"port": "http"}]}, {"from": [tenth], "ports": [{"port": 9000 + app}]}],
            "egress": [{"to": [other(2)], "ports": [{"port": 8080, "endPort": 8082}]}, {"to": [outside], "ports": [{"port": 443}]}],
        })
    }

    fn create_policy(&self, namespace: usize, name: &str, spec: Value) {
        self.api.create(&self.policies(namespace), &json!({"metadata": {"name": name}, "spec": spec})).unwrap();
    }

    fn app(&self, number: usize) -> String {
        format!("app-{}", number % (self.apps.div_ceil(self.namespaces) * self.namespaces))
    }

    fn namespace(&self, number: usize) -> String {
        format!("ns-{}", number % self.namespaces)
    }

    fn pods(&self, namespace: usize) -> String {
        format!("/api/v1/namespaces/{}/pods", self.namespace(namespace))
    }

    fn policies(&self, namespace: usize) -> String {
        format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", self.namespace(namespace))
    }
}

fn udp(port: u16) -> Value {
    json!({"port": port, "protocol": "UDP"})
}

fn in_parallel(count: usize, work: impl Fn(usize) + Sync) {
    thread::scope(|scope| {
        for first in 0..REQUESTS_AT_ONCE {
            let work = &work;
            scope.spawn(move || (first..count).step_by(REQUESTS_AT_ONCE).for_each(work));
        }
    });
}
