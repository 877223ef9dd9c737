//! The runtime's own process, found through its socket, and the limits that it runs under.

use std::fs;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};

/// The path in `unix://PATH` or in a bare path.
pub(crate) fn socket_path(endpoint: &str) -> Option<&Path> {
    endpoint.strip_prefix("unix://").or(endpoint.starts_with('/').then_some(endpoint)).map(Path::new)
}

/// The process that listens on `path`, if something does. Zero if it is outside this PID namespace.
pub(crate) fn listener_pid(path: &Path) -> Option<u32> {
    // Non-blocking, or the full backlog of a hung daemon would hang the caller too.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None).ok()?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(path).ok()?).ok()?;
    socket::getsockopt(&stream, sockopt::PeerCredentials).ok()?.pid().try_into().ok()
}

/// Linux capabilities, in the order of their numbers.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP \
    LINUX_IMMUTABLE NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO \
    SYS_CHROOT SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE \
    AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF \
    CHECKPOINT_RESTORE";

pub(crate) fn is_capability(name: &str) -> bool {
    CAPABILITIES.split(' ').any(|known| known == name)
}

/// The limits on the runtime's own process. A container that asks for more would fail to start.
pub(crate) struct Restrictions {
    pub lowest_oom_score: i32,
    pub missing_capabilities: Vec<&'static str>,
}

impl Restrictions {
    /// If the runtime's process cannot be seen, this process is inspected instead.
    pub(crate) fn of(endpoint: &str) -> Self {
        let pid = socket_path(endpoint).and_then(listener_pid).filter(|&pid| pid != 0);
        let process = pid.map_or("self".to_owned(), |pid| pid.to_string());
        let read = |file| fs::read_to_string(format!("/proc/{process}/{file}")).unwrap_or_default();
        let last = fs::read_to_string("/proc/sys/kernel/cap_last_cap").ok().and_then(|last| last.trim().parse().ok());
        let missing_capabilities = missing_from(&read("status"), last.unwrap_or(0));
        let unrestricted = !missing_capabilities.contains(&"SYS_RESOURCE")
            && read("uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
        let lowest_oom_score = if unrestricted { -1000 } else { read("oom_score_adj").trim().parse().unwrap_or(0) };
        Self { lowest_oom_score, missing_capabilities }
    }
}

fn missing_from(status: &str, last: usize) -> Vec<&'static str> {
    let bounding = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapBnd:")?.trim(), 16).ok());
    let known = CAPABILITIES.split(' ').enumerate().take(last + 1);
    known.filter(|(bit, _)| bounding.is_some_and(|set| set & (1 << bit) == 0)).map(|(_, name)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_capability_is_missing_only_if_the_kernel_has_it() {
        assert_eq!(missing_from("CapBnd:\t0000003ffeffffff\n", 37), ["SYS_RESOURCE"]);
        assert_eq!(missing_from("CapBnd:\t000000ffffffffff\n", 40), ["CHECKPOINT_RESTORE"]);
    }
}
