//! What the scheduler publishes for NetworkPolicy, and what `why --to` makes of it. The API server is real. The test
//! stands in for the kubelets of the Nodes `n1` and `n2`, and writes their pods' statuses.

use std::path::{Path, PathBuf};
use std::process::Command;

use mesolet_integration::*;
use serde_json::{Value, json};

const RBAC: &str = include_str!("../../../../deploy/rbac.yaml");
const RECORDS: &str = "/api/v1/namespaces/mesolet-network/configmaps";
const POLICIES: &str = "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies";
const OWNER: &str = "k8s.mesosphere.io/framework-config-map";

struct Fixture<'m> {
    machine: &'m Machine,
    plane: ControlPlane<'m>,
    mesos: Mesos<'m>,
    api: Api,
    kubeconfig: PathBuf,
}

impl<'m> Fixture<'m> {
    /// It has the pods `web`, at 10.9.1.2 on `n1`, and `db`, at 10.9.2.2 on `n2`.
    fn start(machine: &'m Machine) -> Self {
        let (mesos, plane) = (machine.start_mesos(&[]), machine.start_control_plane());
        let (api, kubeconfig) = (plane.api(), plane.kubeconfig_for("mesolet-scheduler", None));
        let fixture = Self { machine, plane, mesos, api, kubeconfig };
        (1..=2).for_each(|number| fixture.add_node(number, "kube-system/mesolet"));
        fixture.add_pod("web", "n1", "10.9.1.2");
        fixture.add_pod("db", "n2", "10.9.2.2");
        fixture
    }

    fn add_node(&self, number: u8, owner: &str) {
        let metadata = json!({"name": format!("n{number}"), "annotations": {OWNER: owner}});
        let node = json!({"metadata": metadata, "spec": {"podCIDR": format!("10.9.{number}.0/24")}});
        self.api.create("/api/v1/nodes", &node).unwrap();
    }

    /// Its name is `secret-APP`.
    fn add_pod(&self, app: &str, node: &str, address: &str) {
        let metadata = json!({"name": format!("secret-{app}"), "labels": {"app": app}, "annotations": {"a": "secret"}});
        let containers =
            json!([{"name": "secret", "image": "secret", "ports": [{"name": "sql", "containerPort": 5432}]}]);
        let pod = json!({"metadata": metadata, "spec": {"nodeName": node, "containers": containers}});
        self.api.create("pods", &pod).unwrap();
        self.api.merge(&format!("pods/secret-{app}/status"), &json!({"status": {"podIP": address}})).unwrap();
    }

    fn relabel(&self, pod: &str, app: &str) {
        self.api.merge(&format!("pods/secret-{pod}"), &json!({"metadata": {"labels": {"app": app}}})).unwrap();
    }

    fn command(&self, kubeconfig: &Path, flags: &[&str]) -> Command {
        let mut command = self.machine.mesolet(&["scheduler", "--master", self.mesos.master(), "--leader-elect=false"]);
        command.args(["--agent-selector=none", "--run-proxy=false"]).args(flags);
        command.arg("--kubeconfig").arg(kubeconfig).arg("--executor-path").arg(self.machine.binary());
        command
    }

    fn start_scheduler(&self, kubeconfig: &Path, flags: &[&str]) -> Process {
        let process = self.machine.spawn(self.command(kubeconfig, flags));
        process.wait_for_stderr("subscribed as framework");
        process
    }

    /// Each is `HOST=APP`, such as `1-2=web` for 10.9.1.2. Returns the ConfigMaps.
    #[track_caller]
    fn wait_for_records(&self, expected: &[&str]) -> Vec<Value> {
        wait_for(&format!("the records {expected:?}"), || {
            let mut records = self.api.list(RECORDS).unwrap();
            records.retain(|it| it["metadata"]["name"].as_str().unwrap().starts_with("pod-"));
            let found = Vec::from_iter(records.iter().map(|it| {
                let record: Value =
                    serde_json::from_str(it["data"]["pod.v1"].as_str().unwrap_or("")).unwrap_or_default();
                let host = it["metadata"]["name"].as_str().unwrap().trim_start_matches("pod-10-9-");
                format!("{host}={}", record["labels"]["app"].as_str().unwrap_or("?"))
            }));
            if found == expected { Ok(records) } else { Err(format!("{found:?}")) }
        })
    }

