//! A password or token in a file of its own.

use std::path::Path;
use std::{fs, io};

/// Reads the secret, without a byte-order mark or trailing white space. The file may be UTF-16, as Windows PowerShell writes.
pub fn read(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    let invalid = |cause| Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    match encoding_rs::UTF_8.decode(&bytes) {
        (_, _, true) => invalid("it is not UTF-8; save the file as UTF-8"),
        (text, ..) if text.trim_end().is_empty() => invalid("it is empty"),
        (text, ..) => Ok(text.trim_end().to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn secret_in(bytes: &[u8]) -> io::Result<String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).and_then(|()| read(file.path()))
    }

    #[test]
    fn a_secret_is_the_same_however_it_was_saved() {
        let utf16 = Vec::from_iter("\u{feff}sé cret\r\n".encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in ["sé cret".as_bytes(), "sé cret \n  \n".as_bytes(), "\u{feff}sé cret\r\n".as_bytes(), &utf16] {
            assert_eq!(secret_in(bytes).unwrap(), "sé cret");
        }
    }

    #[test]
    fn an_empty_or_undecodable_file_is_refused() {
        assert!(secret_in(b"s\xe9 cret").unwrap_err().to_string().contains("UTF-8"));
        assert_eq!(secret_in(b"\n").unwrap_err().to_string(), "it is empty");
    }
}
