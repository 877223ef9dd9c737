//! Reads manifests from files, directories and standard input.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::{Errors, File, MAX_BYTES};

/// The `.yaml`, `.yml` and `.json` files in a directory, sorted by name. Subdirectories, hidden files and editors'
/// backup files are skipped.
pub fn list_directory(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in directory.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let is_manifest = [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending));
        // Reading a pipe would never end. A broken link is listed, so that it is reported.
        let is_file = entry.path().metadata().map_or(true, |metadata| metadata.is_file());
        if is_manifest && is_file && !name.starts_with(['.', '#', '~']) {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// Stops one byte past the limit, which is enough for [`File::parse`] to refuse it.
pub fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    bounded(std::fs::File::open(path)?)
}

fn bounded(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn files(path: &Path) -> Vec<Result<File, Errors>> {
    let parse = |name: &str, bytes: io::Result<Vec<u8>>| {
        File::parse(name, &bytes.map_err(|error| Errors::of_file(name, None, format!("cannot be read: {error}")))?)
    };
    let file = |path: &Path| parse(&path.to_string_lossy(), read_bounded(path));
    if path == Path::new("-") {
        return vec![parse("<stdin>", bounded(io::stdin()))];
    } else if !path.is_dir() {
        return vec![file(path)];
    }
    let name = path.to_string_lossy();
    match list_directory(path) {
        Ok(paths) if paths.is_empty() => vec![Err(Errors::of_file(&name, None, "has no .yaml, .yml or .json file"))],
        Ok(paths) => paths.iter().map(|path| file(path)).collect(),
        Err(error) => vec![parse(&name, Err(error))],
    }
}
