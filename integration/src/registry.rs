//! An image registry on a machine, and variants of the test image to push to it.

use std::net::TcpListener;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::http::{self, Reply};
use crate::image;
use crate::machine::Machine;
use crate::process::Process;

/// [`Registry::PASSWORD`] under bcrypt, at its lowest cost.
const PASSWORD_HASH: &str = "$2b$04$fsPVxsO1JF57Uzx2klrWDOhf/rrP5WiZU3RtUKyfHgGZ52Tj5o1tW";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

/// A real `docker-registry` on loopback, which serves nothing without the password.
pub struct Registry {
    address: String,
    process: Process,
}

impl Machine {
    pub fn start_registry(&self) -> Registry {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let folder = self.dir().join(format!("registry-{port}"));
        let users = self.write(folder.join("users"), format!("{}:{PASSWORD_HASH}\n", Registry::USER));
        let settings = json!({
            "version": "0.1",
            "log": {"level": "error"},
            "storage": {"filesystem": {"rootdirectory": folder.join("data")}},
            "http": {"addr": format!("127.0.0.1:{port}"), "relativeurls": true, "secret": "test"},
            "auth": {"htpasswd": {"realm": "test", "path": users}},
        });
        let settings = self.write(folder.join("settings.yaml"), settings.to_string());
        let process = self.spawn(self.command("docker-registry").arg("serve").arg(settings));
        let address = format!("localhost:{port}");
        process.wait_until("an answer", || http::get(&address, "/v2/").is_ok());
        Registry { address, process }
    }
}

impl Registry {
    pub const USER: &str = "tester";
    pub const PASSWORD: &str = "s3cret";

    /// `localhost:PORT`
    pub fn address(&self) -> &str {
        &self.address
    }

    /// For stalling or killing the registry. Its stdout has a line for each request.
    pub fn process(&self) -> &Process {
        &self.process
    }

    /// The credentials, as a Docker `config.json` or the `.dockerconfigjson` of a Secret.
    pub fn docker_config(&self) -> String {
        json!({"auths": {&self.address: {"auth": credentials()}}}).to_string()
    }

    /// Publishes `repository:tag` and returns its full reference. The image is the test image with one more layer,
    /// in which the file `/image` holds `name`.
    pub fn push(&self, name: &str) -> String {
        self.push_with(name, name.as_bytes())
    }

    /// As [`Self::push`], with other contents for `/image`: to move a tag, or to make a large image.
    pub fn push_with(&self, name: &str, contents: &[u8]) -> String {
        self.push_configured(name, contents, |_| {})
    }

    /// As [`Self::push_with`], after `change` has edited the image's configuration.
    pub fn push_configured(&self, name: &str, contents: &[u8], change: impl FnOnce(&mut Value)) -> String {
        let (repository, tag) = name.split_once(':').unwrap_or((name, "latest"));
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        let mut own = tar::Builder::new(Vec::new());
        own.append_data(&mut header, "image", contents).unwrap();
        let (mut config, base) = image::parts();
        let layers = [base, own.into_inner().unwrap()].map(|layer| self.upload(repository, LAYER, &layer));
        config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(layers[1]["digest"].clone());
        config.as_object_mut().unwrap().remove("history");
        change(&mut config["config"]);
        let config = self.upload(repository, "application/vnd.oci.image.config.v1+json", config.to_string().as_bytes());
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers});
        self.send("PUT", &format!("/v2/{repository}/manifests/{tag}"), MANIFEST, manifest.to_string().as_bytes());
        format!("{}/{repository}:{tag}", self.address)
    }

    fn upload(&self, repository: &str, media_type: &str, blob: &[u8]) -> Value {
        let digest = format!("sha256:{}", hex::encode(Sha256::digest(blob)));
        let begun = self.send("POST", &format!("/v2/{repository}/blobs/uploads/"), "application/octet-stream", b"");
        self.send(
            "PUT",
            &format!("{}&digest={digest}", begun.header("Location").unwrap()),
            "application/octet-stream",
            blob,
        );
        json!({"mediaType": media_type, "digest": digest, "size": blob.len()})
    }

    fn send(&self, method: &str, path: &str, content_type: &str, body: &[u8]) -> Reply {
        let authorization = format!("Basic {}", credentials());
        let headers = [("Authorization", authorization.as_str()), ("Content-Type", content_type)];
        http::request(&self.address, method, path, &headers, body).and_then(Reply::ok).unwrap()
    }
}

fn credentials() -> String {
    STANDARD.encode(format!("{}:{}", Registry::USER, Registry::PASSWORD))
}
