//! The images that this node added to the machine. Garbage collection may remove only these.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use mesolet_daemon::{atomic_file, ignore_not_found};
use mesolet_runtime::Image;
use mesolet_runtime::reference::normalize;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct ImagesFile<Images> {
    version: u32,
    images: Images,
}

#[derive(Debug, Serialize, Deserialize)]
struct OwnedImage {
    /// The names under which this node pulled it, fully qualified.
    names: BTreeSet<String>,
    used: Timestamp,
}

pub(super) struct OwnedImages {
    /// `None` if a newer mesolet wrote the file, which is then never overwritten.
    path: Option<PathBuf>,
    by_id: BTreeMap<String, OwnedImage>,
}

/// An image that may be removed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct UnusedImage {
    pub(crate) image: Image,
    pub(crate) idle: Duration,
}

impl OwnedImages {
    /// An unreadable file counts as empty, which only makes garbage collection remove less.
    pub(super) fn open(path: PathBuf) -> Self {
        let Some(read) = ignore_not_found(std::fs::read(&path)).transpose() else {
            return Self { path: Some(path), by_id: BTreeMap::new() };
        };
        let stored = read.ok().and_then(|bytes| serde_json::from_slice::<ImagesFile<serde_json::Value>>(&bytes).ok());
        let newer = stored.as_ref().is_some_and(|stored| stored.version > VERSION);
        let by_id = stored.filter(|_| !newer).and_then(|stored| serde_json::from_value(stored.images).ok());
        if by_id.is_none() {
            let problem = if newer { "needs a newer mesolet" } else { "is damaged" };
            tracing::warn!("{} {problem}: the images pulled so far will not be collected", path.display());
        }
        Self { path: (!newer).then_some(path), by_id: by_id.unwrap_or_default() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub(super) fn contains(&self, id: &str) -> bool {
        self.by_id.contains_key(id)
    }

    /// An image that `was_present` before the pull belongs to someone else, and is not recorded.
    pub(super) fn record_pull(&mut self, id: &str, name: String, was_present: bool, now: Timestamp) {
        if was_present && !self.by_id.contains_key(id) {
            return;
        }
        let entry = self.by_id.entry(id.to_owned()).or_insert_with(|| OwnedImage { names: BTreeSet::new(), used: now });
        entry.names.insert(name);
        entry.used = now;
        self.save();
    }

    pub(super) fn record_use(&mut self, id: &str, now: Timestamp) {
        if let Some(entry) = self.by_id.get_mut(id) {
            entry.used = now;
        }
    }

    pub(super) fn record_removal(&mut self, id: &str) {
        self.by_id.remove(id);
        self.save();
    }

    /// The owned images among those `listed` at `now` that have no name or ID in `in_use`. Longest idle first.
    pub(super) fn unused(&mut self, listed: Vec<Image>, in_use: &BTreeSet<String>, now: Timestamp) -> Vec<UnusedImage> {
        self.by_id.retain(|id, entry| entry.used >= now || listed.iter().any(|image| image.id == *id));
        let mut unused = Vec::new();
        for image in listed {
            let Some(entry) = self.by_id.get_mut(&image.id) else { continue };
            if image.tags.iter().chain(&image.digests).chain([&image.id]).any(|name| in_use.contains(&normalize(name)))
            {
                entry.used = now;
            // A tag that this node did not add means that someone else uses the image.
            } else if image.tags.iter().all(|tag| entry.names.contains(&normalize(tag))) {
                unused.push(UnusedImage { image, idle: now.duration_since(entry.used).try_into().unwrap_or_default() });
            }
        }
        unused.sort_by_key(|unused| std::cmp::Reverse(unused.idle));
        self.save();
        unused
    }

    fn save(&self) {
        let Some(path) = &self.path else { return };
        let bytes = serde_json::to_vec(&ImagesFile { version: VERSION, images: &self.by_id }).map_err(io::Error::from);
        if let Err(error) = bytes.and_then(|bytes| atomic_file::write_unsynced(path, &bytes, 0o600)) {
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
    fn only_owned_images_that_nothing_uses_are_listed() {
        let dir = tempfile::tempdir().unwrap();
        let mut owned = OwnedImages::open(dir.path().join("images.json"));
        for (second, id) in (1..).zip(["old", "fresh", "theirs", "retagged", "wanted", "untagged"]) {
            owned.record_pull(id, normalize(id), id == "theirs", at(second));
        }
        owned.record_use("fresh", at(9));
        owned.record_pull("gone", normalize("gone"), false, at(9));
        let mut present =
            ["fresh", "old", "theirs", "wanted", "never"].map(|id| image(id, &[&format!("{id}:latest")])).to_vec();
        present.extend([image("retagged", &["retagged:latest", "mine:1"]), image("untagged", &[])]);
        let unused =
            OwnedImages::open(dir.path().join("images.json")).unused(present, &[normalize("wanted")].into(), at(10));
        let unused: Vec<_> = unused.iter().map(|unused| (&unused.image.id[..], unused.idle.as_secs())).collect();
        assert_eq!(unused, [("old", 9), ("untagged", 4), ("fresh", 1)]);
    }

    #[test]
    fn version_1_round_trips() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("images.json");
        let first = r#"{"version":1,"images":{"i":{"names":["r.x/a:1"],"used":"1970-01-01T00:00:01Z"}}}"#;
        std::fs::write(&path, first).unwrap();
        assert_eq!(
            OwnedImages::open(path.clone()).unused(vec![image("i", &["r.x/a:1"])], &BTreeSet::new(), at(2)).len(),
            1
        );
        assert_eq!(std::fs::read_to_string(&path).unwrap(), first);
    }

    #[test]
    fn a_later_version_is_not_overwritten() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("images.json");
        let later = r#"{"version":2,"images":[]}"#;
        std::fs::write(&path, later).unwrap();
        OwnedImages::open(path.clone()).record_pull("i", "a".to_owned(), false, at(1));
        assert_eq!(std::fs::read_to_string(&path).unwrap(), later);
    }

    #[test]
    fn the_released_file_round_trips() {
        let (dir, stored) =
            (tempfile::tempdir().unwrap(), include_str!("../../../integration/fixtures/df55a1e/node/images.json"));
        let path = dir.path().join("images.json");
        std::fs::write(&path, stored).unwrap();
        let owned = OwnedImages::open(path.clone());
        std::fs::remove_file(&path).unwrap();
        owned.save();
        assert_eq!(std::fs::read_to_string(path).unwrap(), stored);
    }
}
