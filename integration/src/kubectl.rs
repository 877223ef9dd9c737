//! The real `kubectl`, aimed at one API server.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::machine::Machine;
use crate::objects;
use crate::process::{Output, Process};
use crate::wait::wait_for;

/// An administrator's `kubectl`. [`Self::get`] and the waits ask the API server directly, which is much cheaper.
pub struct Kubectl<'m> {
    pub(crate) machine: &'m Machine,
    pub(crate) kubeconfig: PathBuf,
}

impl Kubectl<'_> {
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// For [`Machine::spawn`], or to give it input.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.machine.command("kubectl");
        command.env("KUBECONFIG", &self.kubeconfig).args(args);
        command
    }

    /// Runs `kubectl`, which may fail.
    #[track_caller]
    pub fn try_kubectl(&self, args: &[&str]) -> Output {
        // Not `Machine::output`, which would keep a log file for every poll.
        let folder = tempfile::tempdir_in(self.machine.dir()).unwrap();
        Process::start(&mut self.command(args), &folder.path().join("kubectl")).wait()
    }

    /// Runs `kubectl`, which must succeed, and returns its standard output.
    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> String {
        self.try_kubectl(args).success().stdout
    }

    /// YAML or JSON, as text or as a [`Value`].
    #[track_caller]
    pub fn apply(&self, manifest: impl ToString) {
        let file = self.machine.write(format!("manifests/{}.yaml", self.machine.next_number()), manifest.to_string());
        self.kubectl(&["apply", "--validate=false", "-f", file.to_str().unwrap()]);
    }

    /// `what` is the words after `kubectl get`, such as `pod/web` or `-n kube-system leases`. `null` if not found.
    #[track_caller]
    pub fn get(&self, what: &str) -> Value {
        objects::get(&self.kubeconfig, what)
    }

    /// The items of a list, such as `pods -l app=web`.
    #[track_caller]
    pub fn list(&self, what: &str) -> Vec<Value> {
        let list = self.get(what);
        assert!(list.is_object(), "the API server has no list {what}");
        list["items"].as_array().cloned().unwrap_or_default()
    }

    /// Waits until the field at a JSON pointer has this value, and returns the whole object.
    #[track_caller]
    pub fn wait_for_field(&self, what: &str, pointer: &str, value: impl Into<Value>) -> Value {
        let value = value.into();
        wait_for(&format!("{pointer} of {what} to be {value}"), || {
            let object = self.get(what);
            if object.pointer(pointer).unwrap_or(&Value::Null) == &value { Ok(object) } else { Err(object.to_string()) }
        })
    }

    /// Waits until a condition, such as `Ready`, is true, and returns the whole object.
    #[track_caller]
    pub fn wait_for_condition(&self, what: &str, condition: &str) -> Value {
        wait_for(&format!("{what} to be {condition}"), || {
            let object = self.get(what);
            let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
            let holds = conditions.any(|it| it["type"] == condition && it["status"] == "True");
            if holds { Ok(object) } else { Err(object["status"].to_string()) }
        })
    }

    #[track_caller]
    pub fn wait_until_gone(&self, what: &str) {
        self.wait_for_field(what, "", Value::Null);
    }
}
