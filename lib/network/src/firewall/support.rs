//! Whether this machine's nft and kernel can apply the firewall's tables, for `doctor` and for an upgrade's trial.

use std::net::Ipv4Addr;

use ipnet::{IpNet, Ipv4Net};

use super::update::UpdateError;
use crate::bridge_ports::{Ports, load_bridge_netfilter};
use crate::nft::rule::IpFamily;
use crate::policy::ruleset::{Expiry, NAMESPACE_LIMITS, RulesetInputs, ruleset};
use crate::{nft, protected, spoofing};

const SAMPLE_POD_CIDR: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(192, 0, 2, 0), 24));

/// It needs root, and changes no rule. The error names the cause.
pub async fn check_firewall_support(enforces_policies: bool) -> Result<(), String> {
    let protected = protected::rules::Inputs { bridge: Some(SAMPLE_POD_CIDR), ..<_>::default() };
    let mut tables =
        vec![protected::rules::table(&protected), spoofing::table(IpFamily::V4, &Ports::new(), &[].into())];
    if enforces_policies {
        let (namespaces, local_pods, records) = &Default::default();
        let (pod_cidr, limits, expiry) = (SAMPLE_POD_CIDR, NAMESPACE_LIMITS, Expiry { renewals: 0, seconds: 1 });
        tables.push(
            ruleset(&RulesetInputs { pod_cidr, expiry, policies: &[], limits, namespaces, local_pods, records }).table,
        );
    }
    nft::check(&tables).await.map_err(|error| error.to_string())?;
    if enforces_policies && !load_bridge_netfilter().await {
        return Err(UpdateError::NoBridgeNetfilter.to_string());
    }
    Ok(())
}
