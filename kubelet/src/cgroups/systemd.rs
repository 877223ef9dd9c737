//! The systemd cgroup driver. systemd overwrites the files of a slice whose limits it was not told, so limits are set
//! through its API. The calls use its private socket, which exists even with no bus daemon.

use std::io;
use std::path::Path;
use std::time::Duration;

use super::dbus::{self, Encoder, MethodError};
use super::limits::Limits;

const SOCKET: &str = "/run/systemd/private";
const DEADLINE: Duration = Duration::from_secs(30);
const INFINITY: u64 = u64::MAX;
const DEFAULT_PERIOD_MICROS: u64 = 100_000;

/// Starts the slice, or updates it if it exists.
pub(super) async fn ensure(unit: &str, limits: &Limits, v2: bool) -> io::Result<()> {
    let properties = |list: &mut Encoder| encode_properties(list, limits, v2);
    let mut start = Encoder::default();
    start.string(unit).string("replace").array(properties).array(|_| ());
    match call("StartTransientUnit", "ssa(sv)a(sa(sv))", &start).await? {
        Err(error) if error.name.ends_with(".UnitExists") => {
            let (mut change, until_reboot) = (Encoder::default(), 1);
            change.string(unit).u32(until_reboot).array(properties);
            call("SetUnitProperties", "sba(sv)", &change).await?
        }
        reply => reply,
    }
    .map_err(|error| refused(unit, error))
}

/// Also stops the units within it.
pub(super) async fn stop(unit: &str) -> io::Result<()> {
    match call("StopUnit", "ss", Encoder::default().string(unit).string("replace")).await? {
        Err(error) if !error.name.ends_with(".NoSuchUnit") => Err(refused(unit, error)),
        _ => Ok(()),
    }
}

fn refused(unit: &str, error: MethodError) -> io::Error {
    io::Error::other(format!("systemd refused {unit}: {} ({})", error.message, error.name))
}

async fn call(method: &str, signature: &str, body: &Encoder) -> io::Result<Result<(), MethodError>> {
    let reply = tokio::time::timeout(DEADLINE, dbus::call(Path::new(SOCKET), method, signature, body)).await;
    reply.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| {
        let why = "the runtime uses the systemd cgroup driver, so mesolet must run as root on its host";
        io::Error::new(error.kind(), format!("cannot call systemd at {SOCKET}: {error}; {why}"))
    })
}

/// Encodes the limits as unit properties, `a(sv)`.
fn encode_properties(list: &mut Encoder, limits: &Limits, v2: bool) {
    // systemd keeps a quota in whole percent; rounding down would put the pod below its containers.
    let per_second = limits
        .quota
        .map(|quota| quota.quota_micros.saturating_mul(100).div_ceil(quota.period_micros).saturating_mul(10_000));
    let mut numbers = vec![
        if v2 { ("CPUWeight", limits.weight) } else { ("CPUShares", limits.shares) },
        ("CPUQuotaPerSecUSec", per_second.unwrap_or(INFINITY)),
        (if v2 { "MemoryMax" } else { "MemoryLimit" }, limits.memory.map_or(INFINITY, |bytes| bytes.0)),
        ("TasksMax", limits.processes.unwrap_or(INFINITY)),
    ];
    numbers.extend(v2.then_some(("MemorySwapMax", 0)));
    // Unknown to systemd before 242, so sent only when it matters.
    let period = limits.quota.map(|quota| quota.period_micros).filter(|period| *period != DEFAULT_PERIOD_MICROS);
    numbers.extend(period.map(|period| ("CPUQuotaPeriodUSec", period)));
    for name in ["MemoryAccounting", "TasksAccounting"] {
        list.align(8).string(name).signature("b").u32(1);
    }
    for (name, value) in numbers {
        list.align(8).string(name).signature("t").align(8).bytes(&value.to_ne_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_names_the_unit_and_gives_systemds_message() {
        let (name, message) = ("org.freedesktop.systemd1.UnitExists".into(), "Unit a.slice already exists.".into());
        assert_eq!(
            refused("a.slice", MethodError { name, message }).to_string(),
            "systemd refused a.slice: Unit a.slice already exists. (org.freedesktop.systemd1.UnitExists)"
        );
    }
}
