//! The test image, as the host's Docker exports it.

use std::io::Read;
use std::sync::OnceLock;
use std::{env, fs};

use crate::daemon::DOCKER_SOCKET;
use crate::http;

/// A static busybox, with the users `root` and `nobody`.
pub const IMAGE: &str = "localhost/busybox:test";

/// The first call must come from outside any machine.
pub(crate) fn archive() -> &'static [u8] {
    static ARCHIVE: OnceLock<Vec<u8>> = OnceLock::new();
    ARCHIVE.get_or_init(|| {
        if let Some(file) = env::var_os("MESOLET_TEST_IMAGE_ARCHIVE") {
            return fs::read(file).expect("cannot read MESOLET_TEST_IMAGE_ARCHIVE");
        }
        let reply = http::get(DOCKER_SOCKET, &format!("/images/{IMAGE}/get")).and_then(http::Reply::ok);
        reply.unwrap_or_else(|error| panic!("cannot get {IMAGE} from Docker: {error}; run `make setup`")).body
    })
}

/// Its configuration and its only layer.
pub(crate) fn parts() -> (serde_json::Value, Vec<u8>) {
    let json = |path| serde_json::from_slice::<serde_json::Value>(&member(path)).unwrap();
    let manifest = json("manifest.json");
    (json(manifest[0]["Config"].as_str().unwrap()), member(manifest[0]["Layers"][0].as_str().unwrap()))
}

fn member(path: &str) -> Vec<u8> {
    let mut archive = tar::Archive::new(archive());
    let mut entries = archive.entries().unwrap().map(Result::unwrap);
    let mut contents = Vec::new();
    entries.find(|entry| entry.path_bytes() == path.as_bytes()).unwrap().read_to_end(&mut contents).unwrap();
    contents
}
