use k8s_openapi::api::core::v1::Pod;
use mesolet_config::Endpoints;
use serde_json::{Value, json};

use super::*;

/// Its name is also its label `app`. It has the address `10.0.NODE.2`, and names the port 5432 `sql`.
fn pod(name: &str, node: u8, host_network: bool) -> End {
    let containers = json!([{"name": "main", "ports": [{"name": "sql", "containerPort": 5432}]}]);
    let pod: Pod = serde_json::from_value(json!({
        "metadata": {"namespace": "shop", "name": name, "labels": {"app": name}},
        "spec": {"nodeName": node.to_string(), "hostNetwork": host_network, "containers": containers},
        "status": {"podIP": format!("10.0.{node}.2"), "hostIP": format!("192.168.0.{node}")},
    }))
    .unwrap();
    End::of_pod(&pod)
}

fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

fn into_db(rules: Value) -> Value {
    json!({"podSelector": app("db"), "ingress": rules})
}

fn out_of_web(rules: Value) -> Value {
    json!({"podSelector": app("web"), "policyTypes": ["Egress"], "egress": rules})
}

/// The policies are named `p0`, `p1`, ...
fn cluster(specs: &[Value]) -> Observed {
    let policy = |(index, spec)| json!({"metadata": {"namespace": "shop", "name": format!("p{index}")}, "spec": spec});
    let (policies, refused_policies, unannounced_nodes, namespaces, records, foreign_nodes, mesos_access_namespaces) =
        Default::default();
    let (enforcement, mesos) = (PolicyEnforcement::Enforced, Endpoints::new([5050].into(), []));
    let mut observed = Observed {
        enforcement,
        policies,
        refused_policies,
        unannounced_nodes,
        namespaces,
        records,
        foreign_nodes,
        mesos,
        mesos_access_namespaces,
    };
    let objects = specs.iter().enumerate().map(|it| serde_json::from_value(policy(it)).unwrap());
    observed.add_policies(objects.collect(), Some([10, 0, 1, 2].into()));
    observed
}

fn ask(cluster: &Observed, client: End, server: End, port: Option<u16>) -> PathReport {
    cluster.diagnose(&client, &Path::To(server, port.map(|port| (Protocol::Tcp, port))))
}

fn web_to_db(cluster: &Observed, port: Option<u16>) -> PathReport {
    ask(cluster, pod("web", 1, false), pod("db", 2, false), port)
}

fn outcome(path: PathReport) -> (Verdict, &'static str) {
    (path.verdict, path.cause)
}

#[test]
fn a_denial_names_the_policies_and_what_each_rule_misses() {
    let cluster = cluster(&[
        into_db(json!([
            {"from": [{"podSelector": app("web")}], "ports": [{"port": "sql"}]},
            {"from": [{"namespaceSelector": app("x")}, {"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.0.1.0/24"]}}]},
        ])),
        into_db(json!([{"from": [{"ipBlock": {"cidr": "::ffff:10.0.0.0/104"}}]}])),
    ]);
    let path = web_to_db(&cluster, Some(80));
    assert_eq!(path.message, "the ingress of shop/db is isolated by shop/p0, shop/p1, and no rule allows shop/web");
    assert_eq!(
        Vec::from_iter(path.policies[0].rules.iter().map(|rule| &rule.message)),
        [
            "the peer matches, but the rule is for the server's tcp port named sql",
            "the port matches, but the rule is for all pods in namespaces with app=x, or 10.0.0.0/8 except 10.0.1.0/24"
        ]
    );
    assert!(path.fixes[0].starts_with("Correct shop/p1, which cannot be applied"), "{path:?}");
    assert_eq!(web_to_db(&cluster, Some(5432)).message, "it is allowed by ingress rule 1 of shop/p0");
}

#[test]
fn with_no_port_it_lists_those_that_both_directions_allow() {
    let ingress = into_db(json!([{"ports": [{"port": 80, "endPort": 90}, {"port": "sql"}, {"protocol": "UDP"}]}]));
    let with_egress = |ports| web_to_db(&cluster(&[ingress.clone(), out_of_web(json!([{"ports": ports}]))]), None);
    let some = with_egress(json!([{"port": 85, "endPort": 65535}, {"protocol": "UDP"}]));
    assert_eq!((some.verdict, &*some.message), (Partly, "it is allowed only on 85-90/tcp, 5432/tcp, any udp port"));
    assert_eq!(outcome(with_egress(json!([{"port": 443}]))), (Denied, "no-common-port"));
    assert_eq!(outcome(web_to_db(&cluster(&[into_db(json!([{}]))]), None)), (Allowed, "rule"));
}

