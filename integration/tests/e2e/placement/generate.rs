//! Small clusters and pods, drawn from so few names and labels that their constraints often interact.

use fastrand::Rng;
use serde_json::{Value, json};

pub(super) const NAMESPACES: [&str; 3] = ["red", "green", "blue"];
const HOST: &str = "kubernetes.io/hostname";
const ZONE: &str = "topology.kubernetes.io/zone";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const CLASSES: [&str; 4] = ["local", "anywhere", "zoned", "immediate"];

pub(super) struct Generator {
    random: Rng,
    /// Part of every name, so that no object of an earlier cluster is mistaken for one of this cluster.
    seed: u64,
    pub(super) nodes: Vec<String>,
    pub(super) claims: Vec<String>,
}

pub(super) fn classes() -> [Value; 4] {
    CLASSES.map(|name| {
        let zone = json!([{"matchLabelExpressions": [{"key": ZONE, "values": ["a"]}]}]);
        json!({
            "metadata": {"name": name},
            "provisioner": if name == "local" { "kubernetes.io/no-provisioner" } else { "example.com/disks" },
            "volumeBindingMode": if name == "immediate" { "Immediate" } else { "WaitForFirstConsumer" },
            "allowedTopologies": (name == "zoned").then_some(zone),
        })
    })
}

