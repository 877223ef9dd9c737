//! Whether one pod may connect to another, a Service or an address, and which policy decides that.
//!
//! It asks only the API server. So it works with no scheduler, and shows no labels that the user could not read anyway.
//!
//! | module | job |
//! |---|---|
//! | `destination`, `resolve` | The argument of `--to`, and the pods and ports that it leads to. |
//! | `reader`, `observed` | Calls to the API server, and what they found. |
//! | `diagnose`, `rules` | Pure. The verdict with its cause, and what each rule makes of the connection. |
//! | `report` | The answer. |

mod destination;
mod diagnose;
mod observed;
mod reader;
mod report;
mod resolve;
mod rules;

use std::collections::BTreeSet;
use std::fmt::Display;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Event, Namespace, Node};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ListParams;
use kube::{Client, ResourceExt};
use mesolet_contract::annotations::EXECUTOR_ID;
use mesolet_contract::mesos_access;
use mesolet_network::policy::{FAILED_TO_APPLY, NAMESPACE, PodRecord};
use mesolet_network::{PEER_ANNOTATION, protected};
use mesolet_pod::NamespacedName;
use mesolet_scheduler::{CONFIG_MAP, FRAMEWORK_ID, LeaderRecord, PolicyEnforcement};

pub use self::destination::{Destination, InvalidDestination};
use self::observed::{End, Observed, Path};
pub use self::reader::Error;
use self::reader::{Reader, get, list};
pub use self::report::{ConnectionReport, EndReport, PathReport, PolicyReport, RuleReport, Verdict};
use crate::report::VERSION;

const CONCURRENT_READS: usize = 16;

/// It fails if it cannot read the pods, their namespaces or their policies. Anything else that is missing is a note.
pub async fn ask(
    api: Client,
    client: &NamespacedName,
    to: &Destination,
    leader: Result<LeaderRecord, impl Display>,
) -> Result<ConnectionReport, Error> {
    let (reader, mut notes) = (Reader(api), Vec::new());
    let from = End::of_pod(&reader.pod(&client.namespace, &client.name, "").await?);
    let paths = reader.paths(&client.namespace, from.report.node.as_deref(), to).await?;
    let servers = paths.iter().filter_map(|path| if let Path::To(server, _) = path { Some(server) } else { None });
    let ends = Vec::from_iter([&from].into_iter().chain(servers));

    let enforcement = leader.as_ref().ok().and_then(|record| record.policy_enforcement);
    if enforcement.is_none() {
        let cause = leader.as_ref().map_or_else(ToString::to_string, |_| {
            "no scheduler that does is on record; check --framework-name and --scheduler-namespace".to_owned()
        });
        notes.push(format!("this assumes that mesolet enforces policies: {cause}"));
    }
    let nodes = nodes_of(&reader, &ends).await.unwrap_or_default();
    let names = |is_wanted: fn(&Node) -> bool| nodes.iter().filter(|it| is_wanted(it)).map(Node::name_any).collect();
    let (policies, refused_policies, namespaces, records, mesos) = Default::default();
    let mut observed = Observed {
        enforcement: enforcement.unwrap_or(PolicyEnforcement::Enforced),
        mesos_access_namespaces: leader.unwrap_or_default().mesos_access_namespaces,
        foreign_nodes: names(|node| [FRAMEWORK_ID, CONFIG_MAP].iter().all(|key| !has_annotation(node, key))),
        unannounced_nodes: names(|node| has_annotation(node, EXECUTOR_ID) && !has_annotation(node, PEER_ANNOTATION)),
        policies,
        refused_policies,
        namespaces,
        records,
        mesos,
    };
    for namespace in BTreeSet::from_iter(ends.iter().filter_map(|end| Some(&end.pod.as_ref()?.namespace))) {
        let labels = get::<Namespace>(reader.all(), namespace).await?.and_then(|it| it.metadata.labels);
        observed.namespaces.insert(namespace.clone(), labels.unwrap_or_default());
        let policies = list::<NetworkPolicy>(reader.within(namespace), ListParams::default()).await?;
        for (policy, note) in refusals(&reader, namespace, &policies).await.unwrap_or_default() {
            observed.refused_policies.insert(policy);
            notes.push(note);
        }
        observed.add_policies(policies, from.report.address);
    }
    if let Err(error) = read_published(&reader, &ends, &mut observed).await {
        notes.push(format!("this leaves out Mesos's closed ports, and assumes that nodes know these pods: {error}"));
    }
    notes.extend(observed.foreign_nodes.iter().map(|name| format!("the node {name} is not one of mesolet's")));
    notes.extend(BTreeSet::from_iter(ends.iter().filter_map(|end| observed.remarks(end))));
    if !observed.mesos.is_empty() && paths.iter().any(|path| matches!(path, Path::To(End { pod: None, .. }, None))) {
        notes.push("give a port to see whether it is one of Mesos's, which are closed to pods".to_owned());
    }

    let mut paths = Vec::from_iter(paths.iter().map(|path| observed.diagnose(&from, path)));
    paths.sort_by_key(|path| path.verdict);
    Ok(ConnectionReport { version: VERSION, client: from.report, verdict: Verdict::of_all(&paths), paths, notes })
}

async fn read_published(reader: &Reader, ends: &[&End], observed: &mut Observed) -> Result<(), Error> {
    let mesos = get::<ConfigMap>(reader.within(NAMESPACE), mesos_access::CONFIG_MAP).await?;
    observed.mesos = mesos.as_ref().map(protected::published).unwrap_or_default();
    let addresses =
        BTreeSet::from_iter(ends.iter().filter(|end| end.pod.is_some()).filter_map(|end| end.report.address));
    let record = async |address| {
        let found = get(reader.within(NAMESPACE), &PodRecord::name(address)).await?;
        Ok((address, found.as_ref().and_then(PodRecord::from_config_map)))
    };
    observed.records = stream::iter(addresses).map(record).buffered(CONCURRENT_READS).try_collect().await?;
    Ok(())
}

/// A node may refuse a policy that is valid by itself, and says so only in an event. Returns each name with a note.
async fn refusals(
    reader: &Reader,
    namespace: &str,
    policies: &[NetworkPolicy],
) -> Result<BTreeSet<(String, String)>, Error> {
    let refused = ListParams::default().fields(&format!("involvedObject.kind=NetworkPolicy,reason={FAILED_TO_APPLY}"));
    let note = |event: Event| {
        let policy = policies.iter().find(|policy| policy.metadata.uid == event.involved_object.uid)?;
        let (node, message) = (event.source?.host?, event.message?);
        let name = format!("{namespace}/{}", policy.name_any());
        Some((name.clone(), format!("the node {node} has lately failed to apply {name}: {message}")))
    };
    Ok(list(reader.within(namespace), refused).await?.into_iter().filter_map(note).collect())
}

fn has_annotation(node: &Node, key: &str) -> bool {
    node.annotations().contains_key(key)
}

async fn nodes_of(reader: &Reader, ends: &[&End]) -> Result<Vec<Node>, Error> {
    let names = BTreeSet::from_iter(ends.iter().filter_map(|end| end.report.node.as_ref()));
    let nodes = stream::iter(names).map(|name| get::<Node>(reader.all(), name)).buffered(CONCURRENT_READS);
    let nodes: Vec<_> = nodes.try_collect().await?;
    Ok(nodes.into_iter().flatten().collect())
}
