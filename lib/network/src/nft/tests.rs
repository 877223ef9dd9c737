use std::net::IpAddr;

use futures::FutureExt;
use nftables::schema::SetType;
use nftables::types::{NfFamily, NfHook};

use super::rule::{DROP, IpFamily, jump};
use super::*;
use crate::test_bridge::{in_namespace, sh};

fn table(addresses: &[&str], networks: &[&str], chain: &str) -> Table {
    let mut table = Table::new(NfFamily::IP, "test");
    let addresses = addresses.iter().map(|text| text.parse::<IpAddr>().unwrap());
    table.add_set(chain, Set::exact(&[SetType::InetService], [80]));
    table.add_set("addresses", Set::exact(&[SetType::Ipv4Addr], addresses));
    table.add_set("networks", Set::networks(SetType::Ipv4Addr, networks.iter().map(|text| text.parse().unwrap())));
    table.add_chain(chain, vec![vec![IpFamily::V4.saddr().is_in("addresses"), DROP]]);
    table.add_filter_chain("input", NfHook::Input, 0, vec![vec![IpFamily::V4.daddr().is_in("networks"), jump(chain)]]);
    table
}

/// Sorted, because nft lists objects in the order of their creation.
fn listing() -> Vec<String> {
    let mut lines = Vec::from_iter(sh("nft list ruleset").lines().map(str::to_owned));
    lines.sort();
    lines
}

#[test]
fn as_root_an_update_leaves_what_a_replacement_would() {
    in_namespace(async {
        let versions = [
            table(&["10.0.0.1", "10.0.0.2"], &["10.1.0.0/24", "10.1.0.0/25"], "a"),
            table(&["10.0.0.2", "10.0.0.3"], &["10.1.0.0/16", "10.3.0.1/32"], "a"),
            table(&[], &["0.0.0.0/0"], "b"),
            table(&["10.0.0.1"], &[], "b"),
        ];
        Tables::new(1, &["test"]).apply(vec![versions[0].clone()]).await.unwrap();
        for pair in versions.windows(2) {
            run(Tables::new(1, &["test"]).updates(&pair[..1], &pair[1..])).await.unwrap();
            let updated = listing();
            Tables::new(1, &["test"]).apply(pair[1..].to_vec()).await.unwrap();
            assert_eq!(updated, listing());
        }
    });
}

#[test]
fn as_root_only_an_owners_tables_are_removed() {
    in_namespace(async {
        sh("nft add table ip host");
        for tag in [1, 2, 3] {
            Tables::new(tag, &["test"]).apply(vec![table(&[], &[], "a")]).await.unwrap();
        }
        Tables::new(1, &["test"]).apply(Vec::new()).await.unwrap();
        Tables::new(2, &["other"]).apply(Vec::new()).await.unwrap();
        remove_all(3).await.unwrap();
        assert_eq!(sh("nft list tables"), "table ip host\ntable ip mesolet-0002-test\n");
    });
}

#[test]
fn as_root_a_flushed_or_deleted_table_is_noticed_and_restored() {
    in_namespace(async {
        let (mut tables, wanted) = (Tables::new(1, &["test"]), vec![table(&["10.0.0.1"], &[], "a")]);
        tables.apply(wanted.clone()).await.unwrap();
        let intact = listing();
        for damage in ["nft flush ruleset", "nft flush table ip mesolet-0001-test"] {
            assert!(tables.are_intact(&wanted).await);
            tokio::join!(tables.lost(), sleep(CHECK_INTERVAL * 5).map(|()| sh(damage)));
            tables.apply(wanted.clone()).await.unwrap();
            assert_eq!(listing(), intact);
        }
    });
}

#[test]
fn as_root_refused_rules_change_nothing() {
    in_namespace(async {
        let (mut tables, mut broken) = (Tables::new(1, &["test"]), table(&[], &[], "a"));
        tables.apply(vec![table(&["10.0.0.1"], &[], "a")]).await.unwrap();
        let before = listing();
        broken.chains.remove("a");
        assert!(matches!(tables.apply(vec![broken]).await, Err(Error::Refused(_))));
        assert_eq!(listing(), before);
    });
}

#[test]
fn overlapping_and_adjacent_port_ranges_are_merged() {
    let set = Set::port_ranges([(90, 65535), (1, 5), (6, 6), (3, 4), (80, 80), (65535, 65535)]);
    assert_eq!(set.elements, [Element::Number(80), Element::Range(1, 6), Element::Range(90, 65535)]);
}
