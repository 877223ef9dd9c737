//! Versions of Mesos and Kubernetes.

use crate::doctor::report::ReportBuilder;

/// The major and minor number of `1.11.0`, `v1.34.3+x` or `1.12.0-rc1`.
pub(super) fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.trim_start_matches('v').split(|it: char| !it.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// The first release with offer constraints, and Apache's last.
pub(super) const RECOMMENDED_MESOS: (u32, u32) = (1, 11);
/// The first release with refined reservations and `share_pid_namespace`.
const OLDEST_MESOS: (u32, u32) = (1, 4);

pub(super) fn mesos_version(report: &mut ReportBuilder, check: &str, version: &str) {
    const FIX: &str = "upgrade to Mesos 1.11, or to Clusterd";
    match release(version) {
        Some(release) if release >= RECOMMENDED_MESOS => report.ok(check, format_args!("Mesos {version}")),
        Some(release) if release >= OLDEST_MESOS => {
            report.warn(check, format_args!("Mesos {version} is older than 1.11, which mesolet is written for"), FIX);
        }
        Some(_) => report.fail(check, format_args!("Mesos {version} lacks what mesolet asks for on subscribing"), FIX),
        None => {
            report.unknown(check, format_args!("{version:?} is not a version"), "make sure that it is 1.11 or later")
        }
    }
}
