//! Runs the isolators: measures each executor at an interval, on a thread, and tells the state machine.

use std::time::Duration;

use mesolet_proto::resources::Ranges;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::cgroups::CgroupsRoot;
use super::isolation::{disk_usage, listening_ports};
use super::shell::AgentDriver;

/// Never returns. Mesos measures one directory in each interval; this measures them all, and so is never later.
pub(super) async fn disk(driver: AgentDriver, interval: Duration) {
    // A walk may take long, and must not hold up the agent's exit.
    let stop = CancellationToken::new();
    let _stop_on_drop = stop.clone().drop_guard();
    loop {
        sleep(interval).await;
        let (agent, work_dir) = driver.with(|shell| (shell.core.id(), shell.work_dir.clone()));
        for quota in driver.with(|shell| shell.core.disk_quotas()) {
            let volume = quota.resources.iter().find_map(|resource| work_dir.volume(resource));
            let dir = volume.unwrap_or_else(|| work_dir.sandbox(&agent, &quota.executor, &quota.container));
            let stop = stop.clone();
            if let Ok(bytes) = spawn_blocking(move || disk_usage(&dir, &|| stop.is_cancelled())).await {
                driver.with(|shell| shell.core.handle_disk_usage(&quota, bytes));
            }
        }
    }
}

/// Never returns.
pub(super) async fn ports(driver: AgentDriver, interval: Duration, watched: Ranges, cgroups: CgroupsRoot) {
    loop {
        sleep(interval).await;
        for container in driver.with(|shell| shell.core.watched_containers()) {
            let processes = cgroups.processes(&container);
            if let Ok(ports) = spawn_blocking(move || listening_ports(processes)).await {
                driver.with(|shell| shell.core.handle_listening_ports(&container, &ports.intersection(&watched)));
            }
        }
    }
}
