//! Pods from a file or a directory.

mod watch;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mesolet_pod::manifest;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use self::watch::Watch;
use crate::catalog::Reading;
use crate::feed::{Feed, Look, blocking};
use crate::{Contents, Scope, Source, Update};

/// A change counts once it has lasted this long. Some editors save by moving the old file away first.
const SETTLE: Duration = Duration::from_millis(150);

pub struct FileSource {
    path: PathBuf,
    check_every: Duration,
    feed: Feed,
}

impl FileSource {
    /// Changes are heard of at once; `check_every` is for those that the kernel does not report. With `memory`, a private
    /// directory, the last good pods outlast a restart.
    pub fn new(path: &Path, scope: Scope, check_every: Duration, memory: Option<&Path>) -> io::Result<Self> {
        // Collecting the components drops a trailing slash.
        let path = std::path::absolute(path)?.components().collect();
        Ok(Self { path, check_every, feed: Feed::new(Source::File, scope, memory)? })
    }

    pub async fn read_once(self) -> Contents {
        let mut look = self.look().await;
        if !self.path.exists() {
            look = failed(&self.path, &io::Error::new(io::ErrorKind::NotFound, "no such file or directory"));
        }
        self.feed.once(look).await
    }

    /// Sends a snapshot at first and after each change, until nobody listens.
    pub async fn run(self, updates: mpsc::Sender<Update>) {
        let mut watch = Watch::default();
        let mut reported = None;
        loop {
            watch.follow(&self.path);
            let mut look = self.look().await;
            let mut is_steady = true;
            if reported.as_ref() != Some(&look) {
                if reported.is_some() {
                    sleep(SETTLE).await;
                    let earlier = std::mem::replace(&mut look, self.look().await);
                    is_steady = earlier == look;
                    hold_back_unsettled(&mut look, earlier, &watch);
                }
                if self.feed.report(look.clone(), &updates).await.is_err() {
                    return;
                }
                reported = Some(look);
            }
            if is_steady {
                tokio::select! {
                    () = updates.closed() => return,
                    // The pause bounds the work that a busy neighbour in the directory can cause.
                    _ = timeout(self.check_every, watch.changed()) => sleep(SETTLE / 3).await,
                }
            }
        }
    }

    async fn look(&self) -> Look {
        let path = self.path.clone();
        blocking(move || look(&path)).await
    }
}

fn look(path: &Path) -> Look {
    let paths = match path.metadata() {
        Ok(metadata) if metadata.is_dir() => manifest::list_directory(path),
        Ok(metadata) if metadata.is_file() => Ok(vec![path.to_owned()]),
        Ok(_) => Err(io::Error::other("it is neither a file nor a directory")),
        Err(error) => Err(error),
    };
    let read = |path: &PathBuf| {
        let reading = manifest::read_bounded(path).map_err(|error| format!("cannot be read: {error}"));
        (path.to_string_lossy().into_owned(), reading.map_or_else(Reading::Failed, Reading::Bytes))
    };
    paths.map_or_else(|error| failed(path, &error), |paths| Look::Found(paths.iter().map(read).collect()))
}

/// Removing a lone file removes its pods. A directory that vanishes may only have been unmounted, so its pods stay.
fn failed(path: &Path, error: &io::Error) -> Look {
    let what = path.to_string_lossy().into_owned();
    let prefix = if error.kind() == io::ErrorKind::NotFound { format!("{what}/") } else { what.clone() };
    Look::Failed { prefix, what, cause: format!("cannot be read: {error}") }
}

