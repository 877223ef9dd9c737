//! The local agent's flags for its isolators.

use std::time::Duration;

use mesolet_local::IsolationSettings;

#[derive(clap::Args)]
pub(super) struct IsolationFlags {
    /// Its isolators, of which disk/du and network/ports can enforce a limit [default: posix/cpu,posix/mem]
    #[arg(long, value_name = "NAME,...")]
    isolation: Option<String>,
    /// With disk/du, destroy an executor whose sandbox or volume holds more than its disk
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    enforce_container_disk_quota: Option<bool>,
    /// The time between the checks of disk/du [default: 15secs]
    #[arg(long, value_name = "DURATION", value_parser = super::duration)]
    container_disk_watch_interval: Option<Duration>,
    /// With network/ports, destroy an executor that listens on a port that it does not hold
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    enforce_container_ports: Option<bool>,
    /// The time between the checks of network/ports [default: 30secs]
    #[arg(long, value_name = "DURATION", value_parser = super::duration)]
    container_ports_watch_interval: Option<Duration>,
    /// Have network/ports watch only the ports in the agent's resources
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    check_agent_port_range_only: Option<bool>,
    /// Have network/ports watch only these ports, such as '[1-1023]'
    #[arg(long, value_name = "RANGES")]
    container_ports_isolated_range: Option<String>,
    /// With network/ports, the cgroup below which each executor gets one [default: mesos]
    #[arg(long, value_name = "NAME")]
    cgroups_root: Option<String>,
}

impl IsolationFlags {
    pub(super) fn settings(self) -> IsolationSettings {
        let default = IsolationSettings::default();
        IsolationSettings {
            isolation: self.isolation.unwrap_or(default.isolation),
            container_disk_watch_interval: self
                .container_disk_watch_interval
                .unwrap_or(default.container_disk_watch_interval),
            container_ports_watch_interval: self
                .container_ports_watch_interval
                .unwrap_or(default.container_ports_watch_interval),
            enforce_container_disk_quota: self.enforce_container_disk_quota.unwrap_or_default(),
            enforce_container_ports: self.enforce_container_ports.unwrap_or_default(),
            check_agent_port_range_only: self.check_agent_port_range_only.unwrap_or_default(),
            container_ports_isolated_range: self.container_ports_isolated_range,
            cgroups_root: self.cgroups_root.unwrap_or(default.cgroups_root),
        }
    }
}
