//! Starts a child or a warden, and passes it the [`Handover`].

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::rc::Rc;

use mesolet_contract::digest::THIS_PROGRAM;
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

use crate::descriptors::{descriptor_path, set_inherited};
use crate::handover::{self, Handover, ProcessRole};

/// The program and arguments of a child or a warden. By default they are the supervisor's own.
#[derive(Clone, Debug, Default)]
pub(super) struct Executable {
    pub(super) file: Option<Rc<File>>,
    /// From the subcommand on.
    pub(super) args: Option<Vec<String>>,
}

/// The caller reaps the process.
pub(super) fn spawn(handover: &Handover, program: &Executable, role: ProcessRole) -> io::Result<Pid> {
    // Executed through /proc, because the file's path may be gone, replaced or in another mount namespace.
    let path = program.file.as_ref().map_or(THIS_PROGRAM.into(), |file| descriptor_path(file.as_raw_fd()));
    let (mut command, mut own_args) = (Command::new(path), std::env::args_os());
    command.arg0(own_args.next().unwrap_or_default());
    command.args(program.args.as_ref().map_or(Vec::from_iter(own_args), |args| args.iter().map(Into::into).collect()));
    command.arg(if role == ProcessRole::Child { "--role=child" } else { "--role=warden" });
    command.env(handover::ENV_VARIABLE, serde_json::to_string(handover)?).stdin(Stdio::null());
    let (descriptors, supervisor) = (handover.descriptors(), Pid::this());
    let prepare = move || {
        descriptors.iter().try_for_each(|descriptor| set_inherited(*descriptor, true))?;
        if role == ProcessRole::Child {
            nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
            if Pid::parent() != supervisor {
                return Err(Errno::ESRCH.into());
            }
            SigSet::empty().thread_set_mask()?;
        }
        Ok(())
    };
    #[allow(unsafe_code)]
    // SAFETY: `prepare` makes only system calls, and the supervisor has one thread.
    let process = unsafe { command.pre_exec(prepare) }.spawn()?;
    Ok(Pid::from_raw(process.id() as i32))
}
