//! `fileKeyRef`: a variable whose value a container has written to a file in an `emptyDir`, as `NAME='value'`.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

const MAX_FILE_BYTES: usize = 1 << 20;
const BLANKS: [char; 2] = [' ', '\t'];

/// `None` if the file or the key is missing, or, as upstream, if the value is empty.
pub(super) fn read(volume: &Path, path: &str, key: &str) -> io::Result<Option<String>> {
    let Some(file) = mesolet_daemon::ignore_not_found(open_within(volume, path))? else { return Ok(None) };
    let mut text = String::new();
    if file.take(MAX_FILE_BYTES as u64 + 1).read_to_string(&mut text)? > MAX_FILE_BYTES {
        return Err(io::Error::other(format!("it is larger than {MAX_FILE_BYTES} bytes")));
    }
    Ok(find(&text, key).map_err(io::Error::other)?.filter(|value| !value.is_empty()))
}

/// A container can put a link or a pipe in the file's place at any moment, so what is checked is the open descriptor.
fn open_within(volume: &Path, path: &str) -> io::Result<File> {
    let volume = volume.canonicalize()?;
    let found =
        File::options().read(true).custom_flags(libc::O_PATH).open(volume.join(path.trim_start_matches('/')))?;
    let (descriptor, metadata) = (format!("/proc/self/fd/{}", found.as_raw_fd()), found.metadata()?);
    let is_inside = fs::read_link(&descriptor)?.starts_with(&volume) && metadata.dev() == volume.metadata()?.dev();
    if !is_inside || !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file inside the volume"));
    }
    File::open(descriptor)
}

/// An error quotes nothing from the file, which may hold secrets.
fn find(text: &str, key: &str) -> Result<Option<String>, String> {
    let mut lines = text.lines().zip(1..);
    while let Some((line, number)) = lines.next() {
        let invalid = |cause: &str| format!("line {number} {cause}");
        let line = line.trim_start_matches(BLANKS);
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let assignment = line.split_once('=').filter(|(name, _)| !name.is_empty() && !name.ends_with(BLANKS));
        let (name, rest) = assignment.ok_or_else(|| invalid("is not NAME='value'"))?;
        let mut value = String::new();
        // As in a shell, a blank after the `=` assigns nothing.
        if !rest.starts_with(BLANKS) {
            let mut rest =
                rest.strip_prefix('\'').ok_or_else(|| invalid("has a value that is not in single quotes"))?;
            let (end, after) = loop {
                if let Some(parts) = rest.split_once('\'') {
                    break parts;
                }
                value.extend([rest, "\n"]);
                rest = lines.next().ok_or_else(|| invalid("opens a quote that is never closed"))?.0;
            };
            value.push_str(end);
            if after.trim_start_matches(BLANKS).chars().next().is_some_and(|next| next != '#') {
                return Err(invalid("has text after the closing quote"));
            }
        }
        if name == key {
            return Ok(Some(value));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_assignment_counts_and_its_value_is_literal() {
        let text = "# note\n\n  A='$x \\n' # why\nB='one\nC='\nD= 'no'\nA='later'\nbroken";
        let values = ["A", "B", "D"].map(|key| find(text, key).unwrap().unwrap());
        assert_eq!(values, ["$x \\n", "one\nC=", ""]);
        assert_eq!(find(text, "C").unwrap_err(), "line 8 is not NAME='value'");
        assert_eq!(find("A='1'", "B"), Ok(None));
        for invalid in ["A=1", "A ='1'", "A='1", "A='1'2", "='1'"] {
            assert!(find(invalid, "A").is_err(), "{invalid}");
        }
    }

    #[test]
    fn only_a_small_regular_file_inside_the_volume_is_read() {
        let dir = tempfile::tempdir().unwrap();
        let volume = dir.path().join("volume");
        fs::create_dir(&volume).unwrap();
        for file in ["outside", "volume/inside"] {
            fs::write(dir.path().join(file), "A='1'").unwrap();
        }
        fs::write(volume.join("large"), "\n".repeat(MAX_FILE_BYTES + 1)).unwrap();
        std::os::unix::fs::symlink("inside", volume.join("in")).unwrap();
        std::os::unix::fs::symlink("../outside", volume.join("out")).unwrap();
        nix::unistd::mkfifo(&volume.join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!(read(&volume, "in", "A").unwrap().as_deref(), Some("1"));
        assert_eq!(read(&volume, "absent", "A").unwrap(), None);
        for refused in ["out", "pipe", "large", "."] {
            assert!(read(&volume, refused, "A").is_err(), "{refused}");
        }
    }
}
