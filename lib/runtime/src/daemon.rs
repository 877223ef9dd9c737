//! What the kernel says of the runtime's own process.

use std::fs;
use std::os::fd::AsRawFd;
use std::path::Path;

use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};

/// The process that listens on `path`, if something does. Zero if it is outside this PID namespace.
pub(crate) fn listener(path: &Path) -> Option<u32> {
    // Non-blocking, or the full backlog of a hung daemon would hang the caller too.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None).ok()?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(path).ok()?).ok()?;
    socket::getsockopt(&stream, sockopt::PeerCredentials).ok()?.pid().try_into().ok()
}

/// The lowest OOM score that the runtime on `socket` may give a container. A lower one would fail its start.
pub(crate) fn lowest_oom_score(socket: Option<&Path>) -> i32 {
    const CAP_SYS_RESOURCE: u32 = 24;
    let process = socket.and_then(listener).filter(|&pid| pid != 0).map_or("self".to_owned(), |pid| pid.to_string());
    let read = |file| fs::read_to_string(format!("/proc/{process}/{file}")).unwrap_or_default();
    let capable = read("status")
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())
        .is_some_and(|set| set & (1 << CAP_SYS_RESOURCE) != 0);
    let in_first_user_namespace = read("uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    if capable && in_first_user_namespace { -1000 } else { read("oom_score_adj").trim().parse().unwrap_or(0) }
}