/// Marks the files that differ between two looks, or that a writer has not yet closed.
fn hold_back_unsettled(look: &mut Look, earlier: Look, watch: &Watch) {
    let (earlier, is_first_miss) = match earlier {
        Look::Found(readings) => (readings, true),
        Look::Failed { .. } => (BTreeMap::new(), false),
    };
    if is_first_miss && matches!(look, Look::Failed { .. }) {
        *look = Look::Found(BTreeMap::new());
    }
    let Look::Found(readings) = look else { return };
    for (name, reading) in readings.iter_mut() {
        let is_open = Path::new(name).file_name().is_some_and(|name| watch.is_being_written(name));
        if is_open || earlier.get(name) != Some(reading) {
            *reading = Reading::Unsettled;
        }
    }
    for name in earlier.into_keys() {
        readings.entry(name).or_insert(Reading::Unsettled);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;
    use crate::catalog::tests::pod;
    use crate::feed::tests::Running;

    const NEVER: Duration = Duration::from_secs(3600);

    fn start(path: &Path, check_every: Duration, memory: Option<&Path>) -> Running {
        Running::start(|updates| FileSource::new(path, Scope::Cluster, check_every, memory).unwrap().run(updates))
    }

    #[tokio::test]
    async fn a_directory_is_followed_and_editors_files_are_not() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name: &str| directory.path().join(name);
        let mut source = start(directory.path(), NEVER, None);
        assert_eq!(source.next().await, "");
        for name in [".a.yaml.swp", "a.yaml~", "#a.yaml#", ".#a.yaml", "a.yaml.bak", "4913"] {
            fs::write(at(name), pod("stray", "x")).unwrap();
        }
        fs::write(at("a.yaml"), pod("a", "one")).unwrap();
        assert_eq!(source.next().await, "a=one");
        fs::rename(at("a.yaml"), at("a.yaml~")).unwrap();
        fs::write(at("a.yaml"), pod("a", "two")).unwrap();
        assert_eq!(source.next().await, "a=two");
        fs::remove_file(at("a.yaml")).unwrap();
        assert_eq!(source.next().await, "");
    }

    #[tokio::test]
    async fn a_half_written_file_waits_for_its_writer_even_if_the_half_is_valid() {
        let directory = tempfile::tempdir().unwrap();
        let at = |name: &str| directory.path().join(name);
        fs::write(at("both.yaml"), [pod("a", "one"), pod("b", "one")].join("---\n")).unwrap();
        let mut source = start(directory.path(), NEVER, None);
        assert_eq!(source.next().await, "a=one b=one");
        let mut writer = fs::File::create(at("both.yaml")).unwrap();
        writer.write_all(pod("a", "two").as_bytes()).unwrap();
        fs::write(at("other.yaml"), pod("c", "one")).unwrap();
        assert_eq!(source.next().await, "a=one b=one c=one");
        write!(writer, "---\n{}", pod("b", "two")).unwrap();
        drop(writer);
        assert_eq!(source.next().await, "a=two b=two c=one");
    }

    #[tokio::test]
    async fn the_periodic_check_sees_through_a_link_and_a_lone_file_may_be_removed() {
        let [here, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let (link, target) = (here.path().join("pod"), elsewhere.path().join("pod"));
        fs::write(&target, pod("a", "one")).unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        let mut source = start(&link, Duration::from_millis(20), None);
        assert_eq!(source.next().await, "a=one");
        fs::write(&target, pod("a", "two")).unwrap();
        assert_eq!(source.next().await, "a=two");
        fs::remove_file(&link).unwrap();
        assert_eq!(source.next().await, "");
    }

    #[tokio::test]
    async fn the_last_good_pods_outlast_a_restart_with_a_broken_file_or_no_directory() {
        let [directory, memory] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let path = directory.path().to_owned();
        let first_snapshot = async || start(&path, NEVER, Some(memory.path())).next().await;
        fs::write(path.join("a.yaml"), pod("a", "one")).unwrap();
        assert_eq!(first_snapshot().await, "a=one");
        fs::write(path.join("a.yaml"), "kind: [").unwrap();
        assert_eq!(first_snapshot().await, "a=one");
        directory.close().unwrap();
        assert_eq!(first_snapshot().await, "a=one");
        fs::create_dir(&path).unwrap();
        assert_eq!(first_snapshot().await, "");
        fs::remove_dir(&path).unwrap();
    }
}
