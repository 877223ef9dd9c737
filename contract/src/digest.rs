//! The SHA-256 of a program, by which the scheduler and executors identify it.

use std::io::{self, Read};

use sha2::{Digest, Sha256};

/// This path opens the running program even after its file is replaced or removed.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

/// In lower-case hex. It blocks.
pub fn sha256(mut source: impl Read) -> io::Result<String> {
    let (mut digest, mut chunk) = (Sha256::new(), vec![0; 256 << 10]);
    while let length @ 1.. = source.read(&mut chunk)? {
        digest.update(&chunk[..length]);
    }
    Ok(hex::encode(digest.finalize()))
}
