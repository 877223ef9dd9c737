//! The flags of a scheduler that works for an API server.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mesolet_contract::DEFAULT_KUBELET_PORT;
use mesolet_daemon::duration;
use mesolet_kubeapi::{Connection, Rate, kubeconfig};
use mesolet_scheduler::{
    AgentAccess, AgentSelector, CertificateOptions, ClusterOptions, Framework, LoadBalancerOptions, VolumeOptions,
};

#[derive(clap::Args)]
#[group(id = "scheduler-cluster")]
#[command(next_help_heading = "Kubernetes")]
pub(super) struct Options {
    /// Run the pods of this API server, with a Node for each agent
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The schedulerName of the pods to place
    #[arg(long, value_name = "NAME", default_value = "default-scheduler")]
    scheduler_name: String,
    /// Which agents become Nodes, by attribute or label, like rack=a,class!=db,ssd,!legacy [default: all]
    #[arg(long, value_name = "RULES", requires = "kubeconfig")]
    agent_selector: Option<AgentSelector>,
    /// The port of every kubelet [default: 10250 where that is free, or else one from the agent's offer]
    #[arg(long, value_name = "PORT", requires = "kubeconfig", value_parser = clap::value_parser!(u16).range(1..))]
    kubelet_port: Option<u16>,
    /// The API server's address as agents reach it [default: the kubeconfig's]
    #[arg(long, value_name = "URL", requires = "kubeconfig")]
    advertise_api_server: Option<String>,
    /// Where the ConfigMap with the framework's ID is kept
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    namespace: String,
    /// The scheduler's own writes to pods, a second; 0 for no limit
    #[arg(long, value_name = "N", default_value_t = 200)]
    api_qps: u32,
    /// The authority whose clients, such as the API server, kubelets accept [default: the kubeconfig's]
    #[arg(long, value_name = "FILE", requires = "kubeconfig")]
    kubelet_client_ca_file: Option<PathBuf>,
    /// How long a node's certificates last, if the cluster's signer allows that; executors renew them
    #[arg(long, value_name = "DURATION", default_value = "720h", value_parser = lifetime)]
    node_certificate_lifetime: Duration,
    /// Serve LoadBalancer Services on the agents' own addresses
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set,
          num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    load_balancers: bool,
    /// Also serve those with no loadBalancerClass, and not only the class k8s.mesosphere.io/mesolet
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set,
          num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    default_load_balancer: bool,
    /// Which Nodes serve LoadBalancer Services, by attribute or label, as in --agent-selector [default: all]
    #[arg(long, value_name = "RULES", requires = "kubeconfig")]
    load_balancer_selector: Option<AgentSelector>,
}

fn lifetime(text: &str) -> Result<Duration> {
    let lifetime = duration::parse(text)?;
    ensure!(lifetime.as_secs() >= 600, "the API server allows no less than 10m");
    Ok(lifetime)
}

impl Options {
    /// `None` with no `--kubeconfig`. Gives the framework's executors the settings that make them nodes.
    pub(super) async fn connect(
        self,
        framework: &mut Framework,
        keep_executors: bool,
    ) -> Result<Option<ClusterOptions>> {
        let Some(path) = self.kubeconfig else { return Ok(None) };
        let config = kubeconfig::load(&path).await?;
        let server = self.advertise_api_server.unwrap_or_else(|| config.cluster_url.to_string());
        ensure!(
            server.starts_with("https://"),
            "nodes log in with certificates, so they need an https:// address, not {server:?}; see --advertise-api-server"
        );
        let executor = &mut framework.node_config.executor;
        executor.api_server = Some(server.trim_end_matches('/').to_owned());
        executor.fixed_kubelet_port = self.kubelet_port.is_some_and(|port| port != DEFAULT_KUBELET_PORT);
        if keep_executors {
            executor.suicide_timeout = Duration::ZERO;
        }
        let load_balancers = self.load_balancers.then(|| LoadBalancerOptions {
            selector: self.load_balancer_selector.unwrap_or_default(),
            is_default: self.default_load_balancer,
            api_server_port: config.cluster_url.port_u16(),
        });
        let server_authorities = CertificateOptions::authorities(&config);
        let client_authorities = match &self.kubelet_client_ca_file {
            Some(file) => {
                std::fs::read_to_string(file).with_context(|| format!("--kubelet-client-ca-file {}", file.display()))?
            }
            None => server_authorities.clone(),
        };
        // It is sent to every node through Mesos.
        ensure!(
            client_authorities.contains("BEGIN CERTIFICATE") && !client_authorities.contains("PRIVATE KEY"),
            "kubelets need the authority that signs the API server's client certificate; give --kubelet-client-ca-file a PEM file with certificates and no key"
        );
        let (lifetime, agents) = (self.node_certificate_lifetime, AgentAccess::of(framework));
        Ok(Some(ClusterOptions {
            certificates: CertificateOptions { server_authorities, client_authorities, lifetime, agents },
            volumes: VolumeOptions::of(framework),
            connection: Connection::reloading(&path, config)
                .with_context(|| format!("cannot use the kubeconfig {}", path.display()))?,
            scheduler_name: self.scheduler_name,
            agent_selector: self.agent_selector.unwrap_or_default(),
            kubelet_port: self.kubelet_port,
            keep_executors,
            load_balancers,
            namespace: self.namespace,
            rate: Rate { per_second: self.api_qps.into(), burst: self.api_qps.saturating_mul(2) },
        }))
    }
}
