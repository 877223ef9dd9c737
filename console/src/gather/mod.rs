//! Asks the machine, Mesos and the API server. Every question has a deadline, and a failure is a fact like any other.

mod kubernetes;
mod machine;
mod mesos;
mod probe;
mod running;

use std::net::TcpListener;
use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use mesolet_proto::client;
use mesolet_scheduler::Supply;

pub(crate) use self::machine::node;
pub use self::running::leader_settings;
use crate::SchedulerPlan;
use crate::facts::{Cluster, Host, Skew, Trouble};

const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) async fn scheduler(plan: &SchedulerPlan) -> Cluster {
    let access = plan.mesos.masters.as_ref().zip(plan.mesos.client.as_ref().ok());
    let master = async { Some(mesos::master(plan, access?).await) };
    let kubernetes = async { Some(kubernetes::gather(plan, plan.kubeconfig.as_ref()?).await) };
    let (master, kubernetes) = tokio::join!(master, kubernetes);
    let probe = match (access, &master, plan.probe) {
        (Some(access), Some(Ok((_, agents))), Some(patience)) => {
            let mut node = plan.node.clone();
            let known = kubernetes.iter().flatten().next().map(|it| it.url.clone());
            node.api_server = node.api_server.or(known);
            // The task has been fetched by the time it could dial.
            node.fetch_from = None;
            Some(probe::run(plan, access, agents, &node, patience).await)
        }
        _ => None,
    };
    let master = master.map(|master| master.map(|(facts, _)| facts));
    Cluster { master, kubernetes, host: host(&plan.supply), probe }
}

fn host(supply: &Supply) -> Host {
    Host {
        static_program: cfg!(target_feature = "crt-static"),
        has_fetch_address: match supply {
            Supply::Served { listen: Some(address), .. } => TcpListener::bind((address.ip(), 0)).is_ok(),
            _ => true,
        },
        proxy: mesolet_network::proxy_to_serve().map(|(_, path)| path),
        plugins: mesolet_network::plugins_to_serve().len(),
    }
}

impl From<client::Error> for Trouble {
    fn from(error: client::Error) -> Self {
        let plaintext = matches!(error, client::Error::Plaintext { .. });
        Self { status: error.status().map(|status| status.as_u16()), plaintext, cause: error.to_string() }
    }
}

impl Trouble {
    fn unanswered(cause: impl ToString) -> Self {
        Self { status: None, plaintext: false, cause: cause.to_string() }
    }
}

async fn in_time<T>(question: impl Future<Output = Result<T, client::Error>>) -> Result<T, Trouble> {
    match tokio::time::timeout(PATIENCE, question).await {
        Ok(answer) => Ok(answer?),
        Err(_) => Err(Trouble::unanswered(format_args!("no answer in {} s", PATIENCE.as_secs()))),
    }
}

/// `None` if the answer had no date.
async fn skew<E>(date: impl Future<Output = Result<Option<String>, E>>) -> Result<Option<Skew>, E> {
    let asked = Timestamp::now();
    Ok(date.await?.and_then(|date| least_skew(asked, &date, Timestamp::now())))
}

/// The date is cut to a second, and was written at some time between question and answer. So a slow answer is no skew.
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
