//! The built-in sandbox image: one layer that holds the program in `pause/main.rs`.

use std::sync::LazyLock;

use mesolet_pod::ARCHITECTURE;
use serde_json::json;
use sha2::{Digest, Sha256};

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));

pub(crate) static PAUSE: LazyLock<PauseImage> = LazyLock::new(PauseImage::new);

pub(crate) struct Blob {
    pub media_type: &'static str,
    pub digest: String,
    pub bytes: Vec<u8>,
}

impl Blob {
    fn new(media_type: &'static str, bytes: impl Into<Vec<u8>>) -> Self {
        let bytes = bytes.into();
        Self { media_type, digest: format!("sha256:{}", hex::encode(Sha256::digest(&bytes))), bytes }
    }

    fn descriptor(&self) -> serde_json::Value {
        json!({"mediaType": self.media_type, "digest": self.digest, "size": self.bytes.len()})
    }
}

pub(crate) struct PauseImage {
    /// The tag comes from the content, so that two versions of mesolet can share a runtime.
    pub name: String,
    pub layer: Blob,
    pub config: Blob,
    pub manifest: Blob,
}

impl PauseImage {
    fn new() -> Self {
        let layer = Blob::new("application/vnd.oci.image.layer.v1.tar", tar_archive(&[("pause", PROGRAM)]));
        let config = json!({
            "architecture": ARCHITECTURE,
            "os": "linux",
            "created": "1970-01-01T00:00:00Z",
            "config": {"Entrypoint": ["/pause"], "User": "65535:65535", "WorkingDir": "/"},
            "rootfs": {"type": "layers", "diff_ids": [layer.digest]},
        });
        let config = Blob::new("application/vnd.oci.image.config.v1+json", config.to_string());
        let media_type = "application/vnd.oci.image.manifest.v1+json";
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": media_type,
            "config": config.descriptor(),
            "layers": [layer.descriptor()],
        });
        let name = format!("localhost/mesolet-pause:{}", &config.digest["sha256:".len()..][..12]);
        Self { name, layer, config, manifest: Blob::new(media_type, manifest.to_string()) }
    }

    /// In the format of `docker save`.
    pub(crate) fn docker_archive(&self) -> Vec<u8> {
        let index = json!([{"Config": "config.json", "RepoTags": [self.name], "Layers": ["layer.tar"]}]).to_string();
        let (config, layer) = (&self.config.bytes, &self.layer.bytes);
        tar_archive(&[("manifest.json", index.as_bytes()), ("config.json", config), ("layer.tar", layer)])
    }
}

fn tar_archive(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(bytes.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        builder.append_data(&mut header, name, *bytes).expect("the name is valid, and writing to memory cannot fail");
    }
    builder.into_inner().expect("writing to memory cannot fail")
}
