//! Decides whether a container was killed for lack of memory.
//!
//! Both runtimes learn of an out-of-memory kill by an event that races the exit and sometimes loses. The kernel logs
//! the victim's cgroup before it sends the signal, so the kernel log is reliable.

use std::fs::OpenOptions;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;

const KILLED: i32 = 128 + 9;

/// The `reason` of a container that ran and exited with `code`. `reported_oom` is the runtime's own flag.
pub(crate) async fn exit_reason(id: &str, code: i32, reported_oom: bool) -> &'static str {
    let id = id.to_owned();
    let is_in_kernel_log = async { tokio::task::spawn_blocking(move || kernel_killed(&id)).await.unwrap_or(false) };
    if reported_oom || code == KILLED && is_in_kernel_log.await {
        return "OOMKilled";
    }
    if code == 0 { "Completed" } else { "Error" }
}

fn kernel_killed(id: &str) -> bool {
    let Ok(mut log) = OpenOptions::new().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open("/dev/kmsg") else {
        return false;
    };
    let mut record = [0; 8192];
    loop {
        match log.read(&mut record) {
            Ok(0) => return false,
            Ok(length) if names_victim(&String::from_utf8_lossy(&record[..length]), id) => return true,
            Ok(_) => {}
            // A broken pipe means that the next record was overwritten; later ones follow.
            Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::Interrupted) => {}
            Err(_) => return false,
        }
    }
}

fn names_victim(record: &str, id: &str) -> bool {
    let fields = record.split_once(";oom-kill:").map_or("", |(_, fields)| fields);
    fields.split(',').find_map(|field| field.strip_prefix("task_memcg=")).is_some_and(|cgroup| cgroup.contains(id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_killed_cgroup_matches_and_not_the_one_that_allocated() {
        let record = "6,812,90210,-;oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=aaa111,\
                      mems_allowed=0,oom_memcg=/pods/p,task_memcg=/pods/p/bbb222,task=dd,pid=7,uid=0\n";
        assert!(names_victim(record, "bbb222"));
        assert!(!names_victim(record, "aaa111"));
    }
}
