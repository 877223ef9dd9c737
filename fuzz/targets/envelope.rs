//! A task's data, and the framework messages that share its format.

#![no_main]

use mesolet_contract::identity::{CertificateRequests, CertificateResponse};
use mesolet_contract::{Envelope, Error, ExecutorResponse, Request, SecretPolicy};
use mesolet_fuzz::with_heap_limit;

/// Stands for a secret in the seeds.
const SECRET: &str = "hunter2";

/// The first decoding may drop unknown fields and round times. After that nothing may change.
fn check<T>(bytes: &[u8], decode: fn(&[u8]) -> Result<T, Error>, encode: fn(&T) -> Vec<u8>) -> Option<T> {
    // The three bytes `{},` can be a whole Volume, in a list that is growing.
    match with_heap_limit((64 << 10) + 4096 * bytes.len(), || decode(bytes)) {
        Ok(value) => {
            let written = encode(&value);
            assert_eq!(str::from_utf8(&encode(&decode(&written).unwrap())), str::from_utf8(&written));
            Some(value)
        }
        Err(error) => {
            let message = error.to_string();
            assert!(message.len() < 256 && !message.contains(SECRET), "{message}");
            None
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(envelope) = check(bytes, Envelope::decode, |it| it.encode(SecretPolicy::Send).unwrap()) {
        assert_eq!(
            envelope.encode(SecretPolicy::Refuse).is_ok(),
            envelope.bundle.referenced_objects().secrets.is_empty()
        );
    }
    check(bytes, Request::decode, |it| it.encode(SecretPolicy::Send).unwrap());
    check(bytes, ExecutorResponse::decode, ExecutorResponse::encode);
    check(bytes, CertificateRequests::decode, CertificateRequests::encode);
    check(bytes, CertificateResponse::decode, CertificateResponse::encode);
});
