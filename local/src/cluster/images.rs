//! `mesolet local load`. The images' archives stay in the cluster's directory, for agents that start later.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::host::ClusterHost;
use super::spec::AgentRuntime;
use super::{LocalCluster, programs};
use crate::Error;

#[derive(Clone, Copy)]
pub enum ImageSource<'a> {
    /// An image in this machine's Docker.
    Named(&'a str),
    /// A file that `docker save` wrote.
    Archive(&'a Path),
}

impl LocalCluster {
    /// Returns the names of the agents that have the image now. The others get it when they start.
    pub fn load(&self, image: ImageSource) -> Result<Vec<String>, Error> {
        let (_lock, spec) = self.lock_existing()?;
        let (None, Some(runtime)) = (&spec.master, spec.runtime) else { return Err(Error::NoLocalAgents) };
        let dir = self.dir.join("images");
        fs::create_dir_all(&dir).map_err(Error::at(&dir))?;
        let draft = dir.join("draft");
        let saved = match image {
            ImageSource::Named(name) => {
                let mut save = programs::command("docker");
                programs::run(save.args(["image", "save", "--output"]).arg(&draft).args(["--", name])).map(drop)
            }
            ImageSource::Archive(file) => fs::copy(file, &draft).map(drop).map_err(Error::at(file)),
        };
        let agents = Vec::from_iter(self.hosts(&spec).into_iter().skip(1).filter(ClusterHost::is_up));
        // Keep the archive only after it has loaded: a broken one would make every later `up` fail.
        let kept = saved.and_then(|()| tags(&draft, image)).and_then(|tags| {
            agents.iter().try_for_each(|agent| import(agent, runtime, &draft))?;
            let archive = dir.join(hex::encode(&Sha256::digest(tags.join(" "))[..8])).with_extension("tar");
            fs::rename(&draft, &archive).map_err(Error::at(&archive))
        });
        _ = fs::remove_file(&draft);
        kept.map(|()| agents.into_iter().map(|agent| agent.name).collect())
    }

    /// The oldest comes first, so that the newest wins where two have the same tag.
    pub(super) fn archives(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.dir.join("images")).into_iter().flatten().flatten().map(|entry| entry.path());
        let mut archives = Vec::from_iter(files.filter(|file| file.extension().is_some_and(|it| it == "tar")));
        archives.sort_by_cached_key(|file| file.metadata().and_then(|it| it.modified()).ok());
        archives
    }
}

fn tags(archive: &Path, image: ImageSource) -> Result<Vec<String>, Error> {
    let is_manifest = |entry: &tar::Entry<File>| *entry.path_bytes() == *b"manifest.json";
    let read = || {
        let mut archive = tar::Archive::new(File::open(archive).ok()?);
        let manifest = archive.entries_with_seek().ok()?.map_while(Result::ok).find(is_manifest);
        let images: Vec<serde_json::Value> = serde_json::from_reader(manifest?).ok()?;
        let tags = images.iter().filter_map(|image| image["RepoTags"].as_array()).flatten();
        Some(Vec::from_iter(tags.filter_map(|tag| Some(tag.as_str()?.to_owned()))))
    };
    let problem = match read() {
        None => "it is no uncompressed archive from `docker save`",
        Some(tags) if tags.is_empty() => "no pod could name it; give it as NAME:TAG",
        Some(tags) => return Ok(tags),
    };
    Err(match image {
        ImageSource::Named(name) => Error::Image { image: name.to_owned(), problem },
        ImageSource::Archive(file) => Error::Image { image: file.display().to_string(), problem },
    })
}

pub(super) fn import(agent: &ClusterHost, runtime: AgentRuntime, archive: &Path) -> Result<(), Error> {
    let args: &[_] = match runtime {
        AgentRuntime::Docker => &["image", "load", "--quiet"],
        AgentRuntime::Cri => &["--namespace=k8s.io", "images", "import", "-"],
    };
    let input = File::open(archive).map_err(Error::at(archive))?;
    programs::run(agent.command(runtime.names().client)?.args(args).stdin(input)).map(drop)
}
