//! The master's validation of calls. The errors' messages are Mesos's, or shortened from them.

pub(super) mod framework;
pub(super) mod operation;
pub(super) mod resources;
pub(super) mod task;

fn require<E>(holds: bool, otherwise: E) -> Result<(), E> {
    if holds { Ok(()) } else { Err(otherwise) }
}