    fn add_policy(&self, name: &str, ingress: Value) {
        let spec = json!({"podSelector": {"matchLabels": {"app": "db"}}, "ingress": ingress});
        self.api.create(POLICIES, &json!({"metadata": {"name": name}, "spec": spec})).unwrap();
    }

    #[track_caller]
    fn wait_for_event(&self, policy: &str, reason: &str) -> Value {
        let path = format!("events?fieldSelector=involvedObject.name={policy},reason={reason}");
        wait_for(&format!("the event {reason}"), || self.api.list(&path).unwrap().pop())
    }

    fn run(&self, args: &[&str]) -> Output {
        self.machine.output(self.machine.mesolet(args).arg("--kubeconfig").arg(self.plane.kubeconfig()))
    }

    /// The verdict and the first cause, for a connection from `web`.
    fn why(&self, to: &str) -> String {
        let output = self.run(&["why", "secret-web", "--to", to, "-o=json"]).success();
        let report: Value = serde_json::from_str(&output.stdout).unwrap();
        format!("{} {}", report["verdict"].as_str().unwrap(), report["paths"][0]["cause"].as_str().unwrap())
    }
}

#[test]
fn the_scheduler_publishes_pods_and_why_explains_policies() {
    let machine = Machine::without_runtime();
    let fixture = Fixture::start(&machine);
    let Fixture { plane, api, .. } = &fixture;
    plane.apply(RBAC);
    let scheduler = fixture.start_scheduler(&fixture.kubeconfig, &[]);
    fixture.wait_for_records(&["1-2=web", "2-2=db"]);

    machine.check("a node learns only labels, addresses and named ports", || {
        let kubeconfig = plane.kubeconfig_for("system:node:n1", Some("system:nodes"));
        let as_node = |words: &str| {
            machine.output(machine.command("kubectl").arg("--kubeconfig").arg(&kubeconfig).args(words.split(' ')))
        };
        let records = as_node(&format!("get --raw {RECORDS}")).success().stdout;
        let uid = api.get("pods/secret-db").unwrap()["metadata"]["uid"].as_str().unwrap().to_owned();
        assert!(records.contains("5432") && !records.contains("secret") && !records.contains(&uid), "{records}");
        for words in [
            "get --raw /api/v1/namespaces/default/pods/secret-db",
            "get --raw /api/v1/pods",
            "get --raw /api/v1/configmaps",
            &format!("delete --raw {RECORDS}/pod-10-9-2-2"),
        ] {
            let refusal = as_node(words).expect_code(1).stderr;
            assert!(refusal.contains("Forbidden"), "{words}: {refusal}");
        }
    });

    machine.check("records follow labels, and the pod that has the address now", || {
        fixture.add_pod("liar", "n1", "10.9.2.2");
        fixture.add_pod("old", "n1", "10.9.1.3");
        fixture.relabel("web", "other");
        fixture.wait_for_records(&["1-2=other", "1-3=old", "2-2=db"]);
        fixture.add_pod("new", "n1", "10.9.1.3");
        fixture.relabel("old", "older");
        fixture.relabel("web", "web");
        fixture.wait_for_records(&["1-2=web", "1-3=new", "2-2=db"]);
        api.delete("pods/secret-old", Some(0)).unwrap();
        api.delete("pods/secret-liar", Some(0)).unwrap();
        api.merge("pods/secret-new/status", &json!({"status": {"phase": "Succeeded"}})).unwrap();
        fixture.wait_for_records(&["1-2=web", "2-2=db"]);
    });

    machine.check("records that are edited, deleted or made up are repaired", || {
        let stuck = json!({"immutable": true, "metadata": {"annotations": null, "finalizers": ["a.b/c"]}, "data": {"pod.v1": ""}});
        api.merge(&format!("{RECORDS}/pod-10-9-1-2"), &stuck).unwrap();
        api.delete(&format!("{RECORDS}/pod-10-9-2-2"), None).unwrap();
        api.create(RECORDS, &json!({"metadata": {"name": "pod-10-9-1-9"}})).unwrap();
        fixture.wait_for_records(&["1-2=web", "2-2=db"]);
        wait_for("the metrics", || {
            let metrics = http::get(super::LISTEN, "/metrics").unwrap().text();
            let has = |line| metrics.contains(&format!("\nmesolet_scheduler_{line}\n"));
            has("pod_records 2") && has("pending_pod_records 0")
        });
    });

    fixture.add_policy(
        "from-web",
        json!([{"from": [{"podSelector": {"matchLabels": {"app": "web"}}}], "ports": [{"port": "sql"}]}]),
    );
    machine.check("a policy that cannot be applied gets an event", || {
        fixture.add_policy("huge", json!([{"ports": Vec::from_iter((1..6000).map(|port| json!({"port": port})))}]));
        let event = fixture.wait_for_event("huge", "FailedToApply");
        assert!(event["type"] == "Warning" && event["message"].as_str().unwrap().contains("the limit is"), "{event}");
        assert!(plane.kubectl(&["events", "--for=networkpolicy/huge"]).contains("FailedToApply"));
        assert_eq!(api.list("events?fieldSelector=involvedObject.name=from-web").unwrap(), [Value::Null; 0]);
    });

    machine.check("why names the policy, for a pod, a Service or an address", || {
        let text = fixture.run(&["why", "secret-web", "--to=secret-db:80"]).success().stdout;
        assert!(text.contains("default/from-web") && text.contains("the peer matches, but"), "{text}");
        let ports = json!([{"name": "main", "port": 1, "targetPort": "sql", "nodePort": 30001}]);
        let spec = json!({"type": "NodePort", "externalIPs": ["10.8.0.1"], "ports": ports});
        let service = api.create("services", &json!({"metadata": {"name": "db"}, "spec": spec})).unwrap();
        assert_eq!(fixture.why("svc/db"), "denied no-endpoints");
        let slice = json!({
            "metadata": {"name": "db", "labels": {"kubernetes.io/service-name": "db"}}, "addressType": "IPv4",
            "ports": [{"name": "main", "port": 5432}], "endpoints": [{"addresses": ["10.9.2.2"]}],
        });
        api.create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", &slice).unwrap();
        for (to, expected) in [
            ("default/secret-db:sql", "allowed rule"),
            ("secret-db", "partly some-ports"),
            ("10.9.2.2:5432/udp", "denied ingress"),
            ("service/db:main", "allowed rule"),
            (&format!("{}:1", service["spec"]["clusterIP"].as_str().unwrap()), "allowed rule"),
            ("10.8.0.1:1", "unknown forwarded-port"),
            ("10.8.0.1:5050", "denied mesos-port"),
        ] {
            assert_eq!(fixture.why(to), expected, "{to}");
        }
        for (to, error) in [("db", "there is no pod default/db; for a Service"), ("svc/db:2", "it has 1/tcp (main)")] {
            let stderr = fixture.run(&["why", "secret-web", "--to", to]).expect_code(1).stderr;
            assert!(stderr.contains(error), "{stderr}");
        }
    });

    machine.step("a new scheduler writes only what has changed");
    drop(scheduler);
    fixture.add_pod("late", "n1", "10.9.1.4");
    api.delete(&format!("{RECORDS}/pod-10-9-1-2"), None).unwrap();
    assert_eq!(fixture.why("secret-db:sql"), "denied unpublished");
    let before = fixture.wait_for_records(&["2-2=db"]);
    let scheduler = fixture.start_scheduler(&fixture.kubeconfig, &[]);
    assert_eq!(fixture.wait_for_records(&["1-2=web", "1-4=late", "2-2=db"])[2], before[0]);

    machine.step("with policy off, records go and each policy says so");
    drop(scheduler);
    let _scheduler = fixture.start_scheduler(&fixture.kubeconfig, &["--network-policy=false"]);
    fixture.wait_for_records(&[]);
    fixture.wait_for_event("from-web", "NotEnforced");
    assert_eq!(fixture.why("secret-db:80"), "allowed not-enforced");
}

