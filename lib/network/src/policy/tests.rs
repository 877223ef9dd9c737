use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::ruleset::{Expiry, NAMESPACE_LIMITS, PURPOSE, RulesetInputs, Size, ruleset};
use super::*;
use crate::host_ports::Protocol;
use crate::nft::{Element, Table, Tables};
use crate::test_bridge::{Pod, add_bridge, in_namespace, sh};

/// How long a connection that should be denied is given.
const DENIED: Duration = Duration::from_millis(150);
const ALLOWED: Duration = Duration::from_secs(20);

fn policy(name: &str, spec: Value) -> Policy {
    Policy::new(&serde_json::from_value(json!({"metadata": {"namespace": "ns", "name": name}, "spec": spec})).unwrap())
}

fn record(app: &str) -> PodRecord {
    let named_ports = [NamedPort { name: "web".into(), protocol: Protocol::Tcp, port: 80 }].into();
    PodRecord {
        id: String::new(),
        namespace: "ns".into(),
        labels: Some([("app".into(), app.into())].into()),
        named_ports,
    }
}

fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

/// With the names of the refused policies. The pods outside `pod_cidr` are other nodes'.
fn table(pod_cidr: &str, policies: &[Policy], pods: &[(IpAddr, &str)], limits: Size) -> (Table, Vec<String>) {
    expiring_table(pod_cidr, policies, pods, limits, Expiry { renewals: 0, seconds: 3600 })
}

fn expiring_table(
    pod_cidr: &str,
    policies: &[Policy],
    pods: &[(IpAddr, &str)],
    limits: Size,
    expiry: Expiry,
) -> (Table, Vec<String>) {
    let pod_cidr: IpNet = pod_cidr.parse().unwrap();
    let records = BTreeMap::from_iter(pods.iter().map(|&(address, app)| (address, record(app))));
    let local = records.iter().filter(|(address, _)| pod_cidr.contains(*address));
    let (local_pods, policies) = (local.map(|(address, pod)| (*address, pod)).collect(), Vec::from_iter(policies));
    let (policies, namespaces) = (&policies, &Namespaces::new());
    let made = ruleset(&RulesetInputs {
        pod_cidr,
        expiry,
        policies,
        limits,
        namespaces,
        local_pods: &local_pods,
        records: &records,
    });
    (made.table, made.refused.iter().map(|policy| policy.name.clone()).collect())
}

fn connect(client: &Pod, server: IpAddr, port: u16, wait: Duration) -> Option<TcpStream> {
    client.enter(|| TcpStream::connect_timeout(&(server, port).into(), wait).ok())
}

fn isolates(policy: &Policy) -> Vec<Direction> {
    policy.rules.keys().copied().collect()
}

#[test]
fn policy_types_default_to_ingress_and_to_egress_only_with_egress_rules() {
    assert_eq!(isolates(&policy("p", json!({"egress": []}))), [Direction::Ingress]);
    assert_eq!(isolates(&policy("p", json!({"egress": [{}]}))), Direction::BOTH);
    assert_eq!(isolates(&policy("p", json!({"policyTypes": ["Egress"], "ingress": [{}]}))), [Direction::Egress]);
}

