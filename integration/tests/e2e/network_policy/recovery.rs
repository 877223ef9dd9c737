//! A policy that cannot be applied, and a ruleset that someone has flushed.

use mesolet_integration::{Api, Cluster, Machine, pod, wait_for};
use serde_json::json;

use super::fail_closed::{endpoint, wait_until_closed, wait_until_open};
use super::{AGENTS, collection, create, create_namespace, deny_all, path, wait_until_ready};

const NAMESPACE: &str = "recovery";

pub(super) fn check(machine: &Machine, cluster: &Cluster, api: &Api) {
    create_namespace(api, NAMESPACE);
    let pods = [("server", 0), ("friend", 0), ("stranger", 0), ("far-friend", 1)].map(|(name, agent)| {
        let mut pod = pod(name, json!({"nodeName": AGENTS[agent], "containers": [{}]}));
        let labels = json!({"role": name.trim_start_matches("far-")});
        pod["metadata"] = json!({"name": name, "namespace": NAMESPACE, "labels": labels});
        create(api, "pods", &pod)
    });
    let [server, friend, stranger, far_friend] = pods.map(|pod| endpoint(&wait_until_ready(api, &pod)));
    wait_until_open(&stranger, &server);
    let mut policy = deny_all(NAMESPACE, "friends", json!({"matchLabels": {"role": "server"}}), &["Ingress"]);
    policy["spec"]["ingress"] = json!([{"from": [{"podSelector": {"matchLabels": {"role": "friend"}}}]}]);
    create(api, "networkpolicies", &policy);
    wait_until_closed(&stranger, &server);

    machine.check("a policy that cannot be applied closes its pods, and has an event", || {
        // It would allow everything, if it had one port fewer.
        let ports = Vec::from_iter((1..=5001).map(|port| json!({"port": port})));
        let mut policy = deny_all(NAMESPACE, "huge", json!({}), &["Ingress"]);
        policy["spec"]["ingress"] = json!([{"ports": ports}, {}]);
        let policy = create(api, "networkpolicies", &policy);
        wait_until_closed(&friend, &stranger);
        wait_until_closed(&stranger, &far_friend);
        let event = wait_for("an event", || {
            let events = api.list(&collection("events", NAMESPACE)).unwrap();
            events.into_iter().find(|event| event["involvedObject"]["uid"] == policy["metadata"]["uid"])
        });
        assert_eq!([&event["type"], &event["reason"]], ["Warning", "FailedToApply"]);
        assert!(event["message"].as_str().unwrap().contains("ports"), "{event}");
        // What another policy allows stays allowed.
        wait_until_open(&far_friend, &server);
        api.delete(&path("networkpolicies", &policy), None).unwrap();
        wait_until_open(&friend, &stranger);
    });
    machine.check("a flushed ruleset is restored", || {
        cluster.on(AGENTS[0], &["nft", "flush", "ruleset"]).success();
        wait_until_closed(&stranger, &server);
        [&friend, &far_friend].into_iter().for_each(|client| wait_until_open(client, &server));
        wait_until_open(&far_friend, &stranger);
    });
}
