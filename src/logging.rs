//! The log, on standard error.

mod json;

use std::io::{IsTerminal, stderr};
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::{Targets, filter_fn};
use tracing_subscriber::prelude::*;

use crate::flags::Format;

static FORMAT: OnceLock<Format> = OnceLock::new();

#[derive(clap::Args)]
#[group(id = "logging")]
pub(crate) struct Options {
    /// How much to log: off, error, warn, info, debug or trace [default: warn for run and doctor, info for the rest]
    #[arg(long, global = true, value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
    /// The form of the log; a scheduler hands it on to its executors
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    log_format: Format,
}

impl Options {
    pub(crate) fn install(&self, default: LevelFilter) {
        let level = self.log_level.unwrap_or(default);
        // Libraries would log request bodies, which may hold secrets.
        let targets = Targets::new().with_target("mesolet", level).with_default(level.min(LevelFilter::WARN));
        // They would repeat, for each try, a failure that the caller reports once.
        let targets = targets.with_targets(["kube_client", "kube_runtime"].map(|name| (name, LevelFilter::OFF)));
        let log = tracing_subscriber::registry().with(targets);
        match FORMAT.get_or_init(|| self.log_format) {
            Format::Json => log.with(json::Lines::to(stderr)).init(),
            Format::Text => {
                let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_ansi(stderr().is_terminal());
                // Only JSON lines use spans.
                log.with(filter_fn(|it| it.is_event())).with(lines.with_target(false)).init();
            }
        }
    }
}

pub(crate) fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// Prints why the program ends, whatever the log level.
pub(crate) fn print_fatal_error(error: &anyhow::Error) {
    let message = format!("{error:#}");
    if is_json() {
        eprint!("{}", json::line(tracing::Level::ERROR, [("message", message.into())].into()));
    } else {
        eprintln!("mesolet: {message}");
    }
}
