//! The images that this node brought: the only ones that collection may remove.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use mesolet_runtime::Image;
use serde::{Deserialize, Serialize};

use super::reference::in_full;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<Images> {
    version: u32,
    images: Images,
}

#[derive(Debug, Serialize, Deserialize)]
struct Entry {
    /// Spelt in full.
    names: BTreeSet<String>,
    used: Timestamp,
}

pub(super) struct Ledger {
    /// `None` if the file is a newer mesolet's, which is left as it is.
    path: Option<PathBuf>,
    by_id: BTreeMap<String, Entry>,
}

/// An image that may be removed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Unused {
    pub(crate) image: Image,
    pub(crate) idle: Duration,
}

impl Ledger {
    /// What cannot be read counts as empty, which only makes collection remove less.
    pub(super) fn open(path: PathBuf) -> Self {
        let stored = match std::fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Self { path: Some(path), by_id: BTreeMap::new() };
            }
            read => read.ok().and_then(|bytes| serde_json::from_slice::<Stored<serde_json::Value>>(&bytes).ok()),
        };
        let newer = stored.as_ref().is_some_and(|stored| stored.version > VERSION);
        let by_id = stored.filter(|_| !newer).and_then(|stored| serde_json::from_value(stored.images).ok());
        if by_id.is_none() {
            let fault = if newer { "needs a newer mesolet" } else { "is damaged" };
            tracing::warn!("{} {fault}: the images pulled so far will not be collected", path.display());
        }
        Self { path: (!newer).then_some(path), by_id: by_id.unwrap_or_default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn has(&self, id: &str) -> bool {
        self.by_id.contains_key(id)
    }

    /// An image that was on the machine before is someone else's, even though we pulled it too.
    pub(super) fn pulled(&mut self, id: &str, name: String, was_there: bool, now: Timestamp) {
        if was_there && !self.by_id.contains_key(id) {
            return;
        }
        let entry = self.by_id.entry(id.to_owned()).or_insert_with(|| Entry { names: BTreeSet::new(), used: now });
        entry.names.insert(name);
        entry.used = now;
        self.save();
    }

    pub(super) fn used(&mut self, id: &str, now: Timestamp) {
        if let Some(entry) = self.by_id.get_mut(id) {
            entry.used = now;
        }
    }

    pub(super) fn removed(&mut self, id: &str) {
        self.by_id.remove(id);
        self.save();
    }

    /// Of `present`, as listed at `now`, our images that no name or ID in `wanted` means, the longest idle first.
    pub(super) fn unused(&mut self, present: Vec<Image>, wanted: &BTreeSet<String>, now: Timestamp) -> Vec<Unused> {
        self.by_id.retain(|id, entry| entry.used >= now || present.iter().any(|image| image.id == *id));
        let mut unused = Vec::new();
        for image in present {
            let Some(entry) = self.by_id.get_mut(&image.id) else { continue };
            if image.tags.iter().chain(&image.digests).chain([&image.id]).any(|name| wanted.contains(&in_full(name))) {
                entry.used = now;
            // A tag that we did not make means that someone else wants it.
            } else if image.tags.iter().all(|tag| entry.names.contains(&in_full(tag))) {
                unused.push(Unused { image, idle: now.duration_since(entry.used).try_into().unwrap_or_default() });
            }
        }
        unused.sort_by_key(|unused| std::cmp::Reverse(unused.idle));
        self.save();
        unused
    }

    fn save(&self) {
        let Some(path) = &self.path else { return };
        let bytes = serde_json::to_vec(&Stored { version: VERSION, images: &self.by_id }).map_err(std::io::Error::from);
        if let Err(error) = bytes.and_then(|bytes| mesolet_daemon::atomic_file::write_unsynced(path, &bytes, 0o600)) {
            tracing::warn!("cannot record the pulled images in {}: {error}", path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(id: &str, tags: &[&str]) -> Image {
        Image { id: id.to_owned(), tags: tags.iter().map(|tag| tag.to_string()).collect(), ..Image::default() }
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn only_images_that_we_brought_and_no_one_wants_are_unused() {
        let dir = tempfile::tempdir().unwrap();
        let mut ledger = Ledger::open(dir.path().join("images.json"));
        for (second, id) in (1..).zip(["old", "fresh", "theirs", "retagged", "wanted", "untagged"]) {
            ledger.pulled(id, in_full(id), id == "theirs", at(second));
        }
        ledger.used("fresh", at(9));
        ledger.pulled("gone", in_full("gone"), false, at(9));
        let mut present =
            ["fresh", "old", "theirs", "wanted", "never"].map(|id| image(id, &[&format!("{id}:latest")])).to_vec();
        present.extend([image("retagged", &["retagged:latest", "mine:1"]), image("untagged", &[])]);
        let unused = Ledger::open(dir.path().join("images.json")).unused(present, &[in_full("wanted")].into(), at(10));
        let unused: Vec<_> = unused.iter().map(|unused| (&unused.image.id[..], unused.idle.as_secs())).collect();
        assert_eq!(unused, [("old", 9), ("untagged", 4), ("fresh", 1)]);
    }

    #[test]
    fn version_1_opens_and_a_later_one_is_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("images.json");
        let first = r#"{"version":1,"images":{"i":{"names":["r.x/a:1"],"used":"1970-01-01T00:00:01Z"}}}"#;
        std::fs::write(&path, first).unwrap();
        assert_eq!(Ledger::open(path.clone()).unused(vec![image("i", &["r.x/a:1"])], &BTreeSet::new(), at(2)).len(), 1);
        assert_eq!(std::fs::read_to_string(&path).unwrap(), first);

        let later = r#"{"version":2,"images":[]}"#;
        std::fs::write(&path, later).unwrap();
        Ledger::open(path.clone()).pulled("i", "a".to_owned(), false, at(1));
        assert_eq!(std::fs::read_to_string(&path).unwrap(), later);
    }

    #[test]
    fn the_released_ledger_opens_whole() {
        let (dir, stored) =
            (tempfile::tempdir().unwrap(), include_str!("../../../integration/fixtures/df55a1e/node/images.json"));
        let path = dir.path().join("images.json");
        std::fs::write(&path, stored).unwrap();
        let ledger = Ledger::open(path.clone());
        std::fs::remove_file(&path).unwrap();
        ledger.save();
        assert_eq!(std::fs::read_to_string(path).unwrap(), stored);
    }
}
