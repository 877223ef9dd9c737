//! `/logs`: the files below the machine's `/var/log`.

use std::fmt::Write;
use std::io;
use std::path::{Path as FilePath, PathBuf};

use axum::body::Body;
use axum::extract::Path;
use axum::http::{Uri, header};
use axum::response::{Html, IntoResponse, Redirect};
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::handler::{RequestError, RequestResult};

const NODE_LOG_DIR: &str = "/var/log";

pub(super) async fn node_log(path: Option<Path<String>>, uri: Uri) -> RequestResult {
    let relative = path.map(|Path(path)| path).unwrap_or_default();
    let not_found = |_| RequestError::not_found(format!("there is no {relative:?} below {NODE_LOG_DIR}\n"));
    let path = resolve(FilePath::new(NODE_LOG_DIR), &relative).map_err(not_found)?;
    if path.is_dir() {
        return Ok(match uri.path().rsplit('/').next() {
            Some("") | None => Html(listing(&path).map_err(not_found)?).into_response(),
            Some(last) => Redirect::permanent(&format!("./{last}/")).into_response(),
        });
    }
    let file = tokio::fs::File::open(&path).await.map_err(not_found)?;
    let length = file.metadata().await.map_err(not_found)?.len();
    let headers = [(header::CONTENT_TYPE, "text/plain"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, Body::from_stream(ReaderStream::new(file.take(length)))).into_response())
}

/// Accepts only files and directories inside `root`, because a pod that mounts it can leave links and pipes there.
fn resolve(root: &FilePath, relative: &str) -> io::Result<PathBuf> {
    let (root, path) = (root.canonicalize()?, root.join(relative).canonicalize()?);
    let is_served = path.starts_with(root) && (path.is_file() || path.is_dir());
    if is_served { Ok(path) } else { Err(io::ErrorKind::NotFound.into()) }
}

fn listing(dir: &FilePath) -> io::Result<String> {
    let mut entries: Vec<_> = std::fs::read_dir(dir)?.flatten().collect();
    entries.sort_by_key(std::fs::DirEntry::file_name);
    let mut page = "<!doctype html>\n<pre>\n".to_owned();
    for entry in entries {
        let (name, slash) = (entry.file_name(), if entry.path().is_dir() { "/" } else { "" });
        let link =
            url::form_urlencoded::byte_serialize(name.as_encoded_bytes()).collect::<String>().replace('+', "%20");
        let text = name.to_string_lossy().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        _ = writeln!(page, "<a href=\"{link}{slash}\">{text}{slash}</a>");
    }
    Ok(page + "</pre>\n")
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_files_and_directories_inside_the_root_resolve() {
        let dir = tempfile::tempdir().unwrap();
        let (root, secret) = (dir.path().join("log"), dir.path().join("secret"));
        fs::create_dir(&root).unwrap();
        fs::write(&secret, "").unwrap();
        fs::write(root.join("<b> \"x"), "").unwrap();
        symlink(&secret, root.join("out")).unwrap();
        symlink("<b> \"x", root.join("in")).unwrap();
        nix::unistd::mkfifo(&root.join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        let paths = ["", "in", "out", "pipe", "../secret", secret.to_str().unwrap()];
        assert_eq!(paths.map(|path| resolve(&root, path).is_ok()), [true, true, false, false, false, false]);
    }

    #[test]
    fn a_listing_escapes_file_names() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("<b> \"x"), "").unwrap();
        assert!(listing(dir.path()).unwrap().contains("<a href=\"%3Cb%3E%20%22x\">&lt;b&gt; \"x</a>"));
    }
}
