//! Finds a cluster's leading scheduler, through the record that it leaves in the framework's ConfigMap.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use mesolet_kubeapi::{explain, status_code};
use mesolet_pod::printable;
use mesolet_scheduler::LeaderRecord;

use crate::client::{ClientError, ConsoleClient, Login};

const TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
#[error("the API server: cannot read the ConfigMap {namespace}/{name}: {cause}")]
pub struct ReadError {
    namespace: String,
    name: String,
    cause: ReadFailure,
}

#[derive(Debug, thiserror::Error)]
enum ReadFailure {
    #[error("no answer; start the API server, or give --scheduler")]
    Timeout,
    #[error("{}; start the API server, or give --scheduler", explain(.0))]
    Unreachable(Box<kube::Error>),
    #[error("{}", explain(.0))]
    Refused(Box<kube::Error>),
    #[error("{0}")]
    Invalid(mesolet_scheduler::JournalError),
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Client(#[from] ClientError),
    #[error("{}; {}", .0, hint(.1))]
    Unreachable(ClientError, Box<LeaderRecord>),
    #[error("the scheduler at {} is another cluster's; {}", printable(.address), hint(.record))]
    OtherCluster { address: String, record: Box<LeaderRecord> },
}

fn hint(record: &LeaderRecord) -> String {
    let host = printable(record.host.as_deref().unwrap_or_default());
    match is_on_loopback(record) {
        true => format!("the last leader listened on the loopback of {host}: run this there, or give --scheduler"),
        false => format!("the last leader was on {host}: start it, or give --scheduler"),
    }
}

/// The record is empty if no scheduler has run with this namespace and framework name.
pub async fn read_record(api: Client, namespace: &str, name: &str) -> Result<LeaderRecord, ReadError> {
    let config_maps = Api::<ConfigMap>::namespaced(api, namespace);
    let record = match tokio::time::timeout(TIMEOUT, config_maps.get_opt(name)).await {
        Ok(Ok(Some(object))) => LeaderRecord::decode(object).map_err(ReadFailure::Invalid),
        Ok(Ok(None)) => Ok(LeaderRecord::default()),
        Ok(Err(error)) if status_code(&error).is_some() => Err(ReadFailure::Refused(error.into())),
        Ok(Err(error)) => Err(ReadFailure::Unreachable(error.into())),
        Err(_) => Err(ReadFailure::Timeout),
    };
    record.map_err(|cause| ReadError { namespace: namespace.to_owned(), name: name.to_owned(), cause })
}

/// A client of the leader, once that has answered with the record's framework ID. `None` if the record has no address.
pub async fn connect(record: &LeaderRecord, login: Login) -> Result<Option<ConsoleClient>, ConnectError> {
    let Some(address) = &record.address else { return Ok(None) };
    let leader = ConsoleClient::new(address, login)?;
    let status = leader.status().await.map_err(|error| match error {
        ClientError::Unreachable(..) => ConnectError::Unreachable(error, record.clone().into()),
        other => other.into(),
    })?;
    if record.framework.as_ref().zip(status.overview.framework.id).is_some_and(|(ours, found)| ours.value != found) {
        return Err(ConnectError::OtherCluster { address: address.clone(), record: record.clone().into() });
    }
    Ok(Some(leader))
}

/// The leader's `/configz`. Empty if there has been no leader, or its port is out of reach.
pub async fn flags(record: &LeaderRecord, login: Login) -> BTreeMap<String, String> {
    let is_this_host = nix::unistd::gethostname().is_ok_and(|own| own.to_str() == record.host.as_deref());
    // If the leader listens on another machine's loopback, the same port here may be some other scheduler's.
    if (is_this_host || !is_on_loopback(record))
        && let Ok(Some(leader)) = connect(record, login).await
    {
        return leader.flags().await.unwrap_or_default();
    }
    BTreeMap::new()
}

/// Whether the record's address leads to the leader only on the leader's own host.
fn is_on_loopback(record: &LeaderRecord) -> bool {
    record.address.as_ref().is_some_and(|text| text.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_loopback()))
}
