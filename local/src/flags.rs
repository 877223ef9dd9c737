//! Flags in Mesos's forms: values that are JSON or name a file, and the list that `GET_FLAGS` returns.

use std::fmt::Display;
use std::path::Path;
use std::time::Duration;

use mesolet_proto::duration;
use mesolet_proto::v1::{DomainInfo, Flag};
use serde::de::DeserializeOwned;
use serde_json::error::Category;

use crate::Error;

/// Reads a flag that is JSON itself, or names a file of JSON as `file://PATH` or by an absolute path.
pub(crate) fn json_or_file<T: DeserializeOwned>(flag: &'static str, value: &str) -> Result<T, Error> {
    if value.starts_with('/') || value.starts_with("file://") {
        return json_file(flag, Path::new(value));
    }
    let way_out = "give JSON, or a file as file://PATH";
    serde_json::from_str(value).map_err(|cause| Error::flag(flag, format!("{cause}; {way_out}")))
}

pub(crate) fn json_file<T: DeserializeOwned>(flag: &'static str, path: &Path) -> Result<T, Error> {
    let (bytes, name) = (file(flag, path)?, path.display());
    if [&b"\xef\xbb\xbf"[..], b"\xff\xfe", b"\xfe\xff"].iter().any(|mark| bytes.starts_with(mark)) {
        let problem = format!("{name} starts with a byte-order mark, which Mesos refuses; save it as UTF-8 with none");
        return Err(Error::flag(flag, problem));
    }
    serde_json::from_slice(&bytes)
        .map_err(|cause| match cause.classify() {
            // serde's message would quote the value, which may be a secret.
            Category::Data => format!("{name}:{}: a field is missing or has the wrong type; see --help", cause.line()),
            _ => format!("{name} is not JSON in UTF-8: {cause}"),
        })
        .map_err(|problem| Error::flag(flag, problem))
}

/// The contents of the file that a flag names, with or without `file://`.
pub(crate) fn file(flag: &'static str, path: &Path) -> Result<Vec<u8>, Error> {
    let path = path.to_str().and_then(|text| text.strip_prefix("file://")).map_or(path, Path::new);
    std::fs::read(path).map_err(|cause| Error::flag(flag, format!("cannot read {}: {cause}", path.display())))
}

pub(crate) fn domain(value: Option<&str>) -> Result<Option<DomainInfo>, Error> {
    let domain: Option<DomainInfo> = value.map(|value| json_or_file("domain", value)).transpose()?;
    if domain.as_ref().is_some_and(|domain| domain.fault_domain.is_none()) {
        let example = r#"{"fault_domain":{"region":{"name":"east"},"zone":{"name":"east-1"}}}"#;
        return Err(Error::flag("domain", format!("it has no fault domain; write one as {example}")));
    }
    Ok(domain)
}

/// The flags that a master or an agent follows, under Mesos's names. As in Mesos, one with no value is left out.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReportedFlags(pub Vec<Flag>);

impl ReportedFlags {
    pub(crate) fn with(self, name: &str, value: impl Display) -> Self {
        self.with_optional(name, Some(value))
    }

    pub(crate) fn with_optional(mut self, name: &str, value: Option<impl Display>) -> Self {
        if let Some(value) = value {
            let index = self.0.partition_point(|flag| flag.name.as_str() < name);
            self.0.insert(index, Flag { name: name.to_owned(), value: Some(value.to_string()) });
        }
        self
    }

    pub(crate) fn with_duration(self, name: &str, value: Duration) -> Self {
        self.with(name, duration::format(value))
    }

    pub(crate) fn with_domain(self, domain: Option<&DomainInfo>) -> Self {
        self.with_optional("domain", domain.and_then(|domain| serde_json::to_string(domain).ok()))
    }
}
