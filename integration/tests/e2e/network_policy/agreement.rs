//! Real connections under generated policies, against the model.

use std::net::SocketAddrV4;
use std::ops::Range;
use std::time::Duration;

use mesolet_integration::{Api, Cluster, NetworkNamespace, pod, wait_for};
use serde_json::{Value, json};

use super::dials::{self, Dial, Party};
use super::generate::{Generator, NAMESPACES, PORTS};
use super::model::{Model, Protocol};
use super::prober::{MOST_FAILURES, Prober};
use super::sockets::Endpoint;
use super::{AGENTS, create, create_namespace, deny_all, parse_address, path, policies_of, relabel, wait_until_ready};

const MARKER: &str = "marker";
const MOST_SHOWN: usize = 8;

pub(super) fn check(cluster: &Cluster, api: &Api, seeds: Range<u64>) {
    let markers = Markers::create(api);
    let (mut parties, dials) = dials::start(cluster, api);
    let markers = markers.listen(api);
    let endpoints = Vec::from_iter(parties.iter().map(|party| party.endpoint.clone()));
    let addresses = Vec::from_iter(endpoints.iter().map(|endpoint| endpoint.address));
    let mut prober = Prober::new(&endpoints, &dials);
    prober.check_without_policies(&parties);

    let (mut model, mut failed) = (Model::default(), Vec::new());
    create(api, "networkpolicies", &deny_all(MARKER, "closed", json!({}), &["Ingress"]));
    create(api, "networkpolicies", &deny_all(MARKER, "open", json!({}), &["Ingress"]));
    for seed in seeds.clone() {
        NAMESPACES.into_iter().for_each(|name| _ = api.delete(&policies_of(name), None).unwrap());
        model.policies = Generator::new(seed, &addresses).policies();
        model.policies.iter().for_each(|policy| _ = create(api, "networkpolicies", policy));
        // Every second set changes only policies.
        if seed % 2 == 0 || seed == seeds.start {
            model.namespaces = relabel_all(api, &mut parties, seed / 2);
        }
        markers.wait_until_applied(api, seed);
        let disagreements = prober.compare(&model, &parties, seed as usize);
        if let Some((first, _)) = disagreements.first() {
            eprintln!("SEED={seed}: {} disagreements", disagreements.len());
            disagreements.iter().take(MOST_SHOWN).for_each(|(_, text)| eprintln!("  {text}"));
            first.iter().for_each(|dial| explain(dial, &model, &parties));
            failed.push(seed);
            assert!(failed.len() < MOST_FAILURES, "the sets {failed:?} disagree with the model");
        }
    }
    assert!(failed.is_empty(), "the sets {failed:?} disagree with the model");
    for (kind, [denied, allowed]) in prober.counts {
        eprintln!("{kind}: {allowed} allowed, {denied} denied");
        assert!(allowed.min(denied) * 10 > allowed + denied, "the sets are one-sided for {kind}");
    }
    for name in NAMESPACES.into_iter().chain([MARKER]) {
        api.delete(&policies_of(name), None).unwrap();
    }
}

/// Gives every pod and namespace new labels, and returns the namespaces once the scheduler has published the pods'.
fn relabel_all(api: &Api, parties: &mut [Party], round: u64) -> Vec<Value> {
    let (mut generator, stamp) = (Generator::new(!round, &[]), format!("round-{round}-labels"));
    for pod in parties.iter_mut().filter_map(|party| party.object.as_mut()) {
        let mut labels = generator.labels();
        labels["round"] = stamp.as_str().into();
        *pod = relabel(api, &path("pods", pod), labels);
    }
    let namespaces = NAMESPACES.map(|name| relabel(api, &format!("/api/v1/namespaces/{name}"), generator.labels()));
    let pods = parties.iter().filter(|party| party.end().pod.is_some()).count();
    wait_for("the pods' records", || {
        let records = api.list("/api/v1/namespaces/mesolet-network/configmaps").unwrap();
        records.iter().filter(|record| record["data"].to_string().contains(&stamp)).count() == pods
    });
    namespaces.into()
}

/// Prints all that bears on one connection.
fn explain(dial: &Dial, model: &Model, parties: &[Party]) {
    for pod in [dial.client, dial.server].into_iter().filter_map(|index| parties[index].end().pod) {
        let meta = &pod["metadata"];
        let namespace = model.namespaces.iter().find(|it| it["metadata"]["name"] == meta["namespace"]).unwrap();
        eprintln!("  {} at {} has {}", meta["name"], pod["status"]["podIP"], meta["labels"]);
        eprintln!("    its namespace has {}", namespace["metadata"]["labels"]);
        model.selecting(pod).for_each(|policy| eprintln!("    it is selected by {}", policy["spec"]));
    }
}

/// A pod on each agent, which shows when both nodes have applied every earlier write.
///
/// A node watches policies, namespaces, its own pods and other pods' records, and each watch keeps its order. After a
/// set, one object of each kind is changed so that the two pods connect only when the server's node has all four.
struct Markers<T>([T; 2]);

impl Markers<Value> {
    fn create(api: &Api) -> Self {
        create_namespace(api, MARKER);
        Self(AGENTS.map(|agent| {
            let mut pod = pod(agent, json!({"nodeName": agent, "containers": [{}]}));
            pod["metadata"]["namespace"] = MARKER.into();
            create(api, "pods", &pod)
        }))
    }

    fn listen(self, api: &Api) -> Markers<Endpoint> {
        Markers(self.0.map(|pod| {
            let pod = wait_until_ready(api, &pod);
            Endpoint::new(NetworkNamespace::of_pod(&pod), parse_address(&pod["status"]["podIP"]), &PORTS)
        }))
    }
}

impl Markers<Endpoint> {
    fn wait_until_applied(&self, api: &Api, seed: u64) {
        let labels = json!({"set": seed.to_string()});
        let selector = json!({"matchLabels": labels});
        let from = [json!({"podSelector": selector, "namespaceSelector": selector})];
        // Not the last set's port, which stays open until the first of these changes arrives.
        let port = PORTS[seed as usize % 2];
        let spec = json!({"podSelector": selector, "ingress": [{"from": from, "ports": [{"port": port}]}]});
        api.merge(&format!("{}/open", policies_of(MARKER)), &json!({"spec": spec})).unwrap();
        relabel(api, &format!("/api/v1/namespaces/{MARKER}"), labels.clone());
        for agent in AGENTS {
            relabel(api, &format!("/api/v1/namespaces/{MARKER}/pods/{agent}"), labels.clone());
        }
        for (client, server) in [(&self.0[0], &self.0[1]), (&self.0[1], &self.0[0])] {
            let (target, timeout) = (SocketAddrV4::new(server.address, port), Some(Duration::from_millis(10)));
            let open = || server.open(Protocol::Tcp, target, port, timeout).map(drop);
            client.network.enter(|| wait_for("the set to be applied", open));
        }
    }
}