impl Generator {
    pub(super) fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let nodes = (0..random.usize(4..9)).map(|number| format!("n{number}-{seed}")).collect();
        Self { random, seed, nodes, claims: (0..3).map(|number| format!("c{number}-{seed}")).collect() }
    }

    pub(super) fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn maybe(&mut self, percent: u8, make: impl FnOnce(&mut Self) -> Value) -> Value {
        if self.chance(percent) { make(self) } else { Value::Null }
    }

    fn maybe_of(&mut self, percent: u8, choices: &[&str]) -> Value {
        self.maybe(percent, |it| json!(it.pick(choices)))
    }

    fn one_or_two(&mut self, make: impl Fn(&mut Self) -> Value) -> Value {
        (0..1 + usize::from(self.chance(30))).map(|_| make(self)).collect()
    }

    pub(super) fn node_name(&mut self) -> String {
        self.pick(&self.nodes.clone())
    }

    pub(super) fn node(&mut self, name: &str) -> Value {
        let taint = |it: &mut Self| {
            let effect = it.pick(&["NoSchedule", "NoExecute", "PreferNoSchedule"]);
            json!([{"key": it.pick(&["t", "u"]), "value": it.maybe_of(60, &["x", "y"]), "effect": effect}])
        };
        let has = json!({
            "cpu": format!("{}m", self.pick(&[1000, 2000, 4000])),
            "memory": format!("{}Mi", self.pick(&[1000, 4000])),
            "ephemeral-storage": format!("{}Mi", self.pick(&[1000, 4000])),
            "example.com/dongle": self.maybe_of(60, &["1", "3"]),
            "example.com/licence": self.maybe_of(60, &["1", "3"]),
            "hugepages-2Mi": self.maybe_of(60, &["0", "4Mi", "8Mi"]),
            "pods": self.pick(&["2", "110", "110", "110"]),
        });
        let labels = json!({HOST: name, ZONE: self.maybe_of(85, &["a", "b", "c"]), "rack": self.maybe_of(75, &["1", "2", "10", "x"])});
        prune(json!({
            "metadata": {"name": name, "labels": labels},
            "spec": {"unschedulable": self.chance(8), "taints": self.maybe(20, taint)},
            "status": {"capacity": has, "allocatable": has, "nodeInfo": {"kubeletVersion": "v1.34.0"}},
        }))
    }

    fn node_selector(&mut self) -> Value {
        let expression = |it: &mut Self| match it.pick(&["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]) {
            operator @ ("In" | "NotIn") => {
                json!({"key": ZONE, "operator": operator, "values": ["a", it.pick(&["b", "z"])]})
            }
            operator @ ("Gt" | "Lt") => json!({"key": "rack", "operator": operator, "values": [it.pick(&["1", "3"])]}),
            operator => json!({"key": it.pick(&["rack", ZONE]), "operator": operator}),
        };
        let field = |it: &mut Self| json!([{"key": "metadata.name", "operator": it.pick(&["In", "NotIn"]), "values": [it.node_name()]}]);
        let term = |it: &mut Self| json!({"matchExpressions": it.maybe(85, |it| it.one_or_two(expression)), "matchFields": it.maybe(20, field)});
        json!({"nodeSelectorTerms": self.one_or_two(term)})
    }

    fn pod_selector(&mut self) -> Value {
        let app = self.pick(&["web", "db"]);
        match self.random.u8(..12) {
            0 => Value::Null,
            1 => json!({}),
            2 => json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": [app]}]}),
            3 => json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["web", "db"]}]}),
            4 => json!({"matchExpressions": [{"key": "tier", "operator": self.pick(&["Exists", "DoesNotExist"])}]}),
            5 => json!({"matchLabels": {"app": app, "tier": "front"}}),
            _ => json!({"matchLabels": {"app": app}}),
        }
    }

    fn term(&mut self) -> Value {
        let mut term = json!({
            "labelSelector": self.pod_selector(),
            "topologyKey": self.pick(&[HOST, HOST, ZONE, "rack"]),
            "namespaces": self.maybe(15, |it| json!([it.pick(&NAMESPACES)])),
            "namespaceSelector": self.maybe(20, |it| it.pick(&[json!({}), json!({"matchLabels": {"warm": "no"}})])),
        });
        if !term["labelSelector"].is_null() && self.chance(20) {
            term[self.pick(&["matchLabelKeys", "mismatchLabelKeys"])] = json!(["version"]);
        }
        term
    }

    fn spread(&mut self, key: &str) -> Value {
        let (selector, required) = (self.pod_selector(), self.chance(85));
        json!({
            "topologyKey": key,
            "maxSkew": self.pick(&[1, 1, 1, 2]),
            "whenUnsatisfiable": if required { "DoNotSchedule" } else { "ScheduleAnyway" },
            "minDomains": self.maybe(if required { 25 } else { 0 }, |it| json!(it.pick(&[2, 3, 6]))),
            "nodeAffinityPolicy": self.maybe_of(40, &["Honor", "Ignore"]),
            "nodeTaintsPolicy": self.maybe_of(40, &["Honor", "Ignore"]),
            "matchLabelKeys": self.maybe(if selector.is_null() { 0 } else { 15 }, |_| json!(["version"])),
            "labelSelector": selector,
        })
    }

    fn container(&mut self, name: &str, largest: u32) -> Value {
        // Dongles are Mesos scalars, while only the Nodes have licences and huge pages.
        let limits = json!({
            "example.com/dongle": self.maybe_of(10, &["1", "2"]),
            "example.com/licence": self.maybe_of(10, &["1", "2"]),
            "hugepages-2Mi": self.maybe_of(8, &["2Mi", "4Mi"]),
        });
        let requests = json!({
            "cpu": format!("{}m", self.random.u32(1..=largest) * 100),
            "memory": format!("{}Mi", self.random.u32(1..=largest) * 100),
            "ephemeral-storage": self.maybe_of(15, &["500Mi", "1000Mi"]),
        });
        // The agents declare port 31000, and not 80.
        let port = |it: &mut Self| {
            let address = it.maybe_of(50, &["0.0.0.0", "192.0.2.1", "192.0.2.2"]);
            json!([{"containerPort": 1, "hostPort": it.pick(&[80, 31000]), "protocol": it.pick(&["TCP", "TCP", "UDP"]), "hostIP": address}])
        };
        json!({"name": name, "image": "a", "ports": self.maybe(25, port), "resources": {"requests": requests, "limits": limits}})
    }

    /// With a `node`, the pod is small and already bound to that node.
    pub(super) fn pod(&mut self, node: Option<String>) -> Value {
        let (is_bound, largest) = (node.is_some(), if node.is_some() { 3 } else { 9 });
        let unless_bound = |percent| if is_bound { 0 } else { percent };
        let terms = |it: &mut Self| json!({REQUIRED: it.one_or_two(Self::term)});
        let toleration = |it: &mut Self| match it.pick(&["", "t", "t", "u", "node.kubernetes.io/unschedulable"]) {
            key @ ("t" | "u") if it.chance(50) => json!({"key": key, "value": it.maybe_of(70, &["x", "y"])}),
            key => json!({"key": key, "operator": "Exists", "effect": it.maybe_of(50, &["NoSchedule", "NoExecute"])}),
        };
        let init = |it: &mut Self| {
            let mut container = it.container("init", largest);
            container["restartPolicy"] = it.maybe_of(50, &["Always"]);
            json!([container])
        };
        let spreads = |it: &mut Self| {
            it.pick(&[&[ZONE][..], &[HOST], &["rack"], &[ZONE, HOST]]).iter().map(|key| it.spread(key)).collect()
        };
        let volumes = |it: &mut Self| {
            let claims = it.claims.iter().cycle().skip(it.random.usize(..3)).take(it.random.usize(1..=2));
            claims.map(|claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}})).collect()
        };
        let spec = json!({
            "nodeName": node,
            "containers": [self.container("main", largest)],
            "initContainers": self.maybe(15, init),
            "tolerations": self.maybe(50, |it| it.one_or_two(toleration)),
            "nodeSelector": self.maybe(unless_bound(10), |it| json!({ZONE: it.pick(&["a", "b"])})),
            "topologySpreadConstraints": self.maybe(unless_bound(45), spreads),
            "volumes": self.maybe(20, volumes),
            "affinity": {
                "nodeAffinity": self.maybe(unless_bound(20), |it| json!({REQUIRED: it.node_selector()})),
                "podAffinity": self.maybe(20, terms),
                "podAntiAffinity": self.maybe(if is_bound { 10 } else { 25 }, terms),
            },
        });
        let labels = json!({"app": self.pick(&["web", "db"]), "tier": self.maybe_of(50, &["front"]), "version": self.maybe_of(70, &["1", "2"])});
        let namespace =
            if spec["volumes"].is_null() && self.chance(20) { self.pick(&NAMESPACES) } else { NAMESPACES[0] };
        prune(json!({"metadata": {"generateName": "p-", "namespace": namespace, "labels": labels}, "spec": spec}))
    }

    pub(super) fn volume(&mut self, number: usize) -> Value {
        let (key, value) =
            if self.chance(60) { (HOST, self.node_name()) } else { (ZONE, self.pick(&["a", "b"]).to_owned()) };
        let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]}});
        let labels = json!({"speed": self.pick(&["fast", "slow"]), ZONE: self.maybe_of(25, &["a", "a__b"])});
        prune(json!({
            "metadata": {"name": format!("v{number}-{}", self.seed), "labels": labels},
            "spec": {
                "hostPath": {"path": "/srv"},
                "storageClassName": self.pick(&["local", "local", "local", "zoned"]),
                "capacity": {"storage": self.pick(&["1Gi", "5Gi"])},
                "accessModes": self.pick(&[&["ReadWriteOnce"][..], &["ReadWriteOnce", "ReadWriteMany"]]),
                "nodeAffinity": self.maybe(75, |_| affinity),
            },
        }))
    }

    pub(super) fn claim(&mut self, name: &str, bound_to: Option<&Value>) -> Value {
        let annotations = bound_to.map(|_| json!({"pv.kubernetes.io/bind-completed": "yes"}));
        prune(json!({
            "metadata": {"name": name, "namespace": NAMESPACES[0], "annotations": annotations},
            "spec": {
                "volumeName": bound_to.map(|volume| &volume["metadata"]["name"]),
                "storageClassName": if self.chance(40) { "local" } else { self.pick(&CLASSES) },
                "accessModes": [self.pick(&["ReadWriteOnce", "ReadWriteOnce", "ReadWriteMany", "ReadWriteOncePod"])],
                "resources": {"requests": {"storage": self.pick(&["1Gi", "2Gi"])}},
                "selector": self.maybe(20, |_| json!({"matchLabels": {"speed": "fast"}})),
            },
        }))
    }
}

/// Removes every field that is `null`.
fn prune(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            fields.into_iter().filter(|(_, it)| !it.is_null()).map(|(key, it)| (key, prune(it))).collect()
        }
        Value::Array(items) => items.into_iter().map(prune).collect(),
        other => other,
    }
}
