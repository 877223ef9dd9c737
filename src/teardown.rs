//! `mesolet teardown`: says what removing the framework destroys, asks, and does it.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use mesolet_kubeapi::{Connection, Rate, kubeconfig};
use mesolet_pod::printable;
use mesolet_proto::client::MasterClient;
use mesolet_proto::detect::Masters;
use mesolet_proto::v1::FrameworkId;
use mesolet_scheduler::teardown::{Teardown, framework_in_cluster, framework_in_directory, master_in_cluster};
use serde_json::Value;

use crate::framework::Credentials;

const NAMES_SHOWN: usize = 20;

#[derive(clap::Args)]
#[group(id = "teardown")]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
pub(crate) struct Options {
    /// The cluster whose framework is removed, with its Nodes
    #[arg(long, value_name = "FILE", group = "which", conflicts_with = "state_dir")]
    kubeconfig: Option<PathBuf>,
    /// The state directory of a scheduler with no API server
    #[arg(long, value_name = "DIR", group = "which")]
    state_dir: Option<PathBuf>,
    /// The --listen address of the leading scheduler
    #[arg(long, value_name = "URL", group = "which", conflicts_with = "state_dir")]
    scheduler: Option<String>,
    /// The Mesos master [default: the scheduler's]
    #[arg(long, value_name = "URL")]
    master: Option<Masters>,
    /// The scheduler's --framework-name
    #[arg(long, value_name = "NAME", default_value = "mesolet")]
    framework_name: String,
    /// The scheduler's --namespace
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    namespace: String,
    /// Do not ask
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    credentials: Credentials,
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let yes = options.yes;
    let teardown = runtime.block_on(survey(options))?;
    if teardown.name.is_none() && teardown.reservations.is_empty() && teardown.nodes.is_empty() {
        println!("Nothing is left of the framework {} on this master.", printable(teardown.framework.as_str()));
        return Ok(ExitCode::SUCCESS);
    }
    describe(&teardown);
    if !yes {
        confirm()?;
    }
    runtime.block_on(teardown.carry_out())?;
    println!("Done. The framework's ID stays on record, so that no scheduler starts a new one unasked.");
    Ok(ExitCode::SUCCESS)
}

async fn survey(options: Options) -> anyhow::Result<Teardown> {
    let api = match &options.kubeconfig {
        Some(path) => Some(Connection::new(kubeconfig::load(path).await?)?.client(Rate::UNLIMITED)),
        None => None,
    };
    let Options { namespace, framework_name: name, .. } = &options;
    let (framework, master) = match (&options.scheduler, &api, &options.state_dir) {
        (Some(scheduler), ..) => {
            let (state, settings) = (ask(scheduler, "api/v1/state").await?, ask(scheduler, "configz").await?);
            if settings.get("kubeconfig").is_some() && api.is_none() {
                bail!("that scheduler has Nodes in a cluster; give --kubeconfig, so that they go too");
            }
            (state["framework"].as_str().map(FrameworkId::new), settings["master"].as_str().map(str::to_owned))
        }
        (_, Some(api), _) => (
            framework_in_cluster(api.clone(), namespace, name).await?,
            master_in_cluster(api.clone(), namespace, name).await,
        ),
        (.., Some(directory)) => (framework_in_directory(directory)?, None),
        _ => (None, None),
    };
    let framework =
        framework.context("no framework is on record there: no scheduler has subscribed with these settings")?;
    let masters = match options.master {
        Some(masters) => masters,
        None => master.context("the scheduler's master is not on record; give --master")?.parse()?,
    };
    Ok(Teardown::survey(MasterClient::new(masters, &options.credentials.settings()?)?, api, framework).await?)
}

async fn ask(scheduler: &str, path: &str) -> anyhow::Result<Value> {
    let scheme = if scheduler.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{}/{path}", scheduler.trim_end_matches('/'));
    let client = mesolet_daemon::http::client().timeout(std::time::Duration::from_secs(30)).build()?;
    let reply = client.get(&url).send().await.with_context(|| format!("no scheduler answers at {scheduler}"))?;
    if !reply.status().is_success() {
        bail!("{url}: {} {}", reply.status(), printable(reply.text().await?.trim()));
    }
    reply.json().await.with_context(|| format!("{scheduler} is no scheduler"))
}

fn describe(teardown: &Teardown) {
    let name = teardown.name.as_deref().unwrap_or("which Mesos has removed already");
    println!("Tearing down the framework {} ({}) destroys:", printable(teardown.framework.as_str()), printable(name));
    let reservations: Vec<_> = teardown.reservations.iter().map(|(host, held)| format!("{host}: {held}")).collect();
    for (what, names) in [
        ("tasks, with their pods", &teardown.tasks),
        ("agents' reservations, with ALL DATA in their volumes", &reservations),
        ("Nodes", &teardown.nodes),
    ] {
        println!("  {what}: {}", names.len());
        names.iter().take(NAMES_SHOWN).for_each(|name| println!("    {}", printable(name)));
        if names.len() > NAMES_SHOWN {
            println!("    and {} more", names.len() - NAMES_SHOWN);
        }
    }
}

fn confirm() -> anyhow::Result<()> {
    if !io::stdin().is_terminal() {
        bail!("nothing was changed; give --yes to go ahead");
    }
    eprint!("This cannot be undone. Type yes to go ahead: ");
    match io::stdin().lines().next().transpose()? {
        Some(answer) if answer.trim() == "yes" => Ok(()),
        _ => bail!("nothing was changed"),
    }
}