#[test]
fn a_pod_is_open_to_itself_and_its_node_but_not_to_other_nodes() {
    let cluster = cluster(&[into_db(json!([{"from": [{"podSelector": {}}], "ports": [{"port": 1}]}]))]);
    let to_db = |client, port| outcome(ask(&cluster, client, pod("db", 2, false), Some(port)));
    assert_eq!(to_db(pod("db", 2, false), 80), (Allowed, "same-pod"));
    assert_eq!(to_db(pod("exporter", 2, true), 80), (Allowed, "own-node"));
    assert_eq!(to_db(pod("exporter", 1, true), 1), (Denied, "ingress"));
    assert_eq!(outcome(ask(&cluster, pod("web", 1, false), pod("db", 2, true), Some(80))), (Allowed, "not-isolated"));
}

#[test]
fn the_verdict_depends_on_who_enforces_policies() {
    let with = |enforcement| outcome(web_to_db(&Observed { enforcement, ..cluster(&[out_of_web(json!([]))]) }, None));
    assert_eq!(with(PolicyEnforcement::Enforced), (Denied, "egress"));
    assert_eq!(with(PolicyEnforcement::TurnedOff), (Allowed, "not-enforced"));
    assert_eq!(with(PolicyEnforcement::LeftToCni), (Unknown, "other-network"));
    let elsewhere = Observed { foreign_nodes: ["1", "2"].map(String::from).into(), ..cluster(&[into_db(json!([]))]) };
    assert_eq!(outcome(web_to_db(&elsewhere, None)), (Unknown, "other-network"));
}

#[test]
fn a_pod_that_is_not_published_matches_no_selector_on_another_node() {
    let mut cluster = cluster(&[into_db(json!([{"from": [{"podSelector": app("web")}]}]))]);
    let web = pod("web", 1, false);
    cluster.records.insert(web.report.address.unwrap(), None);
    assert_eq!(outcome(web_to_db(&cluster, Some(80))), (Denied, "unpublished"));
    assert_eq!(outcome(ask(&cluster, web.clone(), pod("db", 1, false), Some(80))), (Allowed, "rule"));
    cluster.records.insert(web.report.address.unwrap(), web.pod);
    assert_eq!(outcome(web_to_db(&cluster, Some(80))), (Allowed, "rule"));
}

#[test]
fn mesos_is_closed_until_the_namespace_has_the_label() {
    let mut cluster = cluster(&[]);
    let to_master =
        |cluster: &Observed| ask(cluster, pod("web", 1, false), End::of_address([192, 168, 0, 9].into()), Some(5050));
    assert!(to_master(&cluster).fixes[0].ends_with("label namespace shop k8s.mesosphere.io/mesos-access=true"));
    assert_eq!(outcome(web_to_db(&cluster, Some(5050))), (Allowed, "not-isolated"));
    for enforcement in [PolicyEnforcement::LeftToCni, PolicyEnforcement::RuntimeNetwork] {
        cluster.enforcement = enforcement;
        assert_eq!(web_to_db(&cluster, Some(5050)).fixes, ["Declare it as a containerPort of shop/db."]);
    }
    cluster.namespaces.insert("shop".to_owned(), [(LABEL.to_owned(), "true".to_owned())].into());
    assert_eq!(outcome(to_master(&cluster)), (Allowed, "not-isolated"));
}

#[test]
fn a_policy_past_its_namespaces_limit_is_not_counted_as_allowing() {
    let to_port = |port| json!({"ports": [{"port": port}]});
    let mut specs = vec![into_db(json!(vec![to_port(1); 2000])); 6];
    specs.push(into_db(json!([to_port(2)])));
    let cluster = cluster(&specs);
    assert_eq!(outcome(web_to_db(&cluster, Some(1))), (Allowed, "rule"));
    assert_eq!(outcome(web_to_db(&cluster, Some(2))), (Unknown, "refused-policy"));
    assert_eq!(outcome(web_to_db(&cluster, Some(3))), (Denied, "ingress"));
}

#[test]
fn a_denial_is_in_doubt_on_a_node_whose_executor_may_be_too_old() {
    let on_old_node = |specs: &[Value]| {
        outcome(web_to_db(&Observed { unannounced_nodes: ["2".to_owned()].into(), ..cluster(specs) }, Some(80)))
    };
    assert_eq!(on_old_node(&[into_db(json!([]))]), (Unknown, "old-executor"));
    assert_eq!(on_old_node(&[]), (Allowed, "not-isolated"));
}