#[test]
#[ignore = "make test-long"]
fn missing_rights_are_named_or_repaired_and_teardown_spares_another_framework() {
    let machine = Machine::without_runtime();
    let fixture = Fixture::start(&machine);
    let Fixture { plane, api, kubeconfig, .. } = &fixture;
    plane.start_controllers(&["--controllers=namespace"]);

    machine.step("an administrator's scheduler creates the objects of rbac.yaml, and again when they are deleted");
    let scheduler = fixture.start_scheduler(plane.kubeconfig(), &[]);
    let granted = || {
        let pairs = [
            ("namespaces/mesolet-network/role", "configmaps"),
            ("clusterrole", "namespaces"),
            ("clusterrole", "networkpolicies"),
        ];
        let paths = pairs
            .iter()
            .flat_map(|(kind, name)| ["s", "bindings"].map(|end| format!("{kind}{end}/mesolet-node-{name}")));
        let objects = paths.map(|path| api.get(&format!("/apis/rbac.authorization.k8s.io/v1/{path}")).unwrap());
        Vec::from_iter(objects.filter(Value::is_object).map(|it| json!([it["rules"], it["roleRef"], it["subjects"]])))
    };
    let created = granted();
    plane.apply(RBAC);
    assert_eq!((created.len(), &created), (6, &granted()));
    let delete_namespace = || {
        let path = "/api/v1/namespaces/mesolet-network";
        let uid = api.delete(path, None).unwrap()["metadata"]["uid"].clone();
        wait_for("the namespace to go", || api.get(path).unwrap()["metadata"]["uid"] != uid);
    };
    delete_namespace();
    fixture.wait_for_records(&["1-2=web", "2-2=db"]);
    wait_for("the nodes' Role", || granted() == created);
    drop(scheduler);

    machine.step("any other says what to apply, as does doctor");
    plane.apply(RBAC);
    let scheduler = fixture.start_scheduler(kubeconfig, &[]);
    delete_namespace();
    let complaint = "the namespace mesolet-network does not exist; apply deploy/rbac.yaml";
    scheduler.wait_for_stderr(complaint);
    let report = machine
        .output(machine.mesolet(&["doctor", "--master", fixture.mesos.master(), "--kubeconfig"]).arg(kubeconfig));
    assert!(report.stdout.contains("the namespace mesolet-network does not exist"), "{}", report.stdout);
    plane.apply(RBAC);
    fixture.wait_for_records(&["1-2=web", "2-2=db"]);
    drop(scheduler);

    machine.step("nodes need to read policies only if they enforce them");
    plane.kubectl(&["delete", "clusterrolebinding", "mesolet-node-networkpolicies"]);
    let refusal = machine.output(fixture.command(kubeconfig, &[])).expect_code(1).stderr;
    assert!(refusal.contains("system:nodes may not watch networkpolicies; apply deploy/rbac.yaml"), "{refusal}");
    drop(fixture.start_scheduler(kubeconfig, &["--network-policy=false"]));
    plane.apply(RBAC);

    machine.step("teardown removes only its framework's records");
    fixture.add_node(3, "kube-system/second");
    fixture.add_pod("other", "n3", "10.9.3.2");
    let _first = fixture.start_scheduler(kubeconfig, &[]);
    let second = fixture.start_scheduler(plane.kubeconfig(), &["--framework-name=second", "--listen=127.0.0.1:10252"]);
    let before = fixture.wait_for_records(&["1-2=web", "2-2=db", "3-2=other"]);
    let mesos_keys = || api.get(&format!("{RECORDS}/mesos")).unwrap()["data"].as_object().map_or(0, |data| data.len());
    wait_for("both frameworks' addresses of Mesos", || mesos_keys() == 2);
    drop(second);
    fixture.run(&["teardown", "--yes"]).success();
    assert_eq!((&fixture.wait_for_records(&["3-2=other"])[0], mesos_keys()), (&before[2], 1));
}

