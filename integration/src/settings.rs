//! The environment variables that configure the harness.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::real_mesos_profile::Profile;

/// How long a wait lasts before it fails the test. Only a failing test waits this long, so it allows for a busy
/// machine.
pub(crate) fn wait_timeout() -> Duration {
    let seconds = env::var("MESOLET_TEST_PATIENCE").map_or(Ok(90), |seconds| seconds.parse());
    Duration::from_secs(seconds.expect("MESOLET_TEST_PATIENCE is a number of seconds"))
}

/// `MESOLET_BIN`, or else the debug build.
pub fn binary_under_test() -> PathBuf {
    env::var_os("MESOLET_BIN").map_or_else(|| build_directory().join("mesolet"), PathBuf::from)
}

/// Cargo's output directory for the running test, such as `target/debug`.
pub(crate) fn build_directory() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().to_owned()
}

/// Whether the container runtimes use the host's systemd as their cgroup driver.
pub fn uses_systemd() -> bool {
    match env::var("MESOLET_TEST_CGROUP_DRIVER").as_deref() {
        Ok("systemd") => true,
        Ok("cgroupfs") | Err(_) => false,
        Ok(other) => panic!("MESOLET_TEST_CGROUP_DRIVER is cgroupfs or systemd, not {other:?}"),
    }
}

/// Where Apache Mesos is installed, if the tests are to start it instead of the local Mesos.
pub fn mesos_installation() -> Option<PathBuf> {
    non_empty("MESOLET_TEST_MESOS").map(PathBuf::from)
}

/// How Apache Mesos is configured, unless a test chooses.
pub fn mesos_profile() -> Profile {
    let Some(name) = non_empty("MESOLET_TEST_MESOS_PROFILE") else { return Profile::Secure };
    let known = Profile::SELECTABLE.into_iter().find(|profile| profile.name() == name);
    known.unwrap_or_else(|| panic!("MESOLET_TEST_MESOS_PROFILE is secure, as-installed or hardened, not {name:?}"))
}

/// The address of a Mesos master that is already running.
pub(crate) fn external_master() -> Option<String> {
    non_empty("MESOLET_TEST_MASTER")
}

/// A part of the name of the only checks to run.
pub(crate) fn check_filter() -> Option<String> {
    non_empty("CHECK")
}

/// The `PATH` of every command. `sudo` and CI runners often leave out the directories that hold `ip` and `dockerd`.
pub(crate) fn search_path() -> OsString {
    // Where `make setup` puts the upstream programs that PATH lacks, or has in another version.
    let mut path = OsString::from("/usr/local/lib/mesolet/bin:");
    path.push(env::var_os("PATH").unwrap_or_default());
    path.push(":/usr/local/sbin:/usr/sbin:/sbin");
    path
}

fn non_empty(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}
