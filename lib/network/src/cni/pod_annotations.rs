//! The capability arguments that containerd gives CNI plugins from a pod's annotations.

use std::collections::BTreeMap;

use mesolet_pod::Quantity;
use serde_json::{Map, Value, json};

/// In bits a second.
const REASONABLE_RATES: std::ops::RangeInclusive<u64> = 1_000..=1_000_000_000_000_000;

#[derive(Debug, thiserror::Error)]
#[error("the annotation {key} is {value:?}, which is not a number of bits a second from 1k to 1P")]
pub struct InvalidBandwidth {
    key: String,
    value: String,
}

/// By the name of the capability.
pub(super) fn capability_args(annotations: &BTreeMap<String, String>) -> Result<Map<String, Value>, InvalidBandwidth> {
    let mut args = Map::from_iter([("io.kubernetes.cri.pod-annotations".to_owned(), json!(annotations))]);
    for direction in ["ingress", "egress"] {
        let key = format!("kubernetes.io/{direction}-bandwidth");
        let Some(value) = annotations.get(&key) else { continue };
        let rate = value.parse().ok().map(Quantity::whole).filter(|rate| REASONABLE_RATES.contains(rate));
        let rate = rate.ok_or_else(|| InvalidBandwidth { key, value: value.clone() })?;
        let bandwidth = args.entry("bandwidth").or_insert(Value::Null);
        bandwidth[format!("{direction}Rate")] = rate.into();
        bandwidth[format!("{direction}Burst")] = u32::MAX.into();
    }
    Ok(args)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bandwidth_is_passed_in_bits_and_must_be_reasonable() {
        let args =
            |rate: &str| capability_args(&[("kubernetes.io/egress-bandwidth".to_owned(), rate.to_owned())].into());
        assert_eq!(args("1M").unwrap()["bandwidth"], json!({"egressRate": 1_000_000, "egressBurst": u32::MAX}));
        assert!(["999", "2P", "fast", "-1M"].iter().all(|rate| args(rate).is_err()));
        assert!(!capability_args(&BTreeMap::new()).unwrap().contains_key("bandwidth"));
    }
}
