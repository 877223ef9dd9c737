//! `mesolet check`: validates manifests and prints what each pod would ask of Mesos.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use mesolet_contract::TaskRequests;
use mesolet_pod::PodExt;
use mesolet_pod::manifest::{self, Workload};
use mesolet_scheduler::ReservedPorts;
use serde::Serialize;

use crate::framework::DefaultRequests;
use crate::output::{self, plain};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Manifests: files, directories, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// How to print the pods
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
    #[command(flatten)]
    defaults: DefaultRequests,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

#[derive(Serialize)]
struct Row<'a> {
    namespace: String,
    name: String,
    cpus: f64,
    mem: u64,
    ports: Vec<u16>,
    #[serde(skip)]
    workload: &'a Workload,
}

impl Row<'_> {
    fn refusals(&self) -> Vec<String> {
        let reserved = ReservedPorts::default();
        let ports = self.ports.iter().filter_map(|port| Some((port, reserved.owner(*port)?)));
        let ports =
            ports.map(|(port, owner)| format!("{} needs host port {port}, which is reserved for {owner}", self.name));
        self.workload.refusals.iter().map(ToString::to_string).chain(ports).collect()
    }
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    let (manifests, errors) = manifest::read_partial(&options.files);
    let rows: Vec<_> = manifests.workloads.iter().map(|workload| row(workload, options.defaults)).collect();
    let pods = match options.output {
        Format::Table if rows.is_empty() => String::new(),
        Format::Table => table(&rows),
        Format::Json => serde_json::to_string_pretty(&rows)? + "\n",
    };
    let pod_warnings = manifests.workloads.iter().flat_map(|workload| &workload.warnings);
    let mut remarks: Vec<_> =
        manifests.warnings.iter().chain(pod_warnings).map(|it| format!("warning: {it}\n")).collect();
    if matches!(options.output, Format::Json) {
        remarks.extend(rows.iter().flat_map(Row::refusals).map(|it| format!("cannot run: {it}\n")));
    }
    match &errors {
        Some(errors) => remarks.extend(errors.to_string().lines().map(|line| format!("error: {line}\n"))),
        None if rows.is_empty() => remarks.push("no pods or pod templates found\n".to_owned()),
        None => {}
    }
    output::write(io::stdout(), &pods)?;
    output::write(io::stderr(), &remarks.concat())?;
    Ok(if errors.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn row(workload: &Workload, defaults: DefaultRequests) -> Row<'_> {
    let TaskRequests { cpus, mem, ports } = TaskRequests::of(&workload.pod, defaults.into());
    let (name, cpus, ports) = (workload.pod.full_name(), cpus.0 as f64 / 1000.0, ports.into_iter().collect());
    let name_in_manifest = workload.pod.metadata.generate_name.clone().unwrap_or(name.name);
    Row { namespace: name.namespace, name: name_in_manifest, cpus, mem: mem.0, ports, workload }
}

fn table(rows: &[Row]) -> String {
    let mut cells = vec![["NAMESPACE", "NAME", "KIND", "CPUS", "MEM", "PORTS"].map(plain).into()];
    for Row { namespace, name, cpus, mem, ports, workload } in rows {
        let ports =
            if ports.is_empty() { "-".to_owned() } else { Vec::from_iter(ports.iter().map(u16::to_string)).join(",") };
        cells.push([namespace, name, &workload.kind, &cpus.to_string(), &format!("{mem}Mi"), &ports].map(plain).into());
    }
    let aligned = output::columns(&cells);
    let mut lines = aligned.split_inclusive('\n');
    let mut table = String::from_iter(lines.next());
    for (row, line) in rows.iter().zip(lines) {
        table += line;
        table.extend(row.refusals().into_iter().map(|refusal| format!("  cannot run: {refusal}\n")));
    }
    table
}
