//! Why a control plane's files cannot be prepared.

use std::io;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    /// The inner error names the file.
    #[error("{0}")]
    Write(io::Error),
    #[error("{} is damaged ({cause}); restore it, or remove its directory to start afresh", path.display())]
    Damaged { path: PathBuf, cause: rcgen::Error },
    #[error("the built-in RBAC manifest is invalid: {0}")]
    Rbac(Box<serde_saphyr::Error>),
}
