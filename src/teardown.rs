//! `mesolet teardown`: says what removing the framework destroys, asks, and does it.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use mesolet_pod::printable;
use mesolet_proto::client::MasterClient;
use mesolet_proto::detect::Masters;
use mesolet_proto::v1::FrameworkId;
use mesolet_scheduler::teardown::{Teardown, framework_in_directory};

use crate::framework::{Credentials, NAME_THE_MASTER};
use crate::operator::{Cluster, Target};

const SOURCES: [&str; 3] = ["kubeconfig", "state_dir", "scheduler"];
const NAMES_SHOWN: usize = 20;

#[derive(clap::Args)]
#[group(id = "teardown")]
#[command(group = clap::ArgGroup::new("which").args(SOURCES).required(true).multiple(true))]
// A destructive command has no default cluster: one must be named.
#[command(mut_arg("kubeconfig", |flag| flag.help("The cluster whose framework is removed, with its Nodes")))]
#[command(mut_arg("scheduler", |flag| flag.help("The --listen address of the leading scheduler")))]
#[command(mut_arg("scheduler_namespace", |flag| flag.long("namespace").alias("scheduler-namespace")))]
pub(crate) struct Options {
    #[command(flatten)]
    target: Target,
    /// The state directory of a scheduler with no API server
    #[arg(long, value_name = "DIR", conflicts_with_all = ["kubeconfig", "scheduler"])]
    state_dir: Option<PathBuf>,
    /// The Mesos master [default: the scheduler's]
    #[arg(long, value_name = "URL")]
    master: Option<Masters>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    credentials: Credentials,
}

pub(crate) async fn run(options: Options) -> anyhow::Result<ExitCode> {
    let (yes, teardown) = (options.yes, prepare(options).await?);
    if teardown.name.is_none()
        && teardown.reservations.is_empty()
        && teardown.nodes.is_empty()
        && teardown.published.is_empty()
    {
        println!("Nothing is left of the framework {} on this master.", printable(teardown.framework.as_str()));
        return Ok(ExitCode::SUCCESS);
    }
    print_summary(&teardown);
    if !yes {
        confirm()?;
    }
    teardown.execute().await?;
    println!("Done. Any pods are being stopped.");
    println!("The framework's ID stays on record, so that no scheduler starts a new one unasked.");
    Ok(ExitCode::SUCCESS)
}

async fn prepare(options: Options) -> anyhow::Result<Teardown> {
    let target = &options.target;
    let cluster = Cluster::open(target.kubeconfig.as_deref()).await?;
    let mut owner = target.framework_config_map();
    let (framework, master) = match (target.named_scheduler()?, &cluster, &options.state_dir) {
        (Some(scheduler), ..) => {
            let (status, settings) = (scheduler.status().await?, scheduler.settings().await?);
            let misses_nodes = settings.kubeconfig.is_some() && cluster.is_none();
            ensure!(!misses_nodes, "that scheduler has Nodes in a cluster; give --kubeconfig, so that they go too");
            ensure!(options.master.is_some() || !options.credentials.has_secret(), NAME_THE_MASTER);
            owner = format!("{}/{}", settings.namespace.unwrap_or_default(), status.overview.framework.name);
            (status.overview.framework.id.map(FrameworkId::new), settings.master)
        }
        (_, Some(cluster), _) => target.leader_record(cluster).await.map(|record| (record.framework, record.master))?,
        (.., Some(directory)) => (framework_in_directory(directory)?, None),
        _ => (None, None),
    };
    let framework =
        framework.context("no framework is on record there: no scheduler has subscribed with these settings")?;
    let masters = match options.master {
        Some(masters) => masters,
        None => master.context("the scheduler's master is not on record; give --master")?.parse()?,
    };
    let api = cluster.map(|cluster| cluster.api);
    let settings = options.credentials.settings()?;
    Ok(Teardown::prepare(MasterClient::new(masters, &settings)?, settings.principal(), api, framework, owner).await?)
}

fn print_summary(teardown: &Teardown) {
    let name = teardown.name.as_deref().unwrap_or("which Mesos has removed already");
    println!("Tearing down the framework {} ({}) destroys:", printable(teardown.framework.as_str()), printable(name));
    let reservations: Vec<_> = teardown.reservations.iter().map(|(host, held)| format!("{host}: {held}")).collect();
    for (what, names) in [
        ("tasks, with their pods", &teardown.tasks),
        ("agents' reservations, with ALL DATA in their volumes", &reservations),
        ("Nodes", &teardown.nodes),
        ("ConfigMaps that it published to them", &teardown.published),
    ] {
        println!("  {what}: {}", names.len());
        names.iter().take(NAMES_SHOWN).for_each(|name| println!("    {}", printable(name)));
        if names.len() > NAMES_SHOWN {
            println!("    and {} more", names.len() - NAMES_SHOWN);
        }
    }
}

fn confirm() -> anyhow::Result<()> {
    ensure!(io::stdin().is_terminal(), "nothing was changed; give --yes to go ahead");
    eprint!("This cannot be undone. Type yes to go ahead: ");
    let answer = io::stdin().lines().next().transpose()?;
    ensure!(answer.is_some_and(|answer| answer.trim() == "yes"), "nothing was changed");
    Ok(())
}
