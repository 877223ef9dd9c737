//! The test image, as the host's Docker exports it.

use std::io::Read;
use std::sync::OnceLock;
use std::{env, fs};

use crate::http::{self, Reply};
use crate::runtime::DOCKER_SOCKET;
use crate::settings::build_directory;

/// A static busybox, with the users `root` and `nobody`.
pub const IMAGE: &str = "localhost/busybox:test";

/// The output of `docker save`. The first call must come from outside any machine, where the host's Docker answers.
pub(crate) fn archive() -> &'static [u8] {
    static ARCHIVE: OnceLock<Vec<u8>> = OnceLock::new();
    ARCHIVE.get_or_init(|| match env::var_os("MESOLET_TEST_IMAGE_ARCHIVE") {
        Some(file) => fs::read(file).expect("cannot read MESOLET_TEST_IMAGE_ARCHIVE"),
        None => cached_export(),
    })
}

/// Every test is a process of its own, so the export is kept in a file, under the image's ID.
fn cached_export() -> Vec<u8> {
    let ask_docker = |what| {
        let reply = http::get(DOCKER_SOCKET, &format!("/images/{IMAGE}/{what}")).and_then(Reply::ok);
        reply.unwrap_or_else(|error| panic!("cannot get {IMAGE} from Docker: {error}; run `make setup`"))
    };
    let id = ask_docker("json").json()["Id"].as_str().unwrap().replace(':', "-");
    let cache = build_directory().join(format!("test-image-{id}.tar"));
    fs::read(&cache).unwrap_or_else(|_| {
        let archive = ask_docker("get").body;
        // If this fails, the next test exports the image again.
        if let Ok(draft) = tempfile::NamedTempFile::new_in(build_directory())
            && fs::write(&draft, &archive).is_ok()
        {
            _ = draft.persist(cache);
        }
        archive
    })
}

/// The image's configuration and its only layer.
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