#[test]
fn a_policy_that_cannot_be_read_isolates_its_pods_and_allows_nothing() {
    let unknown_operator = json!({"matchExpressions": [{"key": "a", "operator": "Gt", "values": ["1"]}]});
    for (rule, cause) in [
        (json!({"from": [{}]}), "a peer needs"),
        (json!({"from": [{"podSelector": unknown_operator}]}), "operator \"Gt\""),
        (json!({"from": [{"ipBlock": {"cidr": "::ffff:10.0.0.0/104"}}]}), "is not a CIDR"),
        (json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.1"]}}]}), "\"10.1\" is not a CIDR"),
        (json!({"ports": [{"port": 90, "endPort": 80}]}), "not a port"),
        (json!({"ports": [{"port": "web", "endPort": 80}]}), "not a port"),
        (json!({"ports": [{"protocol": "ICMP"}]}), "protocol \"ICMP\""),
        (json!({"ports": vec![json!({"port": 80}); 5000]}), "5002 rules, peers and ports"),
    ] {
        let broken = policy("p", json!({"podSelector": app("db"), "ingress": [{}, rule]}));
        assert!(broken.error.as_ref().unwrap().to_string().contains(cause), "{:?}", broken.error);
        assert_eq!(broken.rules, [(Direction::Ingress, vec![])].into());
        assert!(broken.selects(&record("db")) && !broken.selects(&record("web")));
    }
    let broken = policy("p", json!({"podSelector": unknown_operator, "policyTypes": ["Sideways"]}));
    assert!(broken.selects(&record("any")) && isolates(&broken) == Direction::BOTH);
}

#[test]
fn policies_past_a_namespaces_limits_only_isolate_and_older_ones_still_allow() {
    let allow =
        |name: &str| policy(name, json!({"podSelector": app(name), "ingress": [{"from": [{"podSelector": {}}]}]}));
    let pods = [([10, 0, 1, 2].into(), "old"), ([10, 0, 1, 3].into(), "new")];
    for limits in [Size { rules: 3, elements: 100 }, Size { rules: 100, elements: 3 }] {
        let (table, refused) = table("10.0.0.0/24", &[allow("old"), allow("new")], &pods, limits);
        assert_eq!(refused, ["new"]);
        assert_eq!((table.sets["ingress"].elements().len(), table.chains["ingress-ns"].rules.len()), (2, 2));
    }
}

#[test]
fn a_change_of_pods_changes_no_policys_rules() {
    let rule = json!({"from": [{"podSelector": app("web")}], "ports": [{"port": "web"}]});
    let policies = [policy("p", json!({"podSelector": app("db"), "ingress": [rule]}))];
    let pods = [([10, 0, 0, 2].into(), "db"), ([10, 0, 1, 2].into(), "web")];
    let [empty, full] = [&[], &pods[..]].map(|pods| table("10.0.0.0/24", &policies, pods, NAMESPACE_LIMITS).0);
    let differing = Vec::from_iter(empty.chains.keys().filter(|name| empty.chains[*name] != full.chains[*name]));
    // This chain names the cache.
    assert_eq!(differing, ["check"]);
}

#[test]
fn an_exception_is_cut_only_out_of_its_own_block() {
    let first = json!({"ipBlock": {"cidr": "10.0.0.9/22", "except": ["10.0.1.0/24", "10.0.2.0/24", "10.0.2.0/25"]}});
    let peers = json!([first, {"ipBlock": {"cidr": "10.0.2.128/25"}}, {"ipBlock": {"cidr": "::/0"}}]);
    let (table, _) = table("10.9.0.0/24", &[policy("p", json!({"ingress": [{"from": peers}]}))], &[], NAMESPACE_LIMITS);
    let (_, blocks) = table.sets.iter().find(|(name, _)| name.starts_with("blocks-")).unwrap();
    let expected = ["10.0.0.0/24", "10.0.2.128/25", "10.0.3.0/24"].map(|text| Element::Network(text.parse().unwrap()));
    assert_eq!(blocks.elements(), expected);
}

