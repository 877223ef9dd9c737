//! The flags for what a pod that requests nothing takes, which `check`, `run` and `scheduler` share.

use std::str::FromStr;

use mesolet_pod::{Bytes, InvalidQuantity, Millicpus};

#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct DefaultRequests {
    /// The CPU that a pod's task takes if the pod requests none
    #[arg(long, value_name = "QUANTITY", value_parser = positive::<Millicpus>,
          default_value_t = mesolet_contract::DefaultRequests::default().cpu)]
    default_cpu: Millicpus,
    /// The memory that a pod's task takes if the pod requests none
    #[arg(long, value_name = "QUANTITY", value_parser = positive::<Bytes>,
          default_value_t = mesolet_contract::DefaultRequests::default().memory)]
    default_memory: Bytes,
}

impl From<DefaultRequests> for mesolet_contract::DefaultRequests {
    fn from(flags: DefaultRequests) -> Self {
        Self { cpu: flags.default_cpu, memory: flags.default_memory }
    }
}

pub(crate) fn positive<T: FromStr<Err = InvalidQuantity> + Default + PartialEq>(text: &str) -> anyhow::Result<T> {
    let amount = text.parse()?;
    anyhow::ensure!(amount != T::default(), "it must be more than zero");
    Ok(amount)
}
