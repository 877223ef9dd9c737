//! The log, on standard error.

use std::io::IsTerminal;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(clap::Args)]
#[group(id = "logging")]
pub(crate) struct Options {
    /// How much to log: off, error, warn, info, debug or trace [default: info for services, warn for the rest]
    #[arg(long, global = true, value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
}

impl Options {
    pub(crate) fn install(&self, default: LevelFilter) {
        let level = self.log_level.unwrap_or(default);
        // Libraries would log request bodies, which may hold secrets.
        let targets = Targets::new().with_target("mesolet", level).with_default(level.min(LevelFilter::WARN));
        // They would repeat, for each try, a failure that the caller reports once.
        let targets = targets.with_targets(["kube_client", "kube_runtime"].map(|name| (name, LevelFilter::OFF)));
        let format = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_ansi(std::io::stderr().is_terminal())
            .with_target(false);
        tracing_subscriber::registry().with(format).with(targets).init();
    }
}
