//! How running executors are brought to this scheduler's program and settings.

use std::time::Duration;

use mesolet_daemon::duration;
use mesolet_scheduler::RolloutPolicy;

#[derive(clap::Args)]
#[group(id = "scheduler-upgrades")]
#[command(next_help_heading = "Upgrades")]
pub(super) struct Options {
    /// How many running executors take up a new program or new settings at a time, after the first; 0 for none
    #[arg(long, value_name = "N", default_value_t = 3)]
    upgrade_parallelism: usize,
    /// An executor goes back to what it ran if its new child has not come up within this long
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = timeout)]
    upgrade_timeout: Duration,
    /// The rollout halts once more executors than this have gone back
    #[arg(long, value_name = "N", default_value_t = 0)]
    upgrade_max_failures: usize,
    /// The hashes that the program at --executor-path may have [default: this program's]
    #[arg(long, value_name = "HEX,...", requires = "executor_path", value_delimiter = ',', value_parser = sha256)]
    executor_sha256: Vec<String>,
}

fn timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = duration::parse(text)?;
    anyhow::ensure!(timeout.as_secs() >= 5, "no child comes up in less than 5s");
    Ok(timeout)
}

fn sha256(text: &str) -> anyhow::Result<String> {
    let valid = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    anyhow::ensure!(valid, "a SHA-256 is 64 hexadecimal digits, as sha256sum prints it");
    Ok(text.to_ascii_lowercase())
}

impl From<Options> for RolloutPolicy {
    fn from(options: Options) -> Self {
        Self {
            parallelism: options.upgrade_parallelism,
            timeout: options.upgrade_timeout,
            max_failures: options.upgrade_max_failures,
            sha256: options.executor_sha256,
        }
    }
}
