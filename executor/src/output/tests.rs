use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use mesolet_contract::output::{Entry, MAX_READ_BYTES, Reader, directory};
use mesolet_kubelet::ContainerLog;

use super::Outputs;
use super::segments::{SegmentLimits, Segments};

fn task() -> mesolet_contract::TaskId {
    "default.web.u.00000001.v1".parse().unwrap()
}

/// As a scheduler reads, in pieces.
fn catch_up(reader: &mut Reader, sandbox: &Path) -> Vec<Entry> {
    let mut entries = Vec::new();
    loop {
        let (path, offset) = reader.next_read();
        let file = fs::read(sandbox.join(path)).ok();
        let piece =
            file.as_deref().map(|file| &file[offset as usize..file.len().min(offset as usize + MAX_READ_BYTES)]);
        entries.extend(reader.handle_read(piece).unwrap());
        if reader.caught_up() {
            return entries;
        }
    }
}

fn text(entries: &[Entry]) -> Vec<u8> {
    let bytes = |entry: &Entry| match entry {
        Entry::Output { bytes, .. } => bytes.clone(),
        other => format!("<{other:?}>").into(),
    };
    entries.iter().flat_map(bytes).collect()
}

fn output(bytes: &[u8]) -> Entry {
    Entry::Output { container: "main".into(), attempt: 0, stderr: false, time_nanos: 1, bytes: bytes.to_vec() }
}

fn log(dir: &Path, container: &str, lines: &[&str], ended: bool) -> ContainerLog {
    let path = dir.join(container);
    let mut file = File::options().create(true).append(true).open(&path).unwrap();
    lines.iter().for_each(|line| writeln!(file, "2026-01-02T03:04:0{line}").unwrap());
    ContainerLog { container: container.into(), attempt: 0, path, ended }
}

#[test]
fn a_reader_that_keeps_up_gets_every_byte_and_a_late_one_is_told_what_it_missed() {
    let sandbox = tempfile::tempdir().unwrap();
    let (mut prompt, mut late) = (Reader::new(&task()), Reader::new(&task()));
    assert_eq!(catch_up(&mut prompt, sandbox.path()), []);
    let directory = sandbox.path().join(directory(&task()));
    let mut segments =
        Segments::open(directory.clone(), SegmentLimits { segment_bytes: 1, segments: 2 }, drop).unwrap();
    let every_byte: Vec<u8> = (0..=255).cycle().take(3 * MAX_READ_BYTES).collect();
    for written in [&every_byte[..], b"b", b"c", b"d"] {
        segments.append([output(written)]);
        assert_eq!(text(&catch_up(&mut prompt, sandbox.path())), written);
    }
    assert_eq!(text(&catch_up(&mut late, sandbox.path())), b"<Skipped>cd");
    assert_eq!(fs::read_dir(directory).unwrap().count(), 3);
}

#[tokio::test]
async fn a_finished_log_is_copied_whole_before_the_next_and_the_end_comes_last() {
    let (sandbox, id) = (tempfile::tempdir().unwrap(), task().to_mesos());
    let mut outputs = Outputs::new(sandbox.path(), |_| true);
    outputs.open(&id);
    let init = log(sandbox.path(), "init", &["1Z stdout P i"; 3000], true);
    outputs.set_logs(&id, &[init, log(sandbox.path(), "main", &["2Z stderr F main"], false)]);
    assert!(outputs.close(&id));
    assert_eq!(outputs.next_closed().await, id);
    let mut reader = Reader::new(&task());
    assert_eq!(text(&catch_up(&mut reader, sandbox.path())), format!("{}main\n<End>", "i".repeat(3000)).as_bytes());
    assert!(reader.ended());
}

#[tokio::test]
async fn after_a_crash_in_the_middle_of_a_record_nothing_is_lost_or_repeated() {
    let (sandbox, id) = (tempfile::tempdir().unwrap(), task().to_mesos());
    let mut reader = Reader::new(&task());
    let mut first = Outputs::new(sandbox.path(), |_| true);
    first.open(&id);
    first.set_logs(&id, &[log(sandbox.path(), "main", &["1Z stdout F a", "3Z stdout F b"], false)]);
    let mut read = Vec::new();
    while read != b"a\nb\n" {
        tokio::task::yield_now().await;
        read.extend(text(&catch_up(&mut reader, sandbox.path())));
    }
    drop(first);
    let segment = sandbox.path().join(directory(&task())).join("0");
    File::options().append(true).open(segment).unwrap().write_all(b"stdout 900 main 0 1\ntorn").unwrap();
    assert_eq!(catch_up(&mut reader, sandbox.path()), []);

    let mut second = Outputs::new(sandbox.path(), |_| true);
    second.open(&id);
    second.set_logs(&id, &[log(sandbox.path(), "main", &["3Z stdout F c", "2Z stderr F d", "4Z stdout F e"], true)]);
    second.close(&id);
    second.next_closed().await;
    assert_eq!(text(&catch_up(&mut reader, sandbox.path())), b"c\nd\ne\n<End>");
}
