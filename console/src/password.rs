//! The password of the console's port.

use std::io;
use std::path::{Path, PathBuf};

const MIN_LENGTH: usize = 12;

#[derive(Clone)]
pub struct Password(pub(crate) String);

#[derive(Debug, thiserror::Error)]
pub enum InvalidPassword {
    #[error("cannot use the password in {0}: {1}")]
    Unreadable(PathBuf, io::Error),
    #[error("cannot use the password in {0}: it must be one line of text")]
    NotOneLine(PathBuf),
    #[error("cannot use the password in {0}: it must have at least {MIN_LENGTH} characters")]
    TooShort(PathBuf),
}

impl Password {
    pub fn read(path: &Path) -> Result<Self, InvalidPassword> {
        match mesolet_daemon::secret_file::read(path) {
            Err(error) => Err(InvalidPassword::Unreadable(path.into(), error)),
            Ok(text) if text.contains(char::is_control) => Err(InvalidPassword::NotOneLine(path.into())),
            Ok(text) if text.chars().count() < MIN_LENGTH => Err(InvalidPassword::TooShort(path.into())),
            Ok(text) => Ok(Self(text)),
        }
    }
}