#[test]
#[ignore = "make test-long"]
fn why_agrees_with_real_connections() {
    let machine = Machine::without_runtime();
    let settings = format!("--arg=scheduler=--settings={}", machine.write("settings.yaml", "{}").display());
    let cluster = machine.start_cluster(Runtime::Cri, 2, &[&settings, "--arg=scheduler=--leader-elect=false"]);
    for (name, node) in [("web", "agent-1"), ("db", "agent-2")] {
        let command = ["sh", "-c", "httpd -p 80 -h /; exec httpd -f -p 81 -h /"];
        let mut pod = pod(name, json!({"nodeName": node, "containers": [{"command": command}]}));
        pod["metadata"]["labels"] = json!({"app": name});
        cluster.apply(pod);
    }
    cluster.apply(
        "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: db}, spec: {podSelector: {matchLabels:
          {app: db}}, ingress: [{from: [{podSelector: {matchLabels: {app: web}}}], ports: [{port: 80}]}]}}",
    );
    cluster.wait_for_condition("pod/web", "Ready");
    let db = cluster.wait_for_condition("pod/db", "Ready")["status"]["podIP"].as_str().unwrap().to_owned();
    cluster.kubectl(&["expose", "pod/db", "--port=8080", "--target-port=80"]);
    let service = cluster.get("service/db")["spec"]["clusterIP"].as_str().unwrap().to_owned();
    let agree = |host: &str, port: &str, cause: &str| {
        wait_for(&format!("why to say {cause} of {host}:{port}, and be right"), || {
            let mut why = machine.mesolet(&["why", "web", "--to", &format!("{host}:{port}"), "--kubeconfig"]);
            let text = machine.output(why.arg(cluster.kubeconfig())).success().stdout;
            let connects =
                cluster.try_kubectl(&["exec", "web", "--", "nc", "-w", "1", host, port, "-e", "true"]).code == 0;
            let is_right = text.contains(&format!("[{cause}]")) && connects == (cause == "rule");
            if is_right && !text.contains("Note") { Ok(()) } else { Err(format!("connects: {connects}\n{text}")) }
        });
    };
    agree(&db, "80", "rule");
    agree(&service, "8080", "rule");
    agree(&db, "81", "ingress");
    agree("10.201.0.1", "5050", "mesos-port");
    cluster.kubectl(&["label", "pod/web", "app=other", "--overwrite"]);
    agree(&db, "80", "ingress");

    machine.step("with policy off, records are published until the executors are upgraded");
    let restart_scheduler = |settings: &str| {
        cluster.stop("scheduler");
        machine.write("settings.yaml", settings);
        cluster.start("scheduler");
    };
    let records = || cluster.kubectl(&["get", "--raw", RECORDS]);
    restart_scheduler("{network-policy: false, upgrade-parallelism: 0}");
    wait_for("the new scheduler", || cluster.list("events").iter().any(|it| it["reason"] == "NotEnforced"));
    cluster.kubectl(&["label", "pod/web", "app=web", "--overwrite"]);
    let connect = ["exec", "web", "--", "nc", "-w", "1", &db, "80", "-e", "true"];
    wait_for("the new label to let the pod in", || cluster.try_kubectl(&connect).code == 0);
    assert!(records().contains("pod.v1"));
    restart_scheduler("{network-policy: false}");
    wait_for("the records to go", || !records().contains("pod.v1"));
}
