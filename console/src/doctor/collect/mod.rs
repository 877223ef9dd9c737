//! Asks the machine, Mesos and the API server. Every request has a timeout, and a failure is recorded like any result.

mod acls;
mod agent;
mod kubernetes;
mod machine;
mod mesos;
mod probe;

use std::net::TcpListener;
use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use mesolet_proto::client;
use mesolet_scheduler::ExecutorSource;

pub(super) use self::machine::node;
use super::observed::{CollectError, ObservedCluster, ServedPrograms, Skew};
use super::{ClusterCheck, NodeCheck};

const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) async fn cluster(options: &ClusterCheck) -> ObservedCluster {
    let access = options.mesos.masters.as_ref().zip(options.mesos.client.as_ref().ok());
    let master = async { Some(mesos::master(options, access?).await) };
    let kubernetes = async { Some(kubernetes::collect(options, options.kubeconfig.as_ref()?).await) };
    let (master, kubernetes) = tokio::join!(master, kubernetes);
    let probe = match (access, &master, options.probe) {
        (Some(access), Some(Ok((_, agents))), Some(timeout)) => {
            let known = kubernetes.iter().flatten().next().map(|it| it.url.clone());
            let api_server = options.node.api_server.clone().or(known);
            // A task that runs has fetched the executor already, so it need not test that address.
            let node = NodeCheck { api_server, fetch_from: None, ..options.node.clone() };
            Some(probe::run(options, access, agents, &node, timeout).await)
        }
        _ => None,
    };
    let master = master.map(|master| master.map(|(observed, _)| observed));
    let served = ServedPrograms {
        static_program: cfg!(target_feature = "crt-static"),
        has_fetch_address: match &options.executor_source {
            ExecutorSource::Served { listen: Some(address), .. } => TcpListener::bind((address.ip(), 0)).is_ok(),
            _ => true,
        },
        proxy: mesolet_network::proxy_to_serve().map(|(_, path)| path),
        plugins: mesolet_network::plugins_to_serve().len(),
    };
    ObservedCluster { master, kubernetes, served, probe }
}

async fn with_timeout<T>(call: impl Future<Output = Result<T, client::Error>>) -> Result<T, CollectError> {
    Ok(tokio::time::timeout(TIMEOUT, call).await.or(Err(CollectError::MesosTimeout(TIMEOUT)))??)
}

/// Measures the skew by an HTTP response's `Date` header. `None` if the response has none.
async fn skew<E>(date: impl Future<Output = Result<Option<String>, E>>) -> Result<Option<Skew>, E> {
    let asked = Timestamp::now();
    Ok(date.await?.and_then(|date| least_skew(asked, &date, Timestamp::now())))
}

/// The date is truncated to a second, and was written between request and response. A date in that span is no skew.
fn least_skew(asked: Timestamp, date: &str, answered: Timestamp) -> Option<Skew> {
    let theirs = DateTimeParser::new().parse_timestamp(date).ok()?.as_second();
    Some(theirs - theirs.max(asked.as_second()).min(answered.as_second()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_is_no_skew() {
        let at = |time: &str| format!("2026-01-02T{time}Z").parse().unwrap();
        let skew = |time: &str| least_skew(at("10:00:00.9"), &format!("Fri, 02 Jan 2026 {time} GMT"), at("10:00:15"));
        assert_eq!(["10:00:00", "10:00:15", "10:01:15", "09:59:00"].map(skew), [0, 0, 60, -60].map(Some));
        assert_eq!(skew("soon"), None);
    }
}
