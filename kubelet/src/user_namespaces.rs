//! Gives each pod with `hostUsers: false` a range of the host's user and group IDs that no other pod of the node has.
//!
//! The only record of a range is `user-namespace.json` in its pod's directory, so it is free once that is gone.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::{fs, io};

use mesolet_daemon::{atomic_file, ignore_not_found};
use mesolet_pod::PodUid;
use mesolet_runtime::IdRange;
use serde::{Deserialize, Serialize};

use crate::LocalNode;
use crate::sync::lock;

const FILE: &str = "user-namespace.json";
const VERSION: u32 = 1;
const IDS_PER_POD: u32 = 1 << 16;
/// Ranges are numbered by their first ID divided by `IDS_PER_POD`. This one holds the ID -1, which is invalid.
const LAST_RANGE: u32 = u32::MAX / IDS_PER_POD;
/// Above the IDs that SSSD, `useradd` and systemd's containers take by default, and below 2^31, where devpts and some
/// programs take an ID for a negative number.
const DEFAULT_RANGES: Range<u32> = 30_521..32_766;
/// The user whose subordinate IDs, if it has any, are the only ones to use. The name is upstream's.
const OWNER: &str = "kubelet";

static ALLOCATING: Mutex<()> = Mutex::new(());

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Allocation {
    version: u32,
    host_id: u32,
    length: u32,
}

/// The pod's directory must exist. Blocks.
pub(crate) fn get_or_allocate(node: &LocalNode, uid: &PodUid) -> io::Result<IdRange> {
    let available = || {
        let read = |path| Ok::<_, io::Error>(ignore_not_found(fs::read_to_string(path))?.unwrap_or_default());
        available_ranges(&read("/etc/subuid")?, &read("/etc/subgid")?)
    };
    get_or_allocate_from(node, uid, available)
}

/// For a pod that has no process left.
pub(crate) fn release(node: &LocalNode, uid: &PodUid) -> io::Result<()> {
    ignore_not_found(fs::remove_file(node.pod_dir(uid).join(FILE))).map(drop)
}

fn get_or_allocate_from(
    node: &LocalNode,
    uid: &PodUid,
    available: impl FnOnce() -> io::Result<Range<u32>>,
) -> io::Result<IdRange> {
    let _guard = lock(&ALLOCATING);
    if let Some(range) = read(&node.pod_dir(uid))? {
        return Ok(range);
    }
    let mut taken = BTreeSet::new();
    for entry in fs::read_dir(node.pods_dir())? {
        let dir = entry?.path();
        if dir.is_dir() {
            taken.extend(read(&dir)?.map(|range| range.host_id / IDS_PER_POD));
        }
    }
    let available = available()?;
    // The search starts at a place that depends on the pod, so that two nodes on one machine seldom choose the same.
    let hash = uid.as_str().bytes().fold(0, |hash: u32, byte| hash.wrapping_mul(31).wrapping_add(byte.into()));
    let start = available.start + hash % (available.end - available.start);
    let free = (start..available.end).chain(available.start..start).find(|range| !taken.contains(range));
    let advice = format!("give the user {OWNER} more IDs in /etc/subuid and /etc/subgid");
    let free = free.ok_or_else(|| io::Error::other(format!("every range of IDs is taken; {advice}")))?;
    let (host_id, length) = (free * IDS_PER_POD, IDS_PER_POD);
    let stored = serde_json::to_vec(&Allocation { version: VERSION, host_id, length })?;
    atomic_file::write(&node.pod_dir(uid).join(FILE), &stored, 0o600)?;
    Ok(IdRange { host_id, length })
}

fn read(pod_dir: &Path) -> io::Result<Option<IdRange>> {
    let path = pod_dir.join(FILE);
    let Some(bytes) = ignore_not_found(fs::read(&path))? else { return Ok(None) };
    match serde_json::from_slice(&bytes) {
        Ok(Allocation { version: VERSION, host_id, length }) => Ok(Some(IdRange { host_id, length })),
        _ => Err(io::Error::other(format!("{} is damaged, or a newer mesolet wrote it", path.display()))),
    }
}

/// From the text of `/etc/subuid` and `/etc/subgid`. Never empty.
fn available_ranges(users: &str, groups: &str) -> io::Result<Range<u32>> {
    let [users, groups] = [users, groups]
        .map(|text| Vec::from_iter(text.lines().filter_map(|line| line.trim().strip_prefix(OWNER)?.strip_prefix(':'))));
    let parse = |entry: &str| {
        let in_ranges = |ids: &str| ids.parse::<u32>().ok().filter(|ids| *ids > 0 && ids % IDS_PER_POD == 0);
        let (first, count) = entry.split_once(':')?;
        let (first, count) = (in_ranges(first)? / IDS_PER_POD, in_ranges(count)? / IDS_PER_POD);
        Some(first..(first + count).min(LAST_RANGE)).filter(|ranges| !ranges.is_empty())
    };
    let ranges = match (&users[..], &groups[..]) {
        ([], []) => Some(DEFAULT_RANGES),
        ([user], [group]) if user == group => parse(user),
        _ => None,
    };
    ranges.ok_or_else(|| {
        io::Error::other(format!(
            "/etc/subuid and /etc/subgid must give the user {OWNER} the same single range, whose start and length are \
             positive multiples of {IDS_PER_POD}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod_dirs;

    #[test]
    fn each_pod_keeps_a_range_of_its_own_until_it_is_released() {
        let dir = tempfile::tempdir().unwrap();
        let (node, uid) = (LocalNode::in_dir(dir.path()), |text: &str| PodUid::new(text).unwrap());
        let allocate = |pod| {
            pod_dirs::create(&node, &uid(pod)).unwrap();
            get_or_allocate_from(&node, &uid(pod), || Ok(3..5)).map(|range| range.host_id)
        };
        let (a, c) = (allocate("a").unwrap(), allocate("c").unwrap());
        assert_eq!(BTreeSet::from([a, c]), [3 << 16, 4 << 16].into());
        assert_eq!(allocate("a").unwrap(), a);
        assert!(allocate("b").unwrap_err().to_string().contains("/etc/subuid"));
        release(&node, &uid("c")).unwrap();
        assert_eq!(allocate("b").unwrap(), c);
    }

    #[test]
    fn version_1_is_read_and_a_newer_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let read_version = |version| {
            fs::write(dir.path().join(FILE), format!(r#"{{"version":{version},"hostId":131072,"length":65536}}"#))
                .unwrap();
            read(dir.path())
        };
        assert_eq!(read_version(1).unwrap(), Some(IdRange { host_id: 131_072, length: 65_536 }));
        assert!(read_version(2).is_err());
    }

    #[test]
    fn subordinate_ids_narrow_the_ranges_and_never_include_the_hosts_users() {
        let both = |text| available_ranges(text, text).ok();
        assert_eq!(both("alice:100000:65536\nkubelet2:0:1\n"), Some(DEFAULT_RANGES));
        assert_eq!(both("kubelet:131072:655360\n"), Some(2..12));
        for invalid in ["kubelet:0:65536", "kubelet:100000:65536", "kubelet:65536:0", "kubelet:4294901760:65536"] {
            assert_eq!(both(invalid), None, "{invalid}");
        }
        assert!(available_ranges("kubelet:65536:65536", "").is_err());
    }
}
