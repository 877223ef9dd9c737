//! `/metrics/cadvisor`. A full node's page has over 10 MB, so the numbers are read first, and the text is written as
//! the client takes it.
//!
//! - `snapshot`: reads each cgroup. `processes`: a cgroup's processes and open files. `disks`: the host's disks.
//! - `series`: turns those into samples. `machine`: the samples that describe the host.

mod disks;
mod machine;
mod processes;
mod series;
mod snapshot;

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};

use self::series::SERIES;
use self::snapshot::Snapshot;
use super::TEXT_FORMAT;
use crate::metrics::{Labels, MetricsPage};
use crate::server::handler::SharedState;
use crate::server::stats::blocking;

const CGROUPS_PER_CHUNK: usize = 32;

pub(crate) async fn cadvisor(State(state): SharedState) -> Response {
    let read = move || {
        let snapshot = Snapshot::read(&state);
        (machine::page(&state, &snapshot), snapshot)
    };
    let (machine, snapshot) = blocking(read).await;
    (TEXT_FORMAT, body(machine, snapshot)).into_response()
}

fn body(machine: MetricsPage, snapshot: Snapshot) -> Body {
    let chunks = chunks(Arc::new(snapshot)).chain([machine.into_text()]).filter(|text| !text.is_empty());
    Body::from_stream(stream::iter(chunks).then(|text| async {
        // The pods' workers share this thread.
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(text)
    }))
}

fn chunks(snapshot: Arc<Snapshot>) -> impl Iterator<Item = String> {
    SERIES.iter().flat_map(move |(family, source)| {
        let (snapshot, mut needs_header) = (snapshot.clone(), true);
        (0..snapshot.cgroups.len()).step_by(CGROUPS_PER_CHUNK).map(move |first| {
            let mut text = String::new();
            for cgroup in snapshot.cgroups[first..].iter().take(CGROUPS_PER_CHUNK) {
                source.read(&snapshot, cgroup, &mut |more: &Labels<'_>, value| {
                    if std::mem::take(&mut needs_header) {
                        family.write_header(&mut text);
                    }
                    let labels = [&cgroup.labels()[..], more].concat();
                    family.write_sample(&mut text, "", &labels, value, Some(snapshot.time));
                });
            }
            text
        })
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::snapshot::CgroupSnapshot;
    use super::*;
    use crate::cgroups::DeviceIo;

    fn page(cgroups: Vec<CgroupSnapshot>) -> Vec<String> {
        let device_names = [((8, 0), "/dev/sda".to_owned())].into();
        chunks(Arc::new(Snapshot { cgroups, device_names, ..Snapshot::default() })).collect()
    }

    #[test]
    fn a_full_node_comes_in_small_chunks_with_one_header_for_each_family() {
        let cgroup = |number| CgroupSnapshot { id: format!("/{number:0200}"), ..CgroupSnapshot::default() };
        let chunks = page((0..750).map(cgroup).collect());
        assert!(chunks.iter().all(|chunk| chunk.len() < 64 << 10));
        let text = chunks.concat();
        assert_eq!(text.lines().count(), BTreeSet::from_iter(text.lines()).len(), "a line is repeated");
        assert_eq!(text.lines().filter(|line| line.starts_with("container_memory_rss{")).count(), 750);
        assert!(text.contains("# TYPE container_memory_rss gauge\ncontainer_memory_rss{"));
        assert!(!text.contains("container_cpu_cfs"), "only a cgroup with a quota has those");
    }

    #[test]
    fn disk_traffic_has_the_name_of_its_device() {
        let mut cgroup = CgroupSnapshot::default();
        let io = DeviceIo { reads: 1, writes: 2, read_bytes: 3, written_bytes: 4 };
        cgroup.details.io = [((8, 0), io), ((9, 9), io)].into();
        let text = page(vec![cgroup]).concat();
        let on_devices = text.lines().filter(|line| line.contains("device=")).map(|line| {
            let empty = ["container", "id", "image", "name", "namespace", "pod"].map(|label| format!("{label}=\"\""));
            empty.iter().fold(line.replace(',', ""), |line, label| line.replace(label, ""))
        });
        let expected = [
            r#"container_blkio_device_usage_total{device="/dev/sda"major="8"minor="0"operation="Read"} 3 0"#,
            r#"container_blkio_device_usage_total{device="/dev/sda"major="8"minor="0"operation="Write"} 4 0"#,
            r#"container_fs_reads_total{device="/dev/sda"} 1 0"#,
            r#"container_fs_writes_total{device="/dev/sda"} 2 0"#,
            r#"container_fs_reads_bytes_total{device="/dev/sda"} 3 0"#,
            r#"container_fs_writes_bytes_total{device="/dev/sda"} 4 0"#,
        ];
        assert_eq!(Vec::from_iter(on_devices), expected);
    }
}
