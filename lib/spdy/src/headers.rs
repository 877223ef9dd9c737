//! The headers that identify a stream. All header blocks in one direction form one zlib stream, with a preset dictionary.

use std::collections::BTreeMap;
use std::io;

use bytes::{Buf, BufMut};
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};

/// Names are in lower case.
pub type Headers = BTreeMap<String, String>;

/// The largest size of a decompressed block. Kubernetes sends under a hundred bytes.
const MAX_BLOCK: usize = 16 * 1024;

// The protocol fixes the dictionary: these words, each after its length, and then this text.
const WORDS: &str = "\
    options|head|post|put|delete|trace|accept|accept-charset|accept-encoding|accept-language|accept-rang\
    es|age|allow|authorization|cache-control|connection|content-base|content-encoding|content-language|c\
    ontent-length|content-location|content-md5|content-range|content-type|date|etag|expect|expires|from|\
    host|if-match|if-modified-since|if-none-match|if-range|if-unmodified-since|last-modified|location|ma\
    x-forwards|pragma|proxy-authenticate|proxy-authorization|range|referer|retry-after|server|te|trailer\
    |transfer-encoding|upgrade|user-agent|vary|via|warning|www-authenticate|method|get|status|200 OK|ver\
    sion|HTTP/1.1|url|public|set-cookie|keep-alive|origin";
const TEXT: &str = "\
    100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505203 Non-Au\
    thoritative Information204 No Content301 Moved Permanently400 Bad Request401 Unauthorized403 Forbidd\
    en404 Not Found500 Internal Server Error501 Not Implemented503 Service UnavailableJan Feb Mar Apr Ma\
    y Jun Jul Aug Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,imag\
    e/png,image/jpg,image/gif,application/xml,application/xhtml+xml,text/plain,text/javascript,publicpri\
    vatemax-age=gzip,deflate,sdchcharset=utf-8charset=iso-8859-1,utf-,*,enq=0.";

pub(crate) fn protocol_error(message: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.into())
}

fn dictionary() -> Vec<u8> {
    let mut dictionary = Vec::new();
    WORDS.split('|').for_each(|word| put_text(&mut dictionary, word));
    dictionary.extend(TEXT.as_bytes());
    dictionary
}

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.put_u32(text.len() as u32);
    out.extend(text.as_bytes());
}

fn take_text(block: &mut &[u8]) -> Option<String> {
    let length = block.try_get_u32().ok()? as usize;
    Some(String::from_utf8_lossy(block.split_off(..length)?).into_owned())
}

pub(crate) fn compressor() -> io::Result<Compress> {
    let mut zlib = Compress::new(Compression::fast(), true);
    zlib.set_dictionary(&dictionary())?;
    Ok(zlib)
}

pub(crate) fn compress(zlib: &mut Compress, headers: &Headers) -> io::Result<Vec<u8>> {
    let mut block = (headers.len() as u32).to_be_bytes().to_vec();
    headers.iter().flat_map(|(name, value)| [name, value]).for_each(|text| put_text(&mut block, text));
    // Larger than the worst case, so that one call is enough.
    let mut compressed = Vec::with_capacity(2 * block.len() + 64);
    zlib.compress_vec(&block, &mut compressed, FlushCompress::Sync)?;
    Ok(compressed)
}

pub(crate) fn decompress(zlib: &mut Decompress, compressed: &[u8]) -> io::Result<Headers> {
    let mut block = Vec::with_capacity(MAX_BLOCK);
    let start = zlib.total_in();
    if let Err(error) = zlib.decompress_vec(compressed, &mut block, FlushDecompress::Sync) {
        error.needs_dictionary().ok_or(error)?;
        zlib.set_dictionary(&dictionary())?;
        let rest = compressed.get((zlib.total_in() - start) as usize..).unwrap_or_default();
        zlib.decompress_vec(rest, &mut block, FlushDecompress::Sync)?;
    }
    if block.len() >= MAX_BLOCK {
        return Err(protocol_error(format!("a stream's headers exceed {MAX_BLOCK} bytes")));
    }
    parse(&block).ok_or_else(|| protocol_error("a stream's headers are truncated"))
}

fn parse(mut block: &[u8]) -> Option<Headers> {
    let count = block.try_get_u32().ok()?;
    (0..count).map(|_| Some((take_text(&mut block)?.to_ascii_lowercase(), take_text(&mut block)?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(value: &str) -> Headers {
        Headers::from([("streamtype".into(), value.into())])
    }

    #[test]
    fn the_dictionary_has_the_checksum_that_peers_expect() {
        let first = compress(&mut compressor().unwrap(), &Headers::new()).unwrap();
        assert_eq!(first[2..6], 0xe3c6_a7c2_u32.to_be_bytes());
    }

    #[test]
    fn blocks_share_one_compression_state() {
        let (mut compressor, mut decompressor) = (compressor().unwrap(), Decompress::new(true));
        for headers in [header("stdin"), Headers::new(), header("stdin")] {
            let block = compress(&mut compressor, &headers).unwrap();
            assert_eq!(decompress(&mut decompressor, &block).unwrap(), headers);
        }
    }

    #[test]
    fn a_block_that_inflates_past_the_limit_is_refused() {
        let (mut compressor, mut decompressor) = (compressor().unwrap(), Decompress::new(true));
        let block = compress(&mut compressor, &header(&"x".repeat(1 << 20))).unwrap();
        let error = decompress(&mut decompressor, &block).unwrap_err();
        assert!(error.to_string().contains("exceed"), "{error}");
    }
}
