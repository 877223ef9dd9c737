//! Decodes a manifest's bytes as UTF-8 or UTF-16.

use super::MAX_BYTES;
use super::tree::{SyntaxError, SyntaxErrorKind};

/// Takes UTF-8, and UTF-16 as Windows PowerShell writes it.
pub(super) fn decode(bytes: &[u8]) -> Result<String, SyntaxError> {
    if bytes.len() > MAX_BYTES {
        return Err(SyntaxError { line: None, kind: SyntaxErrorKind::FileTooLarge });
    }
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => match str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(error) => return Err(SyntaxErrorKind::InvalidUtf8.at(line_at(bytes, error.valid_up_to()))),
        },
    };
    if let Some(position) = text.find('\0') {
        return Err(SyntaxErrorKind::ZeroByte.at(line_at(text.as_bytes(), position)));
    }
    // Files that were joined with `cat` each bring a byte-order mark.
    Ok(text.trim_start_matches('\u{feff}').replace("\n\u{feff}", "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, SyntaxError> {
    let (pairs, rest) = bytes.as_chunks();
    let units: Vec<_> = pairs.iter().copied().map(unit).collect();
    let text = String::from_utf16(&units).ok().filter(|_| rest.is_empty());
    text.ok_or(SyntaxError { line: None, kind: SyntaxErrorKind::InvalidUtf16 })
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    bytes[..offset].iter().filter(|byte| **byte == b'\n').count() + 1
}
