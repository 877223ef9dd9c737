//! Asks the machine, Mesos and the API server. Every request has a timeout, and a failure is recorded like any result.

mod kubernetes;
mod machine;
mod mesos;
mod probe;
mod request;

use std::net::TcpListener;

use mesolet_scheduler::ExecutorSource;

pub(super) use self::kubernetes::connect as connect_to_api_server;
pub(super) use self::machine::node;
use super::observed::{ObservedCluster, ServedPrograms};
use super::options::ClusterCheck;

pub(super) async fn cluster(options: &ClusterCheck) -> ObservedCluster {
    let access = options.mesos.masters.as_ref().zip(options.mesos.client.as_ref().ok());
    let master = async { Some(mesos::master(options, access?).await) };
    let kubernetes = async { Some(kubernetes::collect(options, options.kubeconfig.as_ref()?).await) };
    let (master, kubernetes) = tokio::join!(master, kubernetes);
    let probe = match (access, &master, options.probe) {
        (Some(access), Some(Ok((_, agents))), Some(timeout)) => {
            let mut node = options.node.clone();
            let known = kubernetes.iter().flatten().next().map(|it| it.url.clone());
            node.api_server = node.api_server.or(known);
            // A task that runs has fetched the executor already, so it need not test that address.
            node.fetch_from = None;
            Some(probe::run(options, access, agents, &node, timeout).await)
        }
        _ => None,
    };
    let master = master.map(|master| master.map(|(observed, _)| observed));
    ObservedCluster { master, kubernetes, served: served_programs(&options.executor_source), probe }
}

fn served_programs(executor_source: &ExecutorSource) -> ServedPrograms {
    ServedPrograms {
        static_program: cfg!(target_feature = "crt-static"),
        has_fetch_address: match executor_source {
            ExecutorSource::Served { listen: Some(address), .. } => TcpListener::bind((address.ip(), 0)).is_ok(),
            _ => true,
        },
        proxy: mesolet_network::proxy_to_serve().map(|(_, path)| path),
        plugins: mesolet_network::plugins_to_serve().len(),
    }
}
