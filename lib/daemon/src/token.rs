//! A shared secret that clients send as a bearer token.

use std::io;
use std::path::Path;

use sha2::{Digest, Sha256};

/// Reads a token that another program has issued. An error never quotes the file.
pub fn read(path: &Path) -> io::Result<String> {
    let text = crate::secret_file::read(path)?;
    let token = text.trim_start();
    if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        let cause = "it is not one word of ASCII; the file must hold the token and nothing else";
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    Ok(token.to_owned())
}

/// It has no `Debug` or `PartialEq`, so that it is neither logged nor compared unsafely by accident.
#[derive(Clone)]
pub struct BearerToken(String);

impl BearerToken {
    pub const MIN_LENGTH: usize = 16;

    /// `None` unless `text`, once trimmed, is one word of at least [`Self::MIN_LENGTH`] printable ASCII characters.
    pub fn new(text: &str) -> Option<Self> {
        let text = text.trim();
        let is_valid = text.len() >= Self::MIN_LENGTH && text.bytes().all(|byte| byte.is_ascii_graphic());
        is_valid.then(|| Self(text.to_owned()))
    }

    /// Compares digests, so that the time taken does not show how much of a guess was right.
    pub fn matches(&self, given: &str) -> bool {
        Sha256::digest(given) == Sha256::digest(&self.0)
    }
}

impl AsRef<str> for BearerToken {
    fn as_ref(&self) -> &str {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_or_spaced_token_is_refused() {
        for text in ["short", "0123456789 abcdef", "0123456789abcdeé"] {
            assert!(BearerToken::new(text).is_none(), "{text}");
        }
    }

    #[test]
    fn a_file_holds_one_word() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let token_in = |text: &str| std::fs::write(&file, text).and_then(|()| read(file.path()));
        assert_eq!(token_in("\u{feff}\r\n a.b-c=\r\n").unwrap(), "a.b-c=");
        for text in ["Bearer hunter2", "hunter2\nhunter2", "hunter2é"] {
            let error = token_in(text).unwrap_err().to_string();
            assert!(error.contains("one word") && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn only_the_whole_trimmed_token_matches() {
        let token = BearerToken::new(" 0123456789abcdef\n").unwrap();
        assert!(token.matches("0123456789abcdef") && !token.matches("0123456789abcde") && !token.matches(""));
    }
}