#[test]
fn as_root_rules_hold_on_real_packets_in_both_families() {
    for (pod_cidr, prefix, length) in [("10.0.0.0/24", "10.0.0.", 24), ("fd00::/64", "fd00::", 64)] {
        in_namespace(async move {
            let address = |host: u8| format!("{prefix}{host}/{length}");
            add_bridge(&address(1));
            sh("for it in /proc/sys/net/bridge/bridge-nf-call-ip*tables; do echo 1 >$it; done");
            let [db, web, other, unknown] =
                [("d", 2), ("w", 3), ("o", 4), ("u", 5)].map(|it| Pod::new(it.0, &address(it.1)));
            let node: IpAddr = format!("{prefix}1").parse().unwrap();
            let listeners = [80, 81].map(|port| db.enter(|| TcpListener::bind((db.address, port)).unwrap()));
            let _others = [other.enter(|| TcpListener::bind((other.address, 80))), TcpListener::bind((node, 80))];
            let rule = json!({"from": [{"podSelector": app("web")}], "ports": [{"port": "web"}, {"protocol": "UDP"}]});
            let spec = json!({"podSelector": app("db"), "policyTypes": ["Ingress", "Egress"], "ingress": [rule]});
            let (mut tables, policies) = (Tables::new(1, &[PURPOSE]), [policy("p", spec)]);
            let mut apply = async |label| {
                let pods = [(db.address, "db"), (web.address, label), (other.address, "other")];
                tables.apply(vec![table(pod_cidr, &policies, &pods, NAMESPACE_LIMITS).0]).await.unwrap();
            };
            apply("web").await;

            let mut client = connect(&web, db.address, 80, ALLOWED).expect("an allowed peer and port");
            let mut server = listeners[0].accept().unwrap().0;
            assert!(connect(&web, other.address, 80, ALLOWED).is_some(), "no policy selects either");
            assert!(TcpStream::connect_timeout(&(db.address, 81).into(), ALLOWED).is_ok(), "the pod's own node");
            for (client, server, port, what) in [
                (&web, db.address, 81, "another port"),
                (&other, db.address, 80, "another peer"),
                (&db, other.address, 80, "egress"),
                (&db, node, 80, "egress to the node"),
                (&unknown, other.address, 80, "an address with no pod"),
            ] {
                assert!(connect(client, server, port, DENIED).is_none(), "{what}");
            }
            let [sender, receiver] = [&web, &db].map(|pod| pod.enter(|| UdpSocket::bind((pod.address, 53)).unwrap()));
            receiver.set_read_timeout(Some(ALLOWED)).unwrap();
            sender.send_to(&[0; 4000], (db.address, 53)).unwrap();
            assert_eq!(receiver.recv(&mut [0; 5000]).unwrap(), 4000, "a fragmented datagram");
            client.write_all(b"a").and_then(|()| server.read_exact(&mut [0])).unwrap();

            apply("other").await;
            for stream in [&mut client, &mut server] {
                stream.set_read_timeout(Some(DENIED)).and_then(|()| stream.write_all(b"b")).unwrap();
            }
            assert!(client.read(&mut [0]).is_err() && server.read(&mut [0]).is_err(), "an open connection");
        });
    }
}

#[test]
fn as_root_a_table_that_is_not_renewed_lets_a_new_pod_connect_and_still_isolates() {
    in_namespace(async {
        add_bridge("10.0.0.1/24");
        sh("echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables");
        let [db, web, new] = [("d", 2), ("w", 3), ("n", 4)].map(|it| Pod::new(it.0, &format!("10.0.0.{}/24", it.1)));
        let _listeners = [&db, &web].map(|pod| pod.enter(|| TcpListener::bind((pod.address, 80)).unwrap()));
        let (policies, pods) =
            ([policy("p", json!({"podSelector": app("db")}))], [(db.address, "db"), (web.address, "web")]);
        let mut tables = Tables::new(1, &[PURPOSE]);
        let mut renew = async |renewals, seconds| {
            let (table, _) =
                expiring_table("10.0.0.0/24", &policies, &pods, NAMESPACE_LIMITS, Expiry { renewals, seconds });
            tables.apply(vec![table]).await.unwrap();
        };
        renew(0, 1).await;
        assert!(connect(&new, web.address, 80, ALLOWED).is_some());
        assert!(connect(&new, db.address, 80, DENIED).is_none());
        renew(1, 3600).await;
        assert!(connect(&new, web.address, 80, DENIED).is_none());
    });
}
