//! `fileKeyRef`: a variable whose value a container has written to a file in an `emptyDir`, as `NAME='value'`.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Container;
use mesolet_daemon::ignore_not_found;

use crate::volumes::{blocking, resolve};

/// For all the files of one container together.
const MAX_BYTES: usize = 1 << 20;

type Keys = BTreeSet<Vec<u8>>;

/// The files that one container's variables refer to. Each is read once.
pub(super) struct EnvFiles {
    keys: Arc<Keys>,
    files: BTreeMap<(PathBuf, String), Assignments>,
    bytes_left: usize,
}

#[derive(Default)]
struct Assignments {
    /// The first value of each key that the container asks for.
    values: BTreeMap<Vec<u8>, Vec<u8>>,
    /// Why the rest of the file could not be parsed. As upstream, that matters only for a key that did not come before.
    error: Option<String>,
}

impl EnvFiles {
    pub(super) fn new(container: &Container) -> Self {
        let selectors = container.env.iter().flatten().filter_map(|it| it.value_from.as_ref()?.file_key_ref.as_ref());
        let keys = selectors.map(|selector| selector.key.clone().into_bytes()).collect();
        Self { keys: Arc::new(keys), files: BTreeMap::new(), bytes_left: MAX_BYTES }
    }

    /// `None` if the file or the key is missing, or, as upstream, if the value is empty.
    pub(super) async fn get(&mut self, volume: &Path, path: &str, key: &str) -> io::Result<Option<Vec<u8>>> {
        let file = match self.files.entry((volume.to_owned(), path.to_owned())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let ((volume, path), keys, limit) = (entry.key().clone(), self.keys.clone(), self.bytes_left);
                let (size, file) = blocking(move || {
                    let text = ignore_not_found(read(&volume, Path::new(&path), limit))?.unwrap_or_default();
                    let mut file = Assignments::default();
                    file.error = parse(&text, &keys, &mut file.values).err();
                    Ok((text.len(), file))
                })
                .await?;
                self.bytes_left -= size;
                entry.insert(file)
            }
        };
        match (file.values.get(key.as_bytes()), &file.error) {
            (None, Some(error)) => Err(io::Error::other(error.clone())),
            (value, _) => Ok(value.filter(|value| !value.is_empty()).cloned()),
        }
    }
}

fn read(volume: &Path, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let found = File::from(resolve::open_in_root(volume, path)?);
    if !found.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // The pod may own the file, and could take a lease on it that blocks an ordinary `open`.
    let descriptor = format!("/proc/self/fd/{}", found.as_raw_fd());
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(descriptor)?;
    let mut text = Vec::new();
    if file.take(limit as u64 + 1).read_to_end(&mut text)? > limit {
        return Err(io::Error::other(format!("the container's env files are larger than {MAX_BYTES} bytes")));
    }
    Ok(text)
}

/// An error quotes nothing from the file, which may hold secrets.
fn parse(text: &[u8], keys: &Keys, values: &mut BTreeMap<Vec<u8>, Vec<u8>>) -> Result<(), String> {
    let mut lines = text.split(|c| *c == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line)).zip(1..);
    while let Some((line, number)) = lines.next() {
        let invalid = |cause: &str| format!("line {number} {cause}");
        if is_blank_or_comment(line) {
            continue;
        }
        let assignment = split_once(line.trim_ascii_start(), b'=');
        let assignment = assignment.filter(|(name, _)| !matches!(name.last(), None | Some(b' ' | b'\t')));
        let (name, rest) = assignment.ok_or_else(|| invalid("is not NAME='value'"))?;
        let mut value = Vec::new();
        // As in a shell, a blank after the `=` assigns nothing.
        if !matches!(rest.first(), Some(b' ' | b'\t')) {
            let mut rest =
                rest.strip_prefix(b"'").ok_or_else(|| invalid("has a value that is not in single quotes"))?;
            let (end, after) = loop {
                if let Some(parts) = split_once(rest, b'\'') {
                    break parts;
                }
                value.extend(rest.iter().chain(b"\n"));
                rest = lines.next().ok_or_else(|| invalid("opens a quote that is never closed"))?.0;
            };
            value.extend(end);
            if !is_blank_or_comment(after) {
                return Err(invalid("has text after the closing quote"));
            }
        }
        if keys.contains(name) {
            values.entry(name.to_vec()).or_insert(value);
        }
    }
    Ok(())
}

fn is_blank_or_comment(text: &[u8]) -> bool {
    matches!(text.trim_ascii_start().first(), None | Some(b'#'))
}

fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = text.iter().position(|c| *c == separator)?;
    Some((&text[..index], &text[index + 1..]))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    fn files() -> EnvFiles {
        let keys = Arc::new(["A", "B", "C", "D"].map(Vec::from).into());
        EnvFiles { keys, ..EnvFiles::new(&Container::default()) }
    }

    /// The value, `missing`, or the error.
    async fn lookup(files: &mut EnvFiles, volume: &Path, path: &str, key: &str) -> String {
        match files.get(volume, path, key).await {
            Ok(value) => value.map_or("missing".to_owned(), |value| String::from_utf8(value).unwrap()),
            Err(error) => error.to_string(),
        }
    }

    #[tokio::test]
    async fn the_first_assignment_counts_and_its_value_is_literal() {
        let dir = tempfile::tempdir().unwrap();
        let text = b"# \xff\n\n  A='$x \\n' # why\r\nX='\xfe'\nB='one\nC='\nD= 'no'\nA='later'\nbroken";
        fs::write(dir.path().join("f"), text).unwrap();
        let mut files = files();
        for (key, expected) in
            [("A", "$x \\n"), ("B", "one\nC="), ("C", "line 9 is not NAME='value'"), ("D", "missing")]
        {
            assert_eq!(lookup(&mut files, dir.path(), "f", key).await, expected);
        }
        for invalid in ["A=1", "A ='1'", "A='1", "A='1'2", "='1'"] {
            assert!(parse(invalid.as_bytes(), &files.keys, &mut BTreeMap::new()).is_err(), "{invalid}");
        }
    }

    #[tokio::test]
    async fn a_file_is_read_once_and_a_containers_files_share_one_limit() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("f"), format!("A='1'\n#{}", "x".repeat(MAX_BYTES / 2))).unwrap();
        let mut files = files();
        for _ in 0..3 {
            assert_eq!(lookup(&mut files, dir.path(), "f", "A").await, "1");
        }
        assert!(lookup(&mut files, dir.path(), "./f", "A").await.contains("larger than"));
    }

    #[tokio::test]
    async fn a_link_is_resolved_inside_the_volume_and_shows_nothing_of_the_host() {
        let dir = tempfile::tempdir().unwrap();
        let volume = dir.path().join("volume");
        fs::create_dir(&volume).unwrap();
        for file in ["outside", "volume/inside"] {
            fs::write(dir.path().join(file), "A='1'").unwrap();
        }
        symlink(dir.path().join("outside"), volume.join("far")).unwrap();
        for (link, target) in
            [("relative", "inside"), ("absolute", "/inside"), ("up", "../outside"), ("lost", "../absent")]
        {
            symlink(target, volume.join(link)).unwrap();
        }
        nix::unistd::mkfifo(&volume.join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        for (paths, expected) in [
            (&["relative", "absolute", "/inside"][..], "1"),
            (&["absent", "up", "far", "lost"], "missing"),
            (&["pipe", "."], "it is not a regular file"),
        ] {
            for path in paths {
                assert_eq!(lookup(&mut files(), &volume, path, "A").await, expected, "{path}");
            }
        }
    }
}
