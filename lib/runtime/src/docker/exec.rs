//! Runs a command in a container and collects its output.

use std::fs;
use std::time::Duration;

use bollard::exec::StartExecResults;
use bollard::models::ExecConfig;
use futures::TryStreamExt;
use mesolet_daemon::Backoff;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Docker;
use super::client::{call, from_api};
use crate::{ContainerId, EXEC_OUTPUT_LIMIT, Error, ExecOutput, Result};

const EXIT_POLL: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(250));
/// A hook has no timeout, so output beyond this is read slowly. Otherwise reading it could occupy a core for ever.
const UNTHROTTLED_BYTES: usize = 32 << 20;
const THROTTLE_PAUSE: Duration = Duration::from_millis(10);
/// The cost of reading a frame, counted in bytes, on top of its payload.
const FRAME_COST: usize = 64;

impl Docker {
    pub(super) async fn exec_sync(&self, id: &ContainerId, command: &[String], limit: Duration) -> Result<ExecOutput> {
        let exec = call("run a command", self.api.create_exec(&id.0, exec_config(command))).await?.id;
        if let Ok(outcome) = tokio::time::timeout(limit, self.collect(&exec)).await {
            return outcome;
        }
        // If Docker itself hangs, this fails with `Unavailable`, so the command is not reported as timed out.
        let details = call("run a command", self.api.inspect_exec(&exec)).await?;
        if let (Some(true), Some(pid)) = (details.running, details.pid) {
            kill_if_in_container(id, pid);
        }
        Err(Error::exec_timeout(command, limit))
    }

    async fn collect(&self, exec: &str) -> Result<ExecOutput> {
        let (mut output, mut read) = (Vec::new(), 0);
        let started = self.api.start_exec(exec, None).await.map_err(from_api)?;
        if let StartExecResults::Attached { output: mut frames, input: _input } = started {
            while let Some(frame) = frames.try_next().await.map_err(from_api)? {
                let bytes = frame.into_bytes();
                output.extend(bytes.iter().take(EXEC_OUTPUT_LIMIT - output.len()));
                read += bytes.len() + FRAME_COST;
                if read > UNTHROTTLED_BYTES {
                    tokio::time::sleep(THROTTLE_PAUSE).await;
                }
            }
        }
        match self.exit_code(exec).await? {
            Some(code) => Ok(ExecOutput { code, output }),
            None => Err(Error::Failed(String::from_utf8_lossy(&output).trim().to_owned())),
        }
    }

    /// `None` for a command that could not be started. Docker gives the reason as the command's output.
    pub(super) async fn exit_code(&self, exec: &str) -> Result<Option<i32>> {
        let mut pause = EXIT_POLL;
        // The output can end before the process does.
        loop {
            let details = self.api.inspect_exec(exec).await.map_err(from_api)?;
            match details.exit_code.filter(|_| details.running != Some(true)) {
                Some(126..) if details.pid.unwrap_or(0) == 0 => return Ok(None),
                Some(code) => return Ok(Some(code.try_into().unwrap_or(255))),
                None => tokio::time::sleep(pause.next_jittered()).await,
            }
        }
    }
}

pub(super) fn exec_config(command: &[String]) -> ExecConfig {
    let cmd = Some(command.to_vec());
    ExecConfig { cmd, attach_stdout: Some(true), attach_stderr: Some(true), ..Default::default() }
}

/// Docker cannot stop a command, and a probe that hangs would otherwise pile up processes. Docker may be in another
/// PID namespace, so the process's cgroup is checked first.
fn kill_if_in_container(id: &ContainerId, pid: i64) {
    if fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|cgroups| cgroups.contains(&id.0))
        && let Ok(pid) = pid.try_into()
        && let Err(error) = kill(Pid::from_raw(pid), Signal::SIGKILL)
    {
        tracing::debug!(container = %id, %error, "cannot kill a command that timed out");
    }
}
