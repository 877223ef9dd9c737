//! NetworkPolicies, by real packets on two agents.
//!
//! | module | job |
//! |---|---|
//! | `agreement` | Generated sets of policies (`generate`), against an independent `model`. |
//! | `dials`, `prober` | Its pods and Services, and one pass over all their connections. |
//! | `fail_closed` | Pods that dial without pause (`testbed`, `dialer`), under churn and faults. |
//! | `recovery` | A flushed ruleset, and a policy that cannot be applied. |
//! | `sockets` | The test's own sockets, inside pods and hosts. |

mod agreement;
#[expect(dead_code, reason = "a program of its own, which is declared here to be linted")]
mod dialer;
mod dials;
mod fail_closed;
mod generate;
mod model;
mod prober;
mod recovery;
mod sockets;
mod testbed;

use std::net::Ipv4Addr;

use mesolet_integration::{Api, Cluster, Machine, Runtime, wait_for};
use serde_json::{Value, json};

use self::fail_closed::Churn;

const AGENTS: [&str; 2] = ["agent-1", "agent-2"];

fn on_cluster(runtime: Runtime, test: impl FnOnce(&Machine, &Cluster, &Api)) {
    let machine = Machine::without_runtime();
    let cluster = machine.start_cluster(runtime, 2, &["--arg=agent=--resources=cpus:8;mem:8192"]);
    test(&machine, &cluster, &cluster.api());
}

#[test]
fn a_sample_of_policies_and_faults() {
    on_cluster(Runtime::Cri, |machine, cluster, api| {
        machine.check("connections agree with the model", || agreement::check(cluster, api, 0..6));
        machine.check("no denied packet arrives", || {
            let mut churn = Churn::start(machine, cluster, api, 1);
            churn.run(&fail_closed::SAMPLE);
            churn.check_that_leaks_are_seen();
        });
    });
}

#[test]
#[ignore = "make test-long"]
fn two_hundred_sets_of_policies_agree_with_the_model() {
    let first = std::env::var("SEED").map_or(0, |seed| seed.parse().expect("SEED is a number"));
    on_cluster(Runtime::Docker, |_, cluster, api| agreement::check(cluster, api, first..first + 200));
}

#[test]
#[ignore = "make test-long"]
fn no_denied_packet_arrives_under_churn_and_faults_on_cri() {
    no_denied_packet_arrives(Runtime::Cri);
}

#[test]
#[ignore = "make test-long"]
fn no_denied_packet_arrives_under_churn_and_faults_on_docker() {
    no_denied_packet_arrives(Runtime::Docker);
}

fn no_denied_packet_arrives(runtime: Runtime) {
    on_cluster(runtime, |machine, cluster, api| {
        let mut churn = Churn::start(machine, cluster, api, 6);
        churn.run(&fail_closed::every_round());
        churn.check_open_connections();
        churn.check_that_leaks_are_seen();
    });
}

#[test]
#[ignore = "make test-long"]
fn pods_are_closed_by_a_policy_that_cannot_be_applied_and_again_after_a_flush() {
    on_cluster(Runtime::Cri, recovery::check);
}

fn collection(resource: &str, namespace: &str) -> String {
    let group = if resource == "networkpolicies" { "apis/networking.k8s.io/v1" } else { "api/v1" };
    format!("/{group}/namespaces/{namespace}/{resource}")
}

fn policies_of(namespace: &str) -> String {
    collection("networkpolicies", namespace)
}

fn path(resource: &str, object: &Value) -> String {
    let [namespace, name] = ["namespace", "name"].map(|field| object["metadata"][field].as_str().unwrap());
    format!("{}/{name}", collection(resource, namespace))
}

#[track_caller]
fn create(api: &Api, resource: &str, object: &Value) -> Value {
    let created = api.create(&collection(resource, object["metadata"]["namespace"].as_str().unwrap()), object);
    created.unwrap_or_else(|error| panic!("{error}: {object}"))
}

/// Returns when pods can be created in it.
fn create_namespace(api: &Api, name: &str) {
    api.create("/api/v1/namespaces", &json!({"metadata": {"name": name}})).unwrap();
    create(api, "serviceaccounts", &json!({"metadata": {"name": "default", "namespace": name}}));
}

fn deny_all(namespace: &str, name: &str, selector: Value, types: &[&str]) -> Value {
    json!({"metadata": {"name": name, "namespace": namespace}, "spec": {"podSelector": selector, "policyTypes": types}})
}

fn relabel(api: &Api, path: &str, labels: Value) -> Value {
    api.merge(path, &json!({"metadata": {"labels": labels}})).unwrap()
}

#[track_caller]
fn wait_until_ready(api: &Api, pod: &Value) -> Value {
    wait_for(&format!("{} to be ready", pod["metadata"]["name"]), || {
        let pod = api.get(&path("pods", pod)).unwrap();
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        let ready = conditions.any(|it| it["type"] == "Ready" && it["status"] == "True");
        if ready { Ok(pod) } else { Err(pod["status"].to_string()) }
    })
}

fn parse_address(text: &Value) -> Ipv4Addr {
    text.as_str().unwrap().parse().unwrap()
}
