//! Reads and writes objects by their API paths, through one `kubectl proxy`. Errors are returned, so that a test can
//! go on while the API server is down.

use std::io;

use serde_json::{Value, json};

use crate::http;
use crate::kubectl::Kubectl;
use crate::process::Process;
use crate::wait::wait_for;

/// An administrator's client. A path with no leading slash, such as `pods/web`, is in the namespace `default`.
pub struct Api {
    address: String,
    _proxy: Process,
}

impl Kubectl<'_> {
    pub fn api(&self) -> Api {
        let proxy = self.machine.spawn(self.command(&["proxy", "--port=0"]));
        let address = wait_for("kubectl proxy", || Some(proxy.stdout().strip_suffix('\n')?.rsplit(' ').next()?.into()));
        Api { address, _proxy: proxy }
    }
}

impl Api {
    /// `null` if there is no such object.
    pub fn get(&self, path: &str) -> io::Result<Value> {
        self.call("GET", path, &Value::Null, Some(404))
    }

    pub fn list(&self, path: &str) -> io::Result<Vec<Value>> {
        Ok(self.get(path)?["items"].as_array().cloned().unwrap_or_default())
    }

    /// Succeeds if the object exists already, so that a call whose answer was lost can be repeated.
    pub fn create(&self, path: &str, object: &Value) -> io::Result<Value> {
        self.call("POST", path, object, Some(409))
    }

    pub fn merge(&self, path: &str, patch: &Value) -> io::Result<Value> {
        self.call("PATCH", path, patch, None)
    }

    /// Uses the object's own grace period unless another is given. Succeeds if the object is gone already.
    pub fn delete(&self, path: &str, grace_seconds: Option<u32>) -> io::Result<Value> {
        self.call("DELETE", path, &json!({"gracePeriodSeconds": grace_seconds}), Some(404))
    }

    fn call(&self, method: &str, path: &str, body: &Value, tolerated: Option<u16>) -> io::Result<Value> {
        let path = if path.starts_with('/') { path.to_owned() } else { format!("/api/v1/namespaces/default/{path}") };
        let kind = if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = http::request(&self.address, method, &path, &[("Content-Type", kind)], body.as_bytes())?;
        if Some(reply.status) == tolerated { Ok(Value::Null) } else { Ok(serde_json::from_slice(&reply.ok()?.body)?) }
    }
}
